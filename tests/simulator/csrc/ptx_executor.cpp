// Runs a grid one thread at a time, and checks every access to memory.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numbers>
#include <numeric>
#include <optional>
#include <random>
#include <sstream>
#include <utility>

#include "ptx.h"
#include "races.h"
#include "sampling.h"

namespace simulator::ptx {

class Memory {
 public:
  Memory(const Module& module, const Function& kernel, unsigned shared_bytes,
         std::vector<Range> allocations, Sampler* sampler)
      : module_(module),
        kernel_(kernel),
        shared_(shared_bytes),
        allocations_(std::move(allocations)),
        sampler_(sampler) {}

  void begin_block() {
    // All ones is a NaN in each floating type, so a read before the first write shows.
    std::fill(shared_.begin(), shared_.end(), 0xff);
    in_shared_.forget(), in_shared_.begin_block(), in_global_.begin_block();
  }
  void pass_barrier() { in_shared_.pass_barrier(), in_global_.pass_barrier(); }
  uint64_t shared_address() const { return reinterpret_cast<uint64_t>(shared_.data()); }
  Traffic traffic() const { return traffic_; }

  void* locate(const Thread& thread, const Instruction& instruction, uint64_t address, size_t bytes,
               Access access, const void* stored) {
    if (address & (bytes - 1)) fail(kMisalignedAddress, "misaligned", address, bytes);
    if (instruction.space == Space::kShared) address += shared_address();
    const Space space = space_of(thread, instruction.space, address, bytes, access);
    if (space == Space::kGeneric) fail(kIllegalAddress, "out-of-bounds or foreign", address, bytes);
    void* const place = reinterpret_cast<void*>(address);
    const bool is_shared = space == Space::kShared;
    if (!is_shared && space != Space::kGlobal) return place;
    if (sampler_) return sampler_->note_access(thread, address, bytes, access, is_shared), place;
    if (instruction.read_only) return place;
    const bool changes = stored && std::memcmp(place, stored, bytes);
    if ((is_shared ? in_shared_ : in_global_)
            .is_race(thread.number, address, bytes, access, changes)) {
      fail(kIllegalAddress, is_shared ? "missing barrier: racing shared" : "racing global", address,
           bytes);
    }
    return place;
  }

