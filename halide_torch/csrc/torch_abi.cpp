#include "torch_abi.h"

#include <stdexcept>
#include <string>

#include "platform.h"

namespace halide_torch {
namespace {

void* require_symbol(const std::string& stem, const char* name) {
  void* library = platform::loaded_torch_library(stem.c_str());
  if (!library) throw std::runtime_error("torch's library " + stem + " is not loaded");
  void* symbol = platform::find_symbol(library, name);
  if (!symbol) throw std::runtime_error(stem + " lacks " + name + "; torch 2.10+ is needed");
  return symbol;
}

}  // namespace

#define LOOK_UP(name, parameters) \
  reinterpret_cast<int32_t(*) parameters>(require_symbol(stem, #name)),

#define LOOK_FOR(name, parameters)         \
  reinterpret_cast<int32_t(*) parameters>( \
      platform::find_symbol(platform::loaded_torch_library(stem), #name)),

const TorchCpu& torch_cpu() {
  const char* stem = "torch_cpu";
  static const TorchCpu functions{HALIDE_TORCH_CPU_FUNCTIONS(LOOK_UP)
                                      HALIDE_TORCH_PYTHON_FUNCTIONS(LOOK_FOR)};
  return functions;
}

const TorchCuda& torch_cuda() {
  const char* stem = "torch_cuda";
  static const TorchCuda functions{HALIDE_TORCH_CUDA_FUNCTIONS(LOOK_UP)};
  return functions;
}

OwnedTensor empty_tensor(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                         int device) {
  const TorchCpu& torch = torch_cpu();
  const int32_t type =
      device == kCpu ? torch.aoti_torch_device_type_cpu() : torch.aoti_torch_device_type_cuda();
  TensorHandle tensor = nullptr;
  torch.aoti_torch_empty_strided(rank, sizes, strides, dtype, type, device, &tensor);
  return OwnedTensor(tensor);
}

}  // namespace halide_torch
