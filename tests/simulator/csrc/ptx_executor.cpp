// Runs a grid one thread at a time, and checks every access to memory.
#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <sstream>
#include <utility>

#include "ptx.h"

namespace simulator::ptx {

class Memory {
 public:
  Memory(const Module& module, const Function& kernel, unsigned shared_bytes,
         std::vector<Range> allocations)
      : module_(module),
        kernel_(kernel),
        shared_(shared_bytes),
        touches_(shared_bytes),
        allocations_(std::move(allocations)) {}

  // All ones is a NaN in each floating type, so a read before the first write shows.
  void poison_shared() { std::fill(shared_.begin(), shared_.end(), 0xff); }
  void pass_barrier() { ++interval_; }
  uint64_t shared_address() const { return reinterpret_cast<uint64_t>(shared_.data()); }
  Traffic traffic() const { return traffic_; }

  void* locate(const Thread& thread, Space space, uint64_t address, size_t bytes, Access access,
               const void* stored) {
    if (address & (bytes - 1)) fail(kMisalignedAddress, "misaligned", address, bytes);
    if (space == Space::kShared) address += shared_address();
    if (!permits(thread, space, address, bytes, access)) {
      fail(kIllegalAddress, "out-of-bounds or foreign", address, bytes);
    }
    if (Range{shared_address(), shared_.size()}.holds(address, bytes)) {
      const bool changes = stored && std::memcmp(reinterpret_cast<void*>(address), stored, bytes);
      note_shared(thread, address, bytes, access, changes);
    }
    return reinterpret_cast<void*>(address);
  }

 private:
  // What has happened to one byte of shared memory since the last barrier.
  struct Touches {
    uint64_t interval = 0;
    size_t only_thread = 0;  // Zero once a second thread has come.
    unsigned kinds = 0;
  };

  // Two threads may meet only if both load, both use atomics, or both store the same value, as
  // Halide's overlapping tiles do. That holds in any order.
  void note_shared(const Thread& thread, uint64_t address, size_t bytes, Access access,
                   bool changes) {
    const unsigned kind = 1u << static_cast<int>(access);
    for (size_t i = 0; i < bytes; ++i) {
      Touches& seen = touches_[address - shared_address() + i];
      if (seen.interval != interval_) seen = {interval_, thread.number, 0};
      if (seen.only_thread != thread.number) seen.only_thread = 0;
      seen.kinds |= kind;
      if (!seen.only_thread && (seen.kinds != kind || changes)) {
        fail(kIllegalAddress, "missing barrier: racing shared", address - shared_address(), bytes);
      }
    }
  }

  bool permits(const Thread& thread, Space space, uint64_t address, size_t bytes, Access access) {
    const auto may_be = [&](Space candidate) {
      return space == candidate || space == Space::kGeneric;
    };
    if (may_be(Space::kGlobal) && is_allocated(address, bytes)) {
      size_t& widest = access == Access::kLoad ? traffic_.widest_load : traffic_.widest_store;
      widest = std::max(widest, bytes);
      if (access != Access::kStore) traffic_.loaded += bytes;
      if (access != Access::kLoad) traffic_.stored += bytes;
      return true;
    }
    const Range shared{shared_address(), shared_.size()};
    const Range frame{thread.frame[kFrameAddress], module_.frame_slots * sizeof(uint64_t)};
    return (may_be(Space::kShared) && shared.holds(address, bytes)) ||
           (may_be(Space::kLocal) && frame.holds(address, bytes)) ||
           (may_be(Space::kConstant) && access == Access::kLoad && is_constant(address, bytes));
  }

  bool is_allocated(uint64_t address, size_t bytes) {
    for (auto range = allocations_.begin(); range != allocations_.end(); ++range) {
      if (!range->holds(address, bytes)) continue;
      // The few allocations in use drift to the front.
      if (range != allocations_.begin()) std::iter_swap(range, range - 1);
      return true;
    }
    return false;
  }

  bool is_constant(uint64_t address, size_t bytes) const {
    return std::ranges::any_of(module_.constants, [&](const std::vector<uint8_t>& data) {
      return Range{reinterpret_cast<uint64_t>(data.data()), data.size()}.holds(address, bytes);
    });
  }

