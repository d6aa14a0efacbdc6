// Lends torch's CUDA context, current stream and caching allocator to one Halide call.
#pragma once

#include <optional>
#include <vector>

#include "cuda_driver.h"
#include "kernel.h"
#include "library.h"
#include "torch_abi.h"

namespace halide_torch {

class CudaHandoff {
 public:
  static void install(const Library& library);

  CudaHandoff(const Library& library, int device);

  // Returns the pipeline's status. Throws KernelError if the driver or the allocator failed.
  int run(int (*pipeline)(void**), void** arguments);

 private:
  struct Hooks;

  const CudaDriver& driver_;
  const halide_device_interface_t* interface_;
  int device_;
  void* context_;
  void* stream_ = nullptr;
  std::vector<OwnedTensor> intermediates_;
  std::optional<KernelError> refusal_;  // An exception may not cross Halide's frames.
};

}  // namespace halide_torch
