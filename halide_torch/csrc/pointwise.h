// Runs a pointwise kernel over operands of any rank, strides and size, without copying them.
#pragma once

#include <cstdint>

#include "kernel.h"

namespace halide_torch {

constexpr int kMaxRank = 64;  // As in torch.
constexpr int kMaxOperands = 32;

struct Shape {
  int rank = 0;
  int64_t sizes[kMaxRank];
};

struct Operand {
  char* data;  // Null for a number, which the kernel takes by value.
  double number;
  int64_t strides[kMaxRank];  // In elements, one per dimension of the shape; 0 where broadcast.
};

// The kernel's parameters are: each input's buffer, whether it is a number and that number;
// whether all buffers are aligned; the operator's scalars; the outputs' buffers.
struct PointwiseCall {
  Shape shape;
  int inputs = 0;
  int outputs = 0;
  int scalar_count = 0;
  Operand operands[kMaxOperands];  // The inputs, then the outputs.
  halide_scalar_value_t* scalars = nullptr;

  int first_scalar_parameter() const { return 3 * inputs + 1; }
};

// Throws KernelError.
void run_pointwise(const Kernel& kernel, const PointwiseCall& call, int device);

}  // namespace halide_torch
