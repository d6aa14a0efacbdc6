#include "cuda_driver.h"

#include <map>
#include <mutex>
#include <string>

#include "kernel.h"
#include "platform.h"

namespace halide_torch {
namespace {

constexpr int kComputeCapabilityMajor = 75, kComputeCapabilityMinor = 76;
constexpr int kOldestMajor = 7;  // The kernels are PTX for cuda_capability_70.

template <typename Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(platform::find_symbol(library, name));
  if (!function) {
    throw KernelError(std::string("the CUDA driver lacks ") + name + "; update the NVIDIA driver");
  }
}

CudaDriver open_driver() {
  void* library = platform::open_cuda_driver();
  if (!library) {
    throw KernelError(std::string("cannot load the CUDA driver (") + platform::kCudaDriverName +
                      "); install the NVIDIA driver");
  }
  CudaDriver driver{};
#define LOOK_UP(name) look_up(library, #name, driver.name)
  LOOK_UP(cuGetErrorName);
  LOOK_UP(cuDeviceGet);
  LOOK_UP(cuDeviceGetAttribute);
  LOOK_UP(cuDevicePrimaryCtxRetain);
  LOOK_UP(cuCtxPushCurrent_v2);
  LOOK_UP(cuCtxPopCurrent_v2);
  LOOK_UP(cuModuleLoadDataEx);
  LOOK_UP(cuModuleGetFunction);
  LOOK_UP(cuLaunchKernel);
#undef LOOK_UP
  return driver;
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver driver = open_driver();
  return driver;
}

void CudaDriver::check(Status status, const char* call) const {
  if (status == kSuccess) return;
  const char* name = nullptr;
  cuGetErrorName(status, &name);
  throw KernelError(std::string("CUDA error: ") + (name ? name : std::to_string(status)) + " in " +
                    call);
}

void* CudaDriver::primary_context(int index) const {
  static std::mutex mutex;
  static std::map<int, void*> retained;  // Held until exit, as torch holds them.
  const std::lock_guard lock(mutex);
  if (const auto known = retained.find(index); known != retained.end()) return known->second;

  int device = 0, major = 0, minor = 0;
  check(cuDeviceGet(&device, index), "cuDeviceGet");
  check(cuDeviceGetAttribute(&major, kComputeCapabilityMajor, device), "cuDeviceGetAttribute");
  check(cuDeviceGetAttribute(&minor, kComputeCapabilityMinor, device), "cuDeviceGetAttribute");
  if (major < kOldestMajor) {
    throw KernelError("cuda:" + std::to_string(index) + " has compute capability " +
                      std::to_string(major) + "." + std::to_string(minor) +
                      ", but the kernels need 7.0 or newer");
  }
  void* context = nullptr;
  check(cuDevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
  return retained[index] = context;
}

}  // namespace halide_torch
