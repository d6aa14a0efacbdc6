#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "harness.h"

namespace simulator {
namespace {

constexpr int kRelaxedCaptureMode = 2;
// Larger blocks stay untouched, so that a test can span gigabytes and use a few pages of them.
constexpr size_t kLargestPoisonedBlock = size_t{64} << 20;

}  // namespace

void Stream::enqueue(Work work) {
  if (capture) return capture->nodes.push_back(std::move(work));
  queue.push_back(std::move(work));
  ++enqueued;
}

void Stream::run_until(uint64_t position) {
  while (started < position) {
    const Work work = std::move(queue.front());
    queue.pop_front();
    ++started;
    work();
  }
}

std::vector<ptx::Range> Context::memory() const {
  std::vector<ptx::Range> ranges;
  for (const auto& [address, bytes] : allocations) ranges.push_back({address, bytes});
  return ranges;
}

bool Context::owns(const void* address) const {
  return std::ranges::any_of(memory(), [&](const ptx::Range& range) {
    return range.holds(reinterpret_cast<uint64_t>(address), 1);
  });
}

HostThread& this_thread() {
  // Never destroyed: torch still calls in while a thread's objects are torn down.
  static thread_local HostThread* const state = new HostThread;
  return *state;
}

Machine::Machine() {
  compute_capability.fill({9, 0});
  for (int device = 0; device < kDeviceCount; ++device) contexts_.emplace_back(device, true);
}

Context& Machine::primary_context(int device) {
  if (device < 0 || device >= kDeviceCount) throw Error(kInvalidDevice, "invalid device ordinal");
  return contexts_[device];
}

Context& Machine::create_context(int device) {
  return contexts_.emplace_back(primary_context(device).device, false);
}

Context& Machine::current_context() {
  if (this_thread().contexts.empty()) throw Error(kInvalidContext, "no context is current");
  return *this_thread().contexts.back();
}

Context& Machine::bind_context() {
  if (this_thread().contexts.empty()) this_thread().contexts.push_back(&primary_context(0));
  return current_context();
}

void Machine::wait(Stream& stream, uint64_t position) {
  stream.run_until(position);
  if (pending_fault) throw *std::exchange(pending_fault, std::nullopt);
}

void Machine::synchronize(Stream& stream) {
  if (stream.capture) {
    stream.capture->invalidated = true;
    throw Error(kForbiddenInCapture, "synchronizing is not permitted when stream is capturing");
  }
  wait(stream, stream.enqueued);
}

void Machine::synchronize(Context& context) {
  for (Stream& stream : context.streams) synchronize(stream);
  synchronize(context.null_stream);
}

void* Machine::allocate(Context& context, size_t bytes) {
  forbid_in_capture("allocating");
  if (bytes == 0) return nullptr;
  void* block = MAP_FAILED;
  if (bytes <= kDeviceBytes - context.allocated_bytes) {
    block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  if (block == MAP_FAILED) throw Error(kOutOfMemory, "out of memory");
  // NaN in any float type. A sampled launch leaves most of its results unwritten.
  if (bytes <= kLargestPoisonedBlock && !harness().sampling) std::memset(block, 0xff, bytes);
  context.allocations[reinterpret_cast<uint64_t>(block)] = bytes;
  context.allocated_bytes += bytes;
  peak_bytes = std::max(peak_bytes, allocated_bytes += bytes);
  return block;
}

void Machine::release(void* address) {
  if (!address) return;
  forbid_in_capture("freeing");
  for (Context& context : contexts_) {
    const auto allocation = context.allocations.find(reinterpret_cast<uint64_t>(address));
    if (allocation == context.allocations.end()) continue;
    // Freeing waits for the device. It runs in destructors, so a fault is left pending.
    for_each_stream([&](Stream& stream) {
      if (stream.context == &context) stream.run_until(stream.enqueued);
    });
    munmap(address, allocation->second);
    context.allocated_bytes -= allocation->second, allocated_bytes -= allocation->second;
    context.allocations.erase(allocation);
    return;
  }
  throw Error(kInvalidValue, "freeing memory that is not allocated");
}

bool Machine::is_device_memory(const void* address) const {
  return std::ranges::any_of(contexts_, [&](const Context& c) { return c.owns(address); });
}

void Machine::begin_capture(Stream& stream) {
  if (stream.capture || &stream == &stream.context->null_stream) {
    throw Error(kIllegalState, "this stream cannot begin a capture");
  }
  stream.capture = new Graph{{}, ++captures_};
}

Graph* Machine::end_capture(Stream& origin) {
  std::unique_ptr<Graph> graph(origin.capture);
  if (!graph) throw Error(kIllegalState, "the stream is not capturing");
  for_each_stream([&](Stream& stream) {
    if (stream.capture == graph.get()) stream.capture = nullptr;
  });
  if (graph->invalidated) throw Error(kCaptureInvalidated, "a call invalidated the capture");
  return graph.release();
}

void Machine::for_each_stream(const std::function<void(Stream&)>& visit) {
  for (Context& context : contexts_) {
    for (Stream& stream : context.streams) visit(stream);
    visit(context.null_stream);
  }
}

// Torch's allocator relaxes the mode around its own calls, having made them safe to replay.
void Machine::forbid_in_capture(const std::string& action) {
  if (this_thread().capture_mode == kRelaxedCaptureMode) return;
  for_each_stream([&](Stream& stream) {
    if (!stream.capture) return;
    stream.capture->invalidated = true;
    throw Error(kForbiddenInCapture, action + " is not permitted when stream is capturing");
  });
}

}  // namespace simulator