 private:
  // Where the access lies; kGeneric if it is nowhere that the instruction may reach.
  Space space_of(const Thread& thread, Space space, uint64_t address, size_t bytes, Access access) {
    const auto may_be = [&](Space candidate) {
      return space == candidate || space == Space::kGeneric;
    };
    if (may_be(Space::kGlobal) && is_allocated(address, bytes)) {
      size_t& widest = access == Access::kLoad ? traffic_.widest_load : traffic_.widest_store;
      widest = std::max(widest, bytes);
      if (access != Access::kStore) traffic_.loaded += bytes;
      if (access != Access::kLoad) traffic_.stored += bytes;
      return Space::kGlobal;
    }
    const Range shared{shared_address(), shared_.size()};
    const Range frame{thread.frame[kFrameAddress], module_.frame_slots * sizeof(uint64_t)};
    if (may_be(Space::kShared) && shared.holds(address, bytes)) return Space::kShared;
    if (may_be(Space::kLocal) && frame.holds(address, bytes)) return Space::kLocal;
    const bool is_table = access == Access::kLoad && is_constant(address, bytes);
    return is_table ? Space::kConstant : Space::kGeneric;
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
  std::vector<Range> allocations_;
  Sampler* sampler_;
  Races in_shared_, in_global_;
  Traffic traffic_;
};

void* Thread::locate(const Instruction& instruction, uint64_t address, size_t bytes, Access access,
                     const void* stored) const {
  return memory->locate(*this, instruction, address, bytes, access, stored);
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
    thread.slots += instruction.slots;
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

// Completes the shuffles whose lanes have all arrived, and returns whether there were any.
bool exchange(const Instruction* code, const std::vector<Thread*>& by_number) {
  std::vector<Thread*> served;
  for (Thread* thread : by_number) {
    if (!thread || thread->state != Thread::State::kAtShuffle) continue;
    const auto [value, mask, source, in_range] = thread->shuffle;
    const size_t lane = (thread->number - 1) % kWarp, first = thread->number - 1 - lane;
    const auto is_here = [&](size_t other) {
      const Thread* mate = first + other < by_number.size() ? by_number[first + other] : nullptr;
      return mate && mate->state == thread->state && mate->next == thread->next &&
             mate->shuffle.mask == mask;
    };
    if (!(mask >> lane & mask >> source & 1)) {
      throw Error(kLaunchFailed, "a shuffle's mask leaves out a lane that takes part");
    }
    // The first lane of a mask has looked for the others.
    const size_t leader = std::countr_zero(mask);
    bool complete = lane == leader ||
                    (is_here(leader) &&
                     std::ranges::binary_search(served, first + leader + 1, {}, &Thread::number));
    for (size_t other = 0; lane == leader && other < kWarp; ++other) {
      complete &= !(mask >> other & 1) || is_here(other);
    }
    if (!complete) continue;
    const std::vector<Operand>& operands = code[thread->next - 1].operands;
    thread->frame[operands[0].slot] = by_number[first + source]->shuffle.value;
    thread->frame[operands[1].slot] = in_range;
    served.push_back(thread);
  }
  for (Thread* thread : served) thread->state = Thread::State::kRunning;
  return !served.empty();
}

// Once no shuffle can be completed, all the threads that are left must be at one barrier.
void check_barrier(const std::vector<Thread>& waiting, size_t threads) {
  for (const Thread& thread : waiting) {
    if (thread.state == Thread::State::kAtShuffle) {
      throw Error(kLaunchFailed, "a shuffle's mask names a lane that is absent");
    }
  }
  const auto elsewhere = [&](const Thread& thread) { return thread.next != waiting[0].next; };
  if (waiting.size() != threads || std::ranges::any_of(waiting, elsewhere)) {
    throw Error(kLaunchFailed, "a block's threads do not reach the same barriers");
  }
}

constexpr uint64_t kSampledBlocks = 6;

// Spread over the grid, in steps that no row of it is likely to divide.
std::vector<Triple> blocks_to_run(const Launch& launch) {
  const auto [width, height, depth] = launch.grid;
  const uint64_t count = uint64_t{width} * height * depth;
  const bool all = !launch.sampled || count <= kSampledBlocks;
  std::vector<Triple> blocks;
  for (uint64_t i = 0; i < (all ? count : kSampledBlocks); ++i) {
    const uint64_t n = all ? i : count * std::fmod((i + 1) * std::numbers::sqrt2, 1);
    blocks.push_back(
        {unsigned(n % width), unsigned(n / width % height), unsigned(n / width / height)});
  }
  return blocks;
}

}  // namespace

Traffic execute(const Module& module, const Function& kernel, const Launch& launch,
                std::vector<Range> allocations) {
  const size_t thread_count = launch.block[0] * launch.block[1] * launch.block[2];
  std::optional<Sampler> sampler;
  if (launch.sampled) sampler.emplace(thread_count, allocations);
  Memory memory(module, kernel, launch.shared_bytes, std::move(allocations),
                sampler ? &*sampler : nullptr);

  // Without a barrier each thread ends before the next begins, and one frame serves them all.
  const size_t frame_count = kernel.has_barrier ? thread_count : 1;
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
  std::vector<size_t> turns(thread_count);
  std::iota(turns.begin(), turns.end(), 0);
  if (launch.order == ThreadOrder::kBackward) std::ranges::reverse(turns);
  std::minstd_rand random;
  const auto reorder = [&](auto& items) {
    if (launch.order == ThreadOrder::kShuffled) std::ranges::shuffle(items, random);
  };

  const auto run = [&](Thread& thread) {
    run_until_stopped(module.code.data(), thread);
    if (sampler && thread.state == Thread::State::kExited) sampler->note_end(thread);
  };
  std::vector<Thread> waiting;
  for (const Triple& block_index : blocks_to_run(launch)) {
    memory.begin_block();
    reorder(turns);
    for (const size_t i : turns) {
      Thread thread{&frames[waiting.size() * frame_slots], &memory, kernel.entry, i + 1};
      std::ranges::copy(block_index, thread.frame + kBlockIndex);
      std::ranges::copy(threads[i], thread.frame + kThreadIndex);
      run(thread);
      if (thread.state != Thread::State::kExited) waiting.push_back(thread);
    }
    while (!waiting.empty()) {
      reorder(waiting);
      std::vector<Thread*> by_number(thread_count);
      for (Thread& thread : waiting) by_number[thread.number - 1] = &thread;
      if (!exchange(module.code.data(), by_number)) {
        check_barrier(waiting, thread_count);
        memory.pass_barrier();
        for (Thread& thread : waiting) thread.state = Thread::State::kRunning;
      }
      for (Thread& thread : waiting) {
        if (thread.state == Thread::State::kRunning) run(thread);
      }
      std::erase_if(waiting, [](const Thread& t) { return t.state == Thread::State::kExited; });
    }
    if (sampler) sampler->end_block();
  }
  Traffic traffic = memory.traffic();
  if (sampler)
    traffic.counts = sampler->counts(uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2]);
  return traffic;
}

}  // namespace simulator::ptx
