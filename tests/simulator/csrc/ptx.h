// A PTX interpreter, as large as Halide's and NVRTC's output needs. Whatever it does not know, it
// refuses.
#pragma once

#include <array>
#include <cfenv>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "status.h"

namespace simulator::ptx {

constexpr unsigned kWarp = 32;

// A thread's registers, parameters and local arrays are 64-bit slots of one frame.
enum ReservedSlot : uint32_t {
  kZero,
  kFrameAddress,
  kSharedAddress,
  kThreadIndex,
  kBlockIndex = kThreadIndex + 3,
  kBlockSize = kBlockIndex + 3,
  kGridSize = kBlockSize + 3,
  kReservedSlots = kGridSize + 3,
};

// Its value is frame[slot] + constant, which covers registers, literals, addresses and labels.
struct Operand {
  uint32_t slot = kZero;
  uint64_t constant = 0;
};

enum class Space { kGeneric, kGlobal, kShared, kLocal, kConstant };
enum class Access { kLoad, kStore, kAtomic };

struct Thread;
struct Instruction;
using Handler = void (*)(Thread&, const Instruction&);

struct Instruction {
  Handler run = nullptr;
  std::vector<Operand> operands;  // Destinations first; vectors are flattened.
  Operand guard{kZero, 1};
  bool guard_negated = false;
  bool flush_subnormals = false;
  bool saturate = false;
  bool carry_in = false;
  bool carry_out = false;
  bool read_only = false;  // It loads what no thread may store.
  unsigned slots = 1;      // Its time in a scheduler, as so many float32 additions.
  int rounding = FE_TONEAREST;
  Space space = Space::kGeneric;
};

struct Parameter {
  uint32_t slot;
  size_t bytes;
};

struct Function {
  std::string name;
  std::vector<Parameter> parameters;
  Parameter result{kZero, 0};
  unsigned shared_bytes = 0;        // In arrays of its own.
  uint32_t return_address = kZero;  // PTX from Halide has no recursion, so one slot is enough.
  size_t entry = 0;
  bool has_barrier = false;  // Or a shuffle.
};

struct Module {
  std::vector<Instruction> code;
  std::map<std::string, Function, std::less<>> functions;
  std::deque<std::vector<uint8_t>> constants;
  uint32_t frame_slots = kReservedSlots;
};

struct Range {
  uint64_t begin = 0;
  uint64_t bytes = 0;

  bool holds(uint64_t address, uint64_t size) const {
    return size <= bytes && address - begin <= bytes - size;
  }
};

// In which a block's threads take their turns between two barriers.
enum class ThreadOrder { kForward, kBackward, kShuffled };

struct Launch {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  std::vector<uint64_t> arguments;
  ThreadOrder order = ThreadOrder::kForward;
  bool sampled = false;  // Then only a few blocks run, to be counted.
};

// Over all of a launch's warps, except where the name says otherwise.
struct Counts {
  double slots = 0, wavefronts = 0, l2_bytes = 0, memory_bytes = 0, atomic_sectors = 0;
  double atomics_at_one_place = 0, slots_in_a_warp = 0, waits_in_a_warp = 0;
};

// A launch's accesses to global memory, in bytes, as if there were no cache. An atomic is both.
struct Traffic {
  size_t widest_load = 0;
  size_t widest_store = 0;
  uint64_t loaded = 0;
  uint64_t stored = 0;
  Counts counts;  // If it was sampled.
};

class Memory;

struct Thread {
  enum class State { kRunning, kAtBarrier, kAtShuffle, kExited };

  // Checks the access, and returns where it lands in the host's memory.
  void* locate(const Instruction& instruction, uint64_t address, size_t bytes, Access access,
               const void* stored = nullptr) const;

  uint64_t* frame;
  Memory* memory;
  size_t next = 0;
  size_t number = 0;  // Within its block, from 1.
  State state = State::kRunning;
  bool carry = false;
  uint64_t slots = 0;
  uint32_t jumps = 0;
  struct {
    uint32_t value, mask, source;
    bool in_range;
  } shuffle{};
};

Module parse(std::string_view text);

// Sets the handler and flags of an instruction whose operands are already in place.
void decode(std::string_view mnemonic, size_t destinations, Instruction& instruction);

// Runs a kernel to its end. It may touch no global memory outside `allocations`.
Traffic execute(const Module& module, const Function& kernel, const Launch& launch,
                std::vector<Range> allocations);

}  // namespace simulator::ptx