  [[noreturn]] void fail(Status status, const char* kind, uint64_t address, size_t bytes) const {
    std::ostringstream reason;
    reason << kind << " access of " << bytes << " bytes at 0x" << std::hex << address << " in "
           << kernel_.name;
    throw Error(status, reason.str());
  }

  const Module& module_;
  const Function& kernel_;
  std::vector<uint8_t> shared_;
  std::vector<Touches> touches_;
  uint64_t interval_ = 0;
  std::vector<Range> allocations_;
  Traffic traffic_;
};

void* Thread::locate(Space space, uint64_t address, size_t bytes, Access access,
                     const void* stored) const {
  return memory->locate(*this, space, address, bytes, access, stored);
}

namespace {

using Triple = std::array<unsigned, 3>;

void for_each_index(const Triple& extents, auto visit) {
  for (unsigned z = 0; z < extents[2]; ++z) {
    for (unsigned y = 0; y < extents[1]; ++y) {
      for (unsigned x = 0; x < extents[0]; ++x) visit(Triple{x, y, z});
    }
  }
}

void run_until_stopped(const Instruction* code, Thread& thread) {
  thread.state = Thread::State::kRunning;
  while (thread.state == Thread::State::kRunning) {
    const Instruction& instruction = code[thread.next++];
    const bool guard = (thread.frame[instruction.guard.slot] + instruction.guard.constant) & 1;
    if (guard == instruction.guard_negated) continue;
    if (instruction.rounding == FE_TONEAREST) {
      instruction.run(thread, instruction);
    } else {
      std::fesetround(instruction.rounding);
      instruction.run(thread, instruction);
      std::fesetround(FE_TONEAREST);
    }
  }
}

}  // namespace

Traffic execute(const Module& module, const Function& kernel, const Launch& launch,
                std::vector<Range> allocations) {
  Memory memory(module, kernel, launch.shared_bytes, std::move(allocations));

  // Without a barrier each thread ends before the next begins, and one frame serves them all.
  const size_t frame_count =
      kernel.has_barrier ? launch.block[0] * launch.block[1] * launch.block[2] : 1;
  const size_t frame_slots = module.frame_slots + module.frame_slots % 2;
  const auto frames = std::make_unique_for_overwrite<uint64_t[]>(frame_count * frame_slots);
  for (size_t i = 0; i < frame_count; ++i) {
    uint64_t* frame = &frames[i * frame_slots];
    frame[kZero] = 0;
    frame[kFrameAddress] = reinterpret_cast<uint64_t>(frame);
    frame[kSharedAddress] = memory.shared_address();
    std::ranges::copy(launch.block, frame + kBlockSize);
    std::ranges::copy(launch.grid, frame + kGridSize);
    for (size_t p = 0; p < kernel.parameters.size(); ++p) {
      frame[kernel.parameters[p].slot] = launch.arguments[p];
    }
  }

  std::vector<Triple> threads;
  for_each_index(launch.block, [&](const Triple& index) { threads.push_back(index); });
  if (launch.order == ThreadOrder::kBackward) std::ranges::reverse(threads);
  std::minstd_rand random;
  const auto reorder = [&](auto& items) {
    if (launch.order == ThreadOrder::kShuffled) std::ranges::shuffle(items, random);
  };

  std::vector<Thread> waiting;
  for_each_index(launch.grid, [&](const Triple& block_index) {
    memory.poison_shared();
    memory.pass_barrier();
    reorder(threads);
    for (size_t i = 0; i < threads.size(); ++i) {
      Thread thread{&frames[waiting.size() * frame_slots], &memory, kernel.entry, i + 1};
      std::ranges::copy(block_index, thread.frame + kBlockIndex);
      std::ranges::copy(threads[i], thread.frame + kThreadIndex);
      run_until_stopped(module.code.data(), thread);
      if (thread.state == Thread::State::kAtBarrier) waiting.push_back(thread);
    }
    while (!waiting.empty()) {
      memory.pass_barrier();
      reorder(waiting);
      for (Thread& thread : waiting) run_until_stopped(module.code.data(), thread);
      std::erase_if(waiting, [](const Thread& t) { return t.state == Thread::State::kExited; });
    }
  });
  return memory.traffic();
}

}  // namespace simulator::ptx
