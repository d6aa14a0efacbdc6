// Two devices whose memory is the host's. Queued work runs only when something waits for it, so
// that a launch on the wrong stream gives wrong numbers every time, not once in a while.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ptx.h"
#include "status.h"

namespace simulator {

constexpr int kDeviceCount = 2;
constexpr size_t kDeviceBytes = size_t{16} << 30;

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> nodes;  // In the order of capture, which respects every dependency.
  uint64_t id = 0;
  bool invalidated = false;
};

struct Context;

struct Stream {
  explicit Stream(Context* context) : context(context) {}

  void enqueue(Work work);
  void run_until(uint64_t position);

  Context* context;
  std::deque<Work> queue;
  uint64_t enqueued = 0;
  uint64_t started = 0;
  Graph* capture = nullptr;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* capture = nullptr;
};

struct Context {
  Context(int device, bool primary) : device(device), primary(primary) {}

  std::vector<ptx::Range> memory() const;
  bool owns(const void* address) const;

  int device;
  bool primary;
  Stream null_stream{this};
  std::list<Stream> streams;
  std::map<uint64_t, size_t> allocations;
  size_t allocated_bytes = 0;
};

// What CUDA keeps for each host thread.
struct HostThread {
  std::vector<Context*> contexts;  // The last one is current. A new thread has none.
  int capture_mode = 0;
  Status last_status = kSuccess;
};

HostThread& this_thread();

class Machine {
 public:
  Machine();

  Context& primary_context(int device);
  Context& create_context(int device);
  Context& current_context();  // The driver's view: it is an error to have none.
  Context& bind_context();     // The runtime's view: a thread with none gets device 0's.

  Stream& stream(Stream* handle, Context& context) {
    return handle ? *handle : context.null_stream;
  }
  void wait(Stream& stream, uint64_t position);
  void synchronize(Stream& stream);
  void synchronize(Context& context);

  void* allocate(Context& context, size_t bytes);
  void release(void* address);
  bool is_device_memory(const void* address) const;

  void begin_capture(Stream& stream);
  Graph* end_capture(Stream& stream);

  std::map<void*, size_t> pinned;
  size_t allocated_bytes = 0, peak_bytes = 0;  // On all devices.
  // A kernel's fault surfaces at the next wait. Unlike a GPU's, it does not outlive that.
  std::optional<Error> pending_fault;
  std::array<std::array<int, 2>, kDeviceCount> compute_capability;

 private:
  void for_each_stream(const std::function<void(Stream&)>& visit);
  void forbid_in_capture(const std::string& action);

  std::deque<Context> contexts_;  // The primary ones come first.
  uint64_t captures_ = 0;
};

}  // namespace simulator
