// The CUDA driver, opened on first use. No toolkit is needed to build against it.
#pragma once

#include <cstdint>

namespace halide_torch {

struct CudaDriver {
  using Status = int;
  static constexpr Status kSuccess = 0, kNotSupported = 801;

  Status (*cuGetErrorName)(Status, const char** name);
  Status (*cuDeviceGet)(int* device, int index);
  Status (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Status (*cuDevicePrimaryCtxRetain)(void** context, int device);
  Status (*cuCtxPushCurrent_v2)(void* context);
  Status (*cuCtxPopCurrent_v2)(void** context);
  Status (*cuModuleLoadDataEx)(void** module, const void* image, unsigned options, int* keys,
                               void** values);
  Status (*cuModuleGetFunction)(void** function, void* module, const char* name);
  Status (*cuLaunchKernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                           unsigned block_x, unsigned block_y, unsigned block_z,
                           unsigned shared_bytes, void* stream, void** arguments, void** extra);

  // All three throw KernelError, and a later call tries again.
  static const CudaDriver& get();
  void check(Status status, const char* call) const;
  void* primary_context(int index) const;  // The one that torch uses.
};

}  // namespace halide_torch
