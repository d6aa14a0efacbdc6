// The entry points of libcudart that torch needs, for CUDA 12 and 13. Being preloaded, they take
// the place of the real ones.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "harness.h"

namespace simulator {
namespace {

constexpr int kVersion = 13000;
enum CaptureStatus { kNotCapturing, kCapturing, kInvalidated };

enum MemoryType : int { kUnregistered, kPinned, kDevice };

struct PointerAttributes {
  MemoryType type;
  int device;
  void* device_address;
  void* host_address;
};

// The leading fields of cudaDeviceProp. CUDA 13 dropped two fields from among them.
struct CommonProperties {
  char name[256];
  char identifiers[28];
  size_t total_memory, shared_memory_per_block;
  int registers_per_block, warp_size;
  size_t pitch;
  int threads_per_block, block_size[3], grid_size[3];
};

constexpr size_t kPropertiesBytes12 = 1032, kPropertiesBytes13 = 1008;
constexpr size_t kCapabilityOffset = 360, kProcessorsOffset12 = 388, kProcessorsOffset13 = 384;

void describe(Machine& machine, int device, char* properties, size_t bytes, size_t processors_at) {
  const CommonProperties common{
      "Simulated GPU",          {}, kDeviceBytes, 48 * 1024, 65536, 32, 0, 1024, {1024, 1024, 64},
      {INT32_MAX, 65535, 65535}};
  const auto& capability = machine.compute_capability[machine.primary_context(device).device];
  const int processors = 8;
  std::memset(properties, 0, bytes);
  std::memcpy(properties, &common, sizeof common);
  std::memcpy(properties + kCapabilityOffset, &capability, sizeof capability);
  std::memcpy(properties + processors_at, &processors, sizeof processors);
}

Status serve_runtime(const char* call, const std::function<void(Machine&)>& body) {
  const Status status = serve(call, body);
  if (status != kSuccess) this_thread().last_status = status;
  return status;
}

Stream& resolve(Machine& machine, Stream* handle) {
  return machine.stream(handle, machine.bind_context());
}

void describe_capture(const Stream& stream, int* status, uint64_t* id, Graph** graph) {
  *status = !stream.capture               ? kNotCapturing
            : stream.capture->invalidated ? kInvalidated
                                          : kCapturing;
  if (id) *id = stream.capture ? stream.capture->id : 0;
  if (graph) *graph = stream.capture;
}

// Host memory is treated as pageable: it is read at once, and written before the call returns.
void copy(Machine& machine, void* target, const void* source, size_t bytes, Stream& stream) {
  if (machine.is_device_memory(source)) {
    stream.enqueue([=] { std::memmove(target, source, bytes); });
  } else {
    const std::string staged(static_cast<const char*>(source), bytes);
    stream.enqueue([=] { std::memcpy(target, staged.data(), bytes); });
  }
  if (!machine.is_device_memory(target)) machine.synchronize(stream);
}

void record(Event& event, Stream& stream) { event = {&stream, stream.enqueued, stream.capture}; }

void wait_for(Machine& machine, const Event& event) {
  if (event.capture) throw Error(kForbiddenInCapture, "the event was recorded in a capture");
  if (event.stream) machine.wait(*event.stream, event.position);
}

}  // namespace

// Errors.

SIMULATOR_EXPORT Status cudaPeekAtLastError() { return this_thread().last_status; }
SIMULATOR_EXPORT Status cudaGetLastError() {
  return std::exchange(this_thread().last_status, kSuccess);
}
SIMULATOR_EXPORT const char* cudaGetErrorName(Status status) { return name_of(status); }
SIMULATOR_EXPORT const char* cudaGetErrorString(Status status) { return reason_for(status); }

SIMULATOR_EXPORT Status cudaLaunchKernel() {
  return serve_runtime(__func__, [&](Machine&) {
    throw Error(kNotSupported, "torch's own kernels cannot run; see install_torch_kernels");
  });
}

// Devices.

SIMULATOR_EXPORT Status cudaDriverGetVersion(int* version) {
  return serve_runtime(__func__, [&](Machine&) { *version = kVersion; });
}

SIMULATOR_EXPORT Status cudaRuntimeGetVersion(int* version) {
  return serve_runtime(__func__, [&](Machine&) { *version = kVersion; });
}

SIMULATOR_EXPORT Status cudaGetDeviceCount(int* count) {
  return serve_runtime(__func__, [&](Machine&) { *count = kDeviceCount; });
}

SIMULATOR_EXPORT Status cudaDeviceCanAccessPeer(int* can, int, int) {
  return serve_runtime(__func__, [&](Machine&) { *can = 0; });
}

SIMULATOR_EXPORT Status cudaDeviceSynchronize() {
  return serve_runtime(__func__,
                       [&](Machine& machine) { machine.synchronize(machine.bind_context()); });
}

SIMULATOR_EXPORT Status cudaGetDevice(int* device) {
  return serve_runtime(__func__, [&](Machine& machine) {
    *device = this_thread().contexts.empty() ? 0 : machine.current_context().device;
  });
}

SIMULATOR_EXPORT Status cudaSetDevice(int device) {
  return serve_runtime(__func__, [&](Machine& machine) {
    machine.bind_context();
    this_thread().contexts.back() = &machine.primary_context(device);
  });
}

SIMULATOR_EXPORT Status cudaGetDeviceProperties(char* properties, int device) {
  return serve_runtime(__func__, [&](Machine& machine) {
    describe(machine, device, properties, kPropertiesBytes13, kProcessorsOffset13);
  });
}

SIMULATOR_EXPORT Status cudaGetDeviceProperties_v2(char* properties, int device) {
  return serve_runtime(__func__, [&](Machine& machine) {
    describe(machine, device, properties, kPropertiesBytes12, kProcessorsOffset12);
  });
}

SIMULATOR_EXPORT Status cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                         unsigned, uint64_t, int* missing) {
  return serve_runtime(__func__, [&](Machine&) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (missing) *missing = !*function;
  });
}

