// Finds two threads that meet at one address with nothing to order them.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

#include "ptx.h"

namespace simulator::ptx {

class Races {
 public:
  void begin_block() { ++block_, ++interval_; }
  void pass_barrier() { ++interval_; }

  // Two threads may meet only if both load, both use atomics, or both store the same value, as
  // Halide's overlapping tiles do. A loop of swaps may also load what it swaps.
  bool is_race(size_t thread, uint64_t address, size_t bytes, Access access, bool changes) {
    const uint8_t kind = 1 << static_cast<int>(access);
    const auto clashes = [&](uint8_t others) {
      constexpr uint8_t kStore = 1 << static_cast<int>(Access::kStore);
      return kind == kStore ? (others & ~kStore) || (others && changes) : others & kStore;
    };
    bool found = false;
    for (size_t i = 0; i < bytes; i += 4) {
      Touches& seen = at(address + i);
      if (seen.block != block_) seen = {block_, 0, 0, 0, uint8_t(seen.earlier | seen.ours), 0};
      if (seen.interval != interval_) seen.interval = interval_, seen.thread = thread, seen.now = 0;
      if (seen.thread != thread) seen.thread = 0;
      found |= clashes(seen.earlier) || (!seen.thread && clashes(seen.now));
      seen.now |= kind, seen.ours |= kind;
    }
    return found;
  }

  void forget() { pages_.clear(), page_ = nullptr; }

 private:
  // The kinds of access to the element at one address.
  struct Touches {
    uint32_t block = 0, interval = 0;
    uint16_t thread = 0;                     // The only one since the last barrier, or zero.
    uint8_t now = 0, earlier = 0, ours = 0;  // Since that barrier, by other blocks, by this block.
  };
  static constexpr uint64_t kPage = 256;

  Touches& at(uint64_t address) {
    if (!page_ || address / kPage != number_) page_ = &pages_[number_ = address / kPage];
    return (*page_)[address % kPage];
  }

  std::unordered_map<uint64_t, std::array<Touches, kPage>> pages_;
  std::array<Touches, kPage>* page_ = nullptr;
  uint64_t number_ = 0;
  uint32_t block_ = 0, interval_ = 0;
};

}  // namespace simulator::ptx
