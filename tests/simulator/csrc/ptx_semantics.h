// What each PTX instruction does, as handlers over the C++ type that stands for its PTX type.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ptx.h"

namespace simulator::ptx {

using Half = _Float16;

template <typename T>
constexpr bool kIsFloat = std::is_same_v<T, Half> || std::is_floating_point_v<T>;
template <typename T>
constexpr unsigned kBits = 8 * sizeof(T);

// Arithmetic on halves is exact in double, so writing the result rounds it once.
template <typename T>
using Value = std::conditional_t<std::is_same_v<T, Half>, double, T>;

template <typename T>
Value<T> flushed(Value<T> value, const Instruction& instruction) {
  if constexpr (kIsFloat<T> && sizeof(T) < 8) {
    const Value<T> smallest_normal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-14;
    if (instruction.flush_subnormals && std::abs(value) < smallest_normal) {
      return std::copysign(Value<T>{0}, value);
    }
  }
  return value;
}

inline uint64_t bits_of(const Thread& thread, const Operand& operand) {
  return thread.frame[operand.slot] + operand.constant;
}

template <typename T>
Value<T> from_bits(uint64_t bits, const Instruction& instruction) {
  if constexpr (std::is_same_v<T, bool>) return bits & 1;
  T value;
  std::memcpy(&value, &bits, sizeof value);
  return flushed<T>(value, instruction);
}

// Signed values are extended, because a register may be wider than the instruction's type.
template <typename T>
uint64_t to_bits(Value<T> value, const Instruction& instruction) {
  if constexpr (kIsFloat<T>) {
    if (instruction.saturate) value = value > 0 ? std::min<Value<T>>(value, 1) : 0;
    const T rounded = static_cast<T>(flushed<T>(value, instruction));
    uint64_t bits = 0;
    std::memcpy(&bits, &rounded, sizeof rounded);
    return bits;
  } else {
    return static_cast<uint64_t>(value);
  }
}

template <typename T>
Value<T> read(const Thread& thread, const Instruction& instruction, size_t index) {
  return from_bits<T>(bits_of(thread, instruction.operands[index]), instruction);
}

template <typename T>
void write(Thread& thread, const Instruction& instruction, Value<T> value, size_t index = 0) {
  thread.frame[instruction.operands[index].slot] = to_bits<T>(value, instruction);
}

// Control.

inline void branch(Thread& thread, const Instruction& instruction) {
  thread.next = bits_of(thread, instruction.operands[0]);
  ++thread.jumps;
}

template <Thread::State kState>
void stop(Thread& thread, const Instruction&) {
  thread.state = kState;
}

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// Its operands are the result, the predicate, the value, the lane, the segment and the mask.
template <Shuffle kMode>
void post_shuffle(Thread& thread, const Instruction& instruction) {
  const auto word = [&](size_t index) { return int(read<uint32_t>(thread, instruction, index)); };
  const int lane = (thread.number - 1) % kWarp, given = word(3) & 31, fixed = word(4) >> 8 & 31;
  const int limit = (lane & fixed) | (word(4) & 31 & ~fixed);
  const int source = kMode == Shuffle::kUp          ? lane - given
                     : kMode == Shuffle::kDown      ? lane + given
                     : kMode == Shuffle::kButterfly ? lane ^ given
                                                    : (lane & fixed) | (given & ~fixed);
  const bool in_range = kMode == Shuffle::kUp ? source >= limit : source <= limit;
  thread.shuffle = {uint32_t(word(2)), uint32_t(word(5)), uint32_t(in_range ? source : lane),
                    in_range};
  thread.state = Thread::State::kAtShuffle;
}

inline void trap(Thread&, const Instruction&) { throw Error(kLaunchFailed, "a kernel trapped"); }

// Arithmetic. An operation is a lambda of one to three values.

template <typename T, typename Operation>
auto evaluate(const Thread& thread, const Instruction& instruction, size_t first, int shift = 0) {
  const auto source = [&](size_t index) {
    return from_bits<T>(bits_of(thread, instruction.operands[first + index]) >> shift, instruction);
  };
  if constexpr (std::is_invocable_v<Operation, Value<T>>) {
    return Operation{}(source(0));
  } else if constexpr (std::is_invocable_v<Operation, Value<T>, Value<T>>) {
    return Operation{}(source(0), source(1));
  } else {
    return Operation{}(source(0), source(1), source(2));
  }
}

template <typename T, typename Operation, typename Result = T>
void compute(Thread& thread, const Instruction& instruction) {
  write<Result>(thread, instruction, evaluate<T, Operation>(thread, instruction, 1));
}

template <typename Operation>
void compute_half_pair(Thread& thread, const Instruction& instruction) {
  const auto lane = [&](int shift) {
    return to_bits<Half>(evaluate<Half, Operation>(thread, instruction, 1, shift), instruction);
  };
  write<uint32_t>(thread, instruction, lane(0) | lane(16) << 16);
}

template <typename Comparison>
void compare_half_pair(Thread& thread, const Instruction& instruction) {
  for (int lane : {0, 1}) {
    const bool holds = evaluate<Half, Comparison>(thread, instruction, 2, 16 * lane);
    write<bool>(thread, instruction, holds, lane);
  }
}

enum class Product { kLow, kHigh, kWide };

// mul, mad and madc: a fourth operand is added to the chosen part of the product.
template <typename T, Product kPart>
void multiply(Thread& thread, const Instruction& instruction) {
  using Wide = unsigned __int128;
  using Result = std::conditional_t<kPart == Product::kWide, uint64_t, std::make_unsigned_t<T>>;
  const Wide product =
      Wide(read<T>(thread, instruction, 1)) * Wide(read<T>(thread, instruction, 2));
  Wide sum = static_cast<Result>(kPart == Product::kHigh ? product >> kBits<T> : product);
  if (instruction.operands.size() > 3) sum += read<Result>(thread, instruction, 3);
  sum += instruction.carry_in && thread.carry;
  if (instruction.carry_out) thread.carry = sum >> kBits<T>;
  write<Result>(thread, instruction, sum);
}

template <typename T, int kSign>
void add_with_carry(Thread& thread, const Instruction& instruction) {
  using Unsigned = std::make_unsigned_t<T>;
  const __int128 addend =
      __int128{read<Unsigned>(thread, instruction, 2)} + (instruction.carry_in && thread.carry);
  const __int128 sum = read<Unsigned>(thread, instruction, 1) + kSign * addend;
  if (instruction.carry_out) thread.carry = sum >> kBits<T>;
  write<T>(thread, instruction, sum);
}

template <typename T, bool kLeft>
void shift(Thread& thread, const Instruction& instruction) {
  const __int128 value = read<T>(thread, instruction, 1);
  const unsigned count = std::min(read<uint32_t>(thread, instruction, 2), kBits<T>);
  write<T>(thread, instruction, kLeft ? value << count : value >> count);
}

template <typename T>
void extract_bit_field(Thread& thread, const Instruction& instruction) {
  const unsigned start = std::min<unsigned>(read<uint8_t>(thread, instruction, 2), kBits<T>);
  const unsigned length = std::min<unsigned>(read<uint8_t>(thread, instruction, 3), kBits<T>);
  const __int128 one = 1, value = read<T>(thread, instruction, 1);
  __int128 field = (value >> start) & ((one << length) - 1);
  if (std::is_signed_v<T> && length && field >> (length - 1)) field -= one << length;
  write<T>(thread, instruction, field);
}

template <typename T>
void insert_bit_field(Thread& thread, const Instruction& instruction) {
  using Wide = unsigned __int128;
  const unsigned start = std::min<unsigned>(read<uint8_t>(thread, instruction, 3), kBits<T>);
  const unsigned length = std::min<unsigned>(read<uint8_t>(thread, instruction, 4), kBits<T>);
  const Wide mask = ((Wide{1} << length) - 1) << start;
  const Wide field = read<T>(thread, instruction, 1), base = read<T>(thread, instruction, 2);
  write<T>(thread, instruction, (base & ~mask) | (field << start & mask));
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const auto byte = static_cast<int8_t>(bytes >> 8 * (selectors & 7));
    result |= uint32_t{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

// Moves and conversions.

inline void select(Thread& thread, const Instruction& instruction) {
  const size_t chosen = read<bool>(thread, instruction, 3) ? 1 : 2;
  write<uint64_t>(thread, instruction, read<uint64_t>(thread, instruction, chosen));
}

template <typename T>
void pack(Thread& thread, const Instruction& instruction) {
  const size_t parts = instruction.operands.size() - 1, width = kBits<T> / parts;
  uint64_t whole = 0;
  for (size_t i = 0; i < parts; ++i) {
    whole |= (read<uint64_t>(thread, instruction, 1 + i) & ((1ull << width) - 1)) << i * width;
  }
  write<uint64_t>(thread, instruction, whole);
}

template <typename T>
void unpack(Thread& thread, const Instruction& instruction) {
  const size_t parts = instruction.operands.size() - 1, width = kBits<T> / parts;
  const uint64_t whole = read<uint64_t>(thread, instruction, parts);
  for (size_t i = 0; i < parts; ++i) {
    write<uint64_t>(thread, instruction, whole >> i * width & ((1ull << width) - 1), i);
  }
}

// The executor has set the instruction's rounding mode, which nearbyint and the casts obey.
template <typename To, typename From, bool kToWholeNumber>
void convert(Thread& thread, const Instruction& instruction) {
  Value<From> value = read<From>(thread, instruction, 1);
  if constexpr (kIsFloat<From> && kToWholeNumber) value = std::nearbyint(value);
  if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    using Limits = std::numeric_limits<To>;
    const auto clamped = std::clamp<long double>(value, Limits::min(), Limits::max());
    write<To>(thread, instruction, std::isnan(value) ? 0 : static_cast<To>(clamped));
  } else {
    write<To>(thread, instruction, static_cast<Value<To>>(value));
  }
}

// Memory. Floats move as bits, so that a NaN's payload survives.

template <typename T>
void load(Thread& thread, const Instruction& instruction) {
  const size_t lanes = instruction.operands.size() - 1;
  const auto* source = static_cast<const char*>(thread.locate(
      instruction, read<uint64_t>(thread, instruction, lanes), lanes * sizeof(T), Access::kLoad));
  for (size_t lane = 0; lane < lanes; ++lane) {
    uint64_t bits = 0;
    std::memcpy(&bits, source + lane * sizeof(T), sizeof(T));
    if constexpr (!kIsFloat<T>) bits = static_cast<T>(bits);
    write<uint64_t>(thread, instruction, bits, lane);
  }
}

template <typename T>
void store(Thread& thread, const Instruction& instruction) {
  const size_t lanes = instruction.operands.size() - 1;
  std::array<char, 32> stored;  // The widest store that PTX has.
  for (size_t lane = 0; lane < lanes; ++lane) {
    const uint64_t bits = read<uint64_t>(thread, instruction, 1 + lane);
    std::memcpy(stored.data() + lane * sizeof(T), &bits, sizeof(T));
  }
  const size_t bytes = lanes * sizeof(T);
  const uint64_t address = read<uint64_t>(thread, instruction, 0);
  std::memcpy(thread.locate(instruction, address, bytes, Access::kStore, stored.data()),
              stored.data(), bytes);
}

// Threads take turns, so a plain read and write is atomic.
template <typename T, typename Operation>
void atomic(Thread& thread, const Instruction& instruction) {
  void* target = thread.locate(instruction, read<uint64_t>(thread, instruction, 1), sizeof(T),
                               Access::kAtomic);
  uint64_t before = 0;
  std::memcpy(&before, target, sizeof(T));
  const Value<T> old = from_bits<T>(before, instruction), first = read<T>(thread, instruction, 2);
  uint64_t after;
  if constexpr (std::is_invocable_v<Operation, Value<T>, Value<T>>) {
    after = to_bits<T>(Operation{}(old, first), instruction);
  } else {
    after = to_bits<T>(Operation{}(old, first, read<T>(thread, instruction, 3)), instruction);
  }
  std::memcpy(target, &after, sizeof(T));
  write<uint64_t>(thread, instruction, before);
}

}  // namespace simulator::ptx