// Memory.

SIMULATOR_EXPORT Status cudaMalloc(void** address, size_t bytes) {
  return serve_runtime(__func__, [&](Machine& machine) {
    *address = machine.allocate(machine.bind_context(), bytes);
  });
}

SIMULATOR_EXPORT Status cudaFree(void* address) {
  return serve_runtime(__func__, [&](Machine& machine) { machine.release(address); });
}

SIMULATOR_EXPORT Status cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { machine.pinned[*address = malloc(bytes)] = bytes; });
}

SIMULATOR_EXPORT Status cudaFreeHost(void* address) {
  return serve_runtime(__func__, [&](Machine& machine) {
    machine.pinned.erase(address);
    free(address);
  });
}

SIMULATOR_EXPORT Status cudaPointerGetAttributes(PointerAttributes* attributes, void* address) {
  return serve_runtime(__func__, [&](Machine& machine) {
    *attributes = {kUnregistered, -1, nullptr, address};
    for (const auto& [block, bytes] : machine.pinned) {
      const ptx::Range range{reinterpret_cast<uint64_t>(block), bytes};
      if (range.holds(reinterpret_cast<uint64_t>(address), 1))
        *attributes = {kPinned, 0, address, address};
    }
    for (int device = 0; device < kDeviceCount; ++device) {
      if (machine.primary_context(device).owns(address))
        *attributes = {kDevice, device, address, nullptr};
    }
  });
}

SIMULATOR_EXPORT Status cudaMemGetInfo(size_t* available, size_t* total) {
  return serve_runtime(__func__, [&](Machine& machine) {
    *available = kDeviceBytes - machine.bind_context().allocated_bytes;
    *total = kDeviceBytes;
  });
}

SIMULATOR_EXPORT Status cudaMemcpyAsync(void* target, const void* source, size_t bytes, int,
                                        Stream* stream) {
  return serve_runtime(__func__, [&](Machine& machine) {
    copy(machine, target, source, bytes, resolve(machine, stream));
  });
}

SIMULATOR_EXPORT Status cudaMemsetAsync(void* target, int byte, size_t bytes, Stream* stream) {
  return serve_runtime(__func__, [&](Machine& machine) {
    resolve(machine, stream).enqueue([=] { std::memset(target, byte, bytes); });
  });
}

// Streams. Torch makes only non-blocking ones, so none waits for the null stream by itself.
// A query counts as waiting, or polling would never end.

SIMULATOR_EXPORT Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return serve_runtime(__func__, [&](Machine&) {
    *least = 0;
    *greatest = -5;
  });
}

SIMULATOR_EXPORT Status cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  return serve_runtime(__func__, [&](Machine& machine) {
    Context& context = machine.bind_context();
    *stream = &context.streams.emplace_back(&context);
  });
}

