// The entry points of libcudart that torch needs, for CUDA 12 and 13. Being preloaded, they take
// the place of the real ones.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "session.h"

namespace simulator {
namespace {

constexpr int kVersion = 13000;
enum CaptureStatus { kNotCapturing, kCapturing, kInvalidated };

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

// Defines an entry point. Its body sees the machine, and throws an Error to fail.
#define RUNTIME_CALL(name, parameters, ...)                                               \
  SIMULATOR_EXPORT Status name parameters {                                               \
    return serve_runtime(#name, [&]([[maybe_unused]] Machine& machine) { __VA_ARGS__; }); \
  }

// Errors.

SIMULATOR_EXPORT Status cudaPeekAtLastError() { return this_thread().last_status; }
SIMULATOR_EXPORT Status cudaGetLastError() {
  return std::exchange(this_thread().last_status, kSuccess);
}
SIMULATOR_EXPORT const char* cudaGetErrorName(Status status) { return name_of(status); }
SIMULATOR_EXPORT const char* cudaGetErrorString(Status) { return last_reason(); }

RUNTIME_CALL(cudaLaunchKernel, (), {
  throw Error(kNotSupported, "torch's own kernels cannot run; see install_torch_kernels");
})

// Devices.

RUNTIME_CALL(cudaDriverGetVersion, (int* version), { *version = kVersion; })
RUNTIME_CALL(cudaRuntimeGetVersion, (int* version), { *version = kVersion; })
RUNTIME_CALL(cudaGetDeviceCount, (int* count), { *count = kDeviceCount; })
RUNTIME_CALL(cudaDeviceCanAccessPeer, (int* can, int, int), { *can = 0; })
RUNTIME_CALL(cudaDeviceSynchronize, (), { machine.synchronize(machine.bind_context()); })

RUNTIME_CALL(cudaGetDevice, (int* device),
             { *device = this_thread().contexts.empty() ? 0 : machine.current_context().device; })

RUNTIME_CALL(cudaSetDevice, (int device), {
  machine.bind_context();
  this_thread().contexts.back() = &machine.primary_context(device);
})

RUNTIME_CALL(cudaGetDeviceProperties, (char* properties, int device),
             { describe(machine, device, properties, kPropertiesBytes13, kProcessorsOffset13); })

RUNTIME_CALL(cudaGetDeviceProperties_v2, (char* properties, int device),
             { describe(machine, device, properties, kPropertiesBytes12, kProcessorsOffset12); })

RUNTIME_CALL(cudaGetDriverEntryPointByVersion,
             (const char* name, void** function, unsigned, uint64_t, int* missing), {
               *function = dlsym(RTLD_DEFAULT, name);
               if (missing) *missing = !*function;
             })

// Memory.

RUNTIME_CALL(cudaMalloc, (void** address, size_t bytes),
             { *address = machine.allocate(machine.bind_context(), bytes); })

RUNTIME_CALL(cudaFree, (void* address), { machine.release(address); })
RUNTIME_CALL(cudaHostAlloc, (void** address, size_t bytes, unsigned), { *address = malloc(bytes); })
RUNTIME_CALL(cudaFreeHost, (void* address), { free(address); })

RUNTIME_CALL(cudaMemGetInfo, (size_t* available, size_t* total), {
  *available = kDeviceBytes - machine.bind_context().allocated_bytes;
  *total = kDeviceBytes;
})

RUNTIME_CALL(cudaMemcpyAsync, (void* target, const void* source, size_t bytes, int, Stream* stream),
             { copy(machine, target, source, bytes, resolve(machine, stream)); })

RUNTIME_CALL(cudaMemsetAsync, (void* target, int byte, size_t bytes, Stream* stream),
             { resolve(machine, stream).enqueue([=] { std::memset(target, byte, bytes); }); })

// Streams. Torch makes only non-blocking ones, so none waits for the null stream by itself.
// A query counts as waiting, or polling would never end.

RUNTIME_CALL(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), {
  *least = 0;
  *greatest = -5;
})

RUNTIME_CALL(cudaStreamCreateWithPriority, (Stream * *stream, unsigned, int), {
  Context& context = machine.bind_context();
  *stream = &context.streams.emplace_back(&context);
})

RUNTIME_CALL(cudaStreamSynchronize, (Stream * stream),
             { machine.synchronize(resolve(machine, stream)); })
RUNTIME_CALL(cudaStreamQuery, (Stream * stream), { machine.synchronize(resolve(machine, stream)); })

RUNTIME_CALL(cudaStreamWaitEvent, (Stream * handle, Event* event, unsigned), {
  Stream& stream = resolve(machine, handle);
  if (event->capture) {
    stream.capture = event->capture;  // This is how a stream joins a capture.
  } else if (event->stream) {
    stream.enqueue([awaited = *event] { awaited.stream->run_until(awaited.position); });
  }
})

// Events.

RUNTIME_CALL(cudaEventCreateWithFlags, (Event * *event, unsigned), { *event = new Event; })
RUNTIME_CALL(cudaEventDestroy, (Event * event), { delete event; })
RUNTIME_CALL(cudaEventSynchronize, (Event * event), { wait_for(machine, *event); })
RUNTIME_CALL(cudaEventQuery, (Event * event), { wait_for(machine, *event); })

RUNTIME_CALL(cudaEventRecord, (Event * event, Stream* stream),
             { record(*event, resolve(machine, stream)); })

RUNTIME_CALL(cudaEventRecordWithFlags, (Event * event, Stream* stream, unsigned),
             { record(*event, resolve(machine, stream)); })

RUNTIME_CALL(cudaEventElapsedTime, (),
             { throw Error(kNotSupported, "the simulator says nothing about time"); })

// Graphs.

RUNTIME_CALL(cudaThreadExchangeStreamCaptureMode, (int* mode),
             { std::swap(*mode, this_thread().capture_mode); })

RUNTIME_CALL(cudaStreamBeginCapture, (Stream * stream, int),
             { machine.begin_capture(resolve(machine, stream)); })

RUNTIME_CALL(cudaStreamEndCapture, (Stream * stream, Graph** graph), {
  *graph = nullptr;
  *graph = machine.end_capture(resolve(machine, stream));
})

RUNTIME_CALL(cudaStreamIsCapturing, (Stream * stream, int* status),
             { describe_capture(resolve(machine, stream), status, nullptr, nullptr); })

RUNTIME_CALL(cudaStreamGetCaptureInfo, (Stream * stream, int* status, uint64_t* id, Graph** graph),
             { describe_capture(resolve(machine, stream), status, id, graph); })

RUNTIME_CALL(cudaStreamGetCaptureInfo_v2,
             (Stream * stream, int* status, uint64_t* id, Graph** graph),
             { describe_capture(resolve(machine, stream), status, id, graph); })

RUNTIME_CALL(cudaGraphInstantiateWithFlags, (Graph * *executable, Graph* graph, uint64_t),
             { *executable = new Graph(*graph); })

RUNTIME_CALL(cudaGraphGetNodes, (Graph * graph, void**, size_t* count),
             { *count = graph->nodes.size(); })
RUNTIME_CALL(cudaGraphDestroy, (Graph * graph), { delete graph; })
RUNTIME_CALL(cudaGraphExecDestroy, (Graph * executable), { delete executable; })

RUNTIME_CALL(cudaGraphLaunch, (Graph * executable, Stream* stream), {
  for (const Work& node : executable->nodes) resolve(machine, stream).enqueue(node);
})

}  // namespace simulator
