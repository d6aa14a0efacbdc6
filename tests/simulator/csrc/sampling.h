// Counts what the warps of a few blocks do. benchmarks/gpu_model.py turns that into a time.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "ptx.h"

namespace simulator::ptx {

class Sampler {
 public:
  Sampler(size_t threads, std::vector<Range> allocations)
      : threads_(threads), allocations_(std::move(allocations)) {}

  void note_access(const Thread& thread, uint64_t address, size_t bytes, Access, bool is_shared);
  void note_end(const Thread& thread) { threads_[thread.number - 1].slots = thread.slots; }
  void end_block();

  // For the whole grid, of which the blocks so far are a sample.
  Counts counts(uint64_t blocks) const;

 private:
  struct Touch {
    uint64_t address;
    uint32_t instruction, jumps, bytes;
    Access access;
    bool is_shared;
  };
  struct Trace {
    std::vector<Touch> touches;  // The first ones. The rest are taken to be like them.
    uint64_t count = 0, slots = 0;
  };

  double count_warp(size_t first);  // Returns its waits.

  std::vector<Trace> threads_;
  std::vector<Range> allocations_;
  std::unordered_map<uint64_t, unsigned> seen_;      // How this block has touched each sector.
  std::map<std::pair<size_t, bool>, double> moved_;  // For each allocation, read and written.
  std::unordered_map<uint64_t, std::vector<double>> atomics_;  // For each address and block.
  Counts totals_;
  uint64_t sampled_ = 0;
};

}  // namespace simulator::ptx
