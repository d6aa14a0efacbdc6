// What one call does, settled in advance for every call whose tensors have the same geometry.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "kernel.h"

namespace halide_torch {

using Sizes = std::vector<int64_t>;
using Number = std::variant<int64_t, double>;

// In torch's order, with strides in elements.
struct Geometry {
  Sizes sizes, strides;
};

struct Plan {
  struct Input {
    Geometry view;     // As the kernel sees it.
    int number_bytes;  // Unless zero, it is one float or double, which the kernel takes by value.
  };
  struct Table {
    uintptr_t address;
    Geometry view;
  };
  struct Output {
    Geometry whole, view;
    int32_t dtype;
    int64_t bytes;
    Sizes origin;  // The kernel's coordinates of its first element, unless they are all 0.
  };
  struct Step {
    Kernel kernel;
    std::vector<int> outputs;
  };

  // Allocates the results that are null. Throws KernelError.
  void run(const void* const* data, const Number* scalars, size_t scalar_count,
           OwnedTensor* results) const;

  int device;
  bool pointwise;
  std::vector<Input> inputs;
  std::vector<Table> tables;
  std::vector<Output> outputs;
  std::vector<Step> steps;
};

}  // namespace halide_torch
