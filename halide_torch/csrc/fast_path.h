// A dispatcher kernel that takes a pointwise operator's ordinary calls without entering Python.
// Every other call, and so every error message, is left to the Python kernel.
#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <string>

#include "kernel.h"

namespace halide_torch {

struct FastPath {
  static constexpr int kDtypes = 4;  // float16, bfloat16, float32, float64

  std::string name, overload;
  std::string argument_kinds;  // One letter each: t(ensor), f(loat) or b(ool).
  int outputs = 0;
  // Takes the arguments off a boxed stack, which keeps owning them, and sets the results.
  std::function<void(const uint64_t* stack, OwnedTensor* results)> fallback;
  std::atomic<const Kernel*> kernels[2][kDtypes] = {};  // [on CUDA][dtype], set once built.

  // Boxed kernels get no closure, so each needs a function of its own from a fixed pool.
  // Returns null once that is used up.
  static FastPath* claim();
  void register_with_torch(const std::string& space) const;
};

inline double unbox_double(uint64_t slot) {
  double real;
  std::memcpy(&real, &slot, sizeof real);
  return real;
}

}  // namespace halide_torch