SIMULATOR_EXPORT Status cudaStreamSynchronize(Stream* stream) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { machine.synchronize(resolve(machine, stream)); });
}

SIMULATOR_EXPORT Status cudaStreamQuery(Stream* stream) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { machine.synchronize(resolve(machine, stream)); });
}

SIMULATOR_EXPORT Status cudaStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  return serve_runtime(__func__, [&](Machine& machine) {
    Stream& stream = resolve(machine, handle);
    if (event->capture) {
      stream.capture = event->capture;  // This is how a stream joins a capture.
    } else if (event->stream) {
      stream.enqueue([awaited = *event] { awaited.stream->run_until(awaited.position); });
    }
  });
}

// Events.

SIMULATOR_EXPORT Status cudaEventCreateWithFlags(Event** event, unsigned) {
  return serve_runtime(__func__, [&](Machine&) { *event = new Event; });
}

SIMULATOR_EXPORT Status cudaEventDestroy(Event* event) {
  return serve_runtime(__func__, [&](Machine&) { delete event; });
}

SIMULATOR_EXPORT Status cudaEventSynchronize(Event* event) {
  return serve_runtime(__func__, [&](Machine& machine) { wait_for(machine, *event); });
}

SIMULATOR_EXPORT Status cudaEventQuery(Event* event) {
  return serve_runtime(__func__, [&](Machine& machine) { wait_for(machine, *event); });
}

SIMULATOR_EXPORT Status cudaEventRecord(Event* event, Stream* stream) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { record(*event, resolve(machine, stream)); });
}

SIMULATOR_EXPORT Status cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { record(*event, resolve(machine, stream)); });
}

SIMULATOR_EXPORT Status cudaEventElapsedTime() {
  return serve_runtime(__func__, [&](Machine&) {
    throw Error(kNotSupported, "the simulator says nothing about time");
  });
}

// Graphs.

SIMULATOR_EXPORT Status cudaThreadExchangeStreamCaptureMode(int* mode) {
  return serve_runtime(__func__, [&](Machine&) { std::swap(*mode, this_thread().capture_mode); });
}

SIMULATOR_EXPORT Status cudaStreamBeginCapture(Stream* stream, int) {
  return serve_runtime(__func__,
                       [&](Machine& machine) { machine.begin_capture(resolve(machine, stream)); });
}

SIMULATOR_EXPORT Status cudaStreamEndCapture(Stream* stream, Graph** graph) {
  return serve_runtime(__func__, [&](Machine& machine) {
    *graph = nullptr;
    *graph = machine.end_capture(resolve(machine, stream));
  });
}

SIMULATOR_EXPORT Status cudaStreamIsCapturing(Stream* stream, int* status) {
  return serve_runtime(__func__, [&](Machine& machine) {
    describe_capture(resolve(machine, stream), status, nullptr, nullptr);
  });
}

SIMULATOR_EXPORT Status cudaStreamGetCaptureInfo(Stream* stream, int* status, uint64_t* id,
                                                 Graph** graph) {
  return serve_runtime(__func__, [&](Machine& machine) {
    describe_capture(resolve(machine, stream), status, id, graph);
  });
}

SIMULATOR_EXPORT Status cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id,
                                                    Graph** graph) {
  return serve_runtime(__func__, [&](Machine& machine) {
    describe_capture(resolve(machine, stream), status, id, graph);
  });
}

SIMULATOR_EXPORT Status cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  return serve_runtime(__func__, [&](Machine&) { *executable = new Graph(*graph); });
}

SIMULATOR_EXPORT Status cudaGraphGetNodes(Graph* graph, void**, size_t* count) {
  return serve_runtime(__func__, [&](Machine&) { *count = graph->nodes.size(); });
}

SIMULATOR_EXPORT Status cudaGraphDestroy(Graph* graph) {
  return serve_runtime(__func__, [&](Machine&) { delete graph; });
}

SIMULATOR_EXPORT Status cudaGraphExecDestroy(Graph* executable) {
  return serve_runtime(__func__, [&](Machine&) { delete executable; });
}

SIMULATOR_EXPORT Status cudaGraphLaunch(Graph* executable, Stream* stream) {
  return serve_runtime(__func__, [&](Machine& machine) {
    for (const Work& node : executable->nodes) resolve(machine, stream).enqueue(node);
  });
}

}  // namespace simulator
