// The part of torch's stable C ABI (version 2.10) that the launcher uses. It is looked up at run
// time, so the build needs no torch and one binary serves every build of it.
#pragma once

#include <cstdint>
#include <memory>

struct AtenTensorOpaque;

namespace halide_torch {

using TensorHandle = AtenTensorOpaque*;
using ParallelBody = void (*)(int64_t begin, int64_t end, void* closure);

// tests/test_binary.py compares these with torch's headers. All return int32_t.
#define HALIDE_TORCH_CPU_FUNCTIONS(F)                                                    \
  F(aoti_torch_device_type_cpu, ())                                                      \
  F(aoti_torch_device_type_cuda, ())                                                     \
  F(aoti_torch_dtype_uint8, ())                                                          \
  F(aoti_torch_get_dim, (TensorHandle, int64_t*))                                        \
  F(aoti_torch_get_sizes, (TensorHandle, int64_t**))                                     \
  F(aoti_torch_get_strides, (TensorHandle, int64_t**))                                   \
  F(aoti_torch_get_dtype, (TensorHandle, int32_t*))                                      \
  F(aoti_torch_get_device_type, (TensorHandle, int32_t*))                                \
  F(aoti_torch_get_device_index, (TensorHandle, int32_t*))                               \
  F(aoti_torch_get_storage_offset, (TensorHandle, int64_t*))                             \
  F(aoti_torch_get_storage_size, (TensorHandle, int64_t*))                               \
  F(aoti_torch_delete_tensor_object, (TensorHandle))                                     \
  F(aoti_torch_empty_strided,                                                            \
    (int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, TensorHandle*)) \
  F(torch_get_const_data_ptr, (TensorHandle, const void**))                              \
  F(torch_get_mutable_data_ptr, (TensorHandle, void**))                                  \
  F(torch_parallel_for, (int64_t, int64_t, int64_t, ParallelBody, void*))

#define HALIDE_TORCH_CUDA_FUNCTIONS(F) F(aoti_torch_get_current_cuda_stream, (int32_t, void**))

// From torch 2.14. They are null before that.
#define HALIDE_TORCH_PYTHON_FUNCTIONS(F)                \
  F(torch_tensor_from_pyobject, (void*, TensorHandle*)) \
  F(torch_tensor_to_pyobject, (TensorHandle, void*, void**))

#define HALIDE_TORCH_DECLARE(name, parameters) int32_t(*name) parameters;
struct TorchCpu {
  HALIDE_TORCH_CPU_FUNCTIONS(HALIDE_TORCH_DECLARE)
  HALIDE_TORCH_PYTHON_FUNCTIONS(HALIDE_TORCH_DECLARE)
};
struct TorchCuda {
  HALIDE_TORCH_CUDA_FUNCTIONS(HALIDE_TORCH_DECLARE)
};
#undef HALIDE_TORCH_DECLARE

// Both throw std::runtime_error if the library is not loaded or lacks a function.
const TorchCpu& torch_cpu();
const TorchCuda& torch_cuda();

struct TensorDeleter {
  void operator()(TensorHandle tensor) const {
    torch_cpu().aoti_torch_delete_tensor_object(tensor);
  }
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, TensorDeleter>;

constexpr int kCpu = -1;  // In place of a CUDA device's index.

// Null if torch's allocator refuses.
OwnedTensor empty_tensor(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                         int device);

// Runs body(begin, end) on torch's intra-op threads. The body must not throw.
template <typename Body>
bool parallel_for(int64_t count, int64_t grain, Body body) {
  const ParallelBody call = [](int64_t begin, int64_t end, void* closure) {
    (*static_cast<Body*>(closure))(begin, end);
  };
  return torch_cpu().torch_parallel_for(0, count, grain, call, &body) == 0;
}

}  // namespace halide_torch
