#include "cuda_handoff.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace halide_torch {
namespace {

using Status = CudaDriver::Status;

// A CUDA pipeline's host code runs on the calling thread alone.
thread_local CudaHandoff* current = nullptr;

uint64_t address_of(const OwnedTensor& tensor) {
  void* data = nullptr;
  torch_cpu().torch_get_mutable_data_ptr(tensor.get(), &data);
  return reinterpret_cast<uint64_t>(data);
}

// Halide checks this for host memory alone. On a device its 32-bit indices would wrap around.
bool is_indexable(const halide_buffer_t& buffer) {
  double elements = 1;
  for (int d = 0; d < buffer.dimensions; ++d) elements *= buffer.dim[d].extent;
  return elements <= INT32_MAX;
}

// The first fields of Halide's halide_device_interface_impl_t, which its headers leave opaque.
struct DeviceInterfaceImpl {
  void (*use_module)();
  void (*release_module)();
  int (*device_malloc)(void* user_context, halide_buffer_t* buffer);
};

}  // namespace

struct CudaHandoff::Hooks {
  static int acquire_context(void*, void** context, bool) {
    // Halide also asks at exit, outside any call, and aborts on success with no context.
    if (!current) return halide_error_code_generic_error;
    *context = current->context_;
    return 0;
  }

  static int get_stream(void*, void*, void** stream) {
    *stream = current->stream_;
    return 0;
  }

  // Replaces Halide's allocation routine, which calls cuMemAlloc and aborts on a size of zero.
  static int allocate(void*, halide_buffer_t* buffer) {
    if (buffer->device) return 0;
    if (!is_indexable(*buffer)) {
      current->refusal_.emplace("expected fewer than 2**31 elements in each intermediate buffer");
      return halide_error_code_buffer_allocation_too_large;
    }
    const int64_t bytes = std::max<int64_t>(buffer->size_in_bytes(), 1), stride = 1;
    OwnedTensor memory =
        empty_tensor(1, &bytes, &stride, torch_cpu().aoti_torch_dtype_uint8(), current->device_);
    if (!memory) {
      int64_t wanted = bytes;  // With the others, which are freed before anyone asks why.
      for (const OwnedTensor& other : current->intermediates_) {
        int64_t held = 0;
        torch_cpu().aoti_torch_get_storage_size(other.get(), &held);
        wanted += held;
      }
      current->refusal_.emplace("intermediates", KernelError::Cause::kNotAllocated, wanted);
      return halide_error_code_device_malloc_failed;
    }
    buffer->device = address_of(memory);
    buffer->device_interface = current->interface_;
    current->intermediates_.push_back(std::move(memory));
    return 0;
  }

  // Safe while kernels are queued: torch reuses the block only on the same stream.
  static Status release(uint64_t address) {
    auto& held = current->intermediates_;
    const auto matches = [&](const OwnedTensor& tensor) { return address_of(tensor) == address; };
    held.erase(std::remove_if(held.begin(), held.end(), matches), held.end());
    return CudaDriver::kSuccess;
  }

  static Status launch(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                       void* stream, void** arguments, void** extra) {
    // The driver rejects an empty grid, which is a loop with nothing to do.
    if (!grid_x || !grid_y || !grid_z) return CudaDriver::kSuccess;
    return current->driver_.cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y,
                                           block_z, shared_bytes, stream, arguments, extra);
  }

  static Status already_current(void*) { return CudaDriver::kSuccess; }
  static Status refuse() { return CudaDriver::kNotSupported; }

  // Halide gets only the calls that the contract allows, so it cannot make a context, copy
  // through the host or synchronize.
  static void* driver_symbol(void*, const char* symbol) {
    const auto address = [](auto function) { return reinterpret_cast<void*>(function); };
    const std::string_view name = symbol;
    if (name == "cuModuleLoadDataEx") return address(current->driver_.cuModuleLoadDataEx);
    if (name == "cuModuleGetFunction") return address(current->driver_.cuModuleGetFunction);
    if (name == "cuLaunchKernel") return address(launch);
    if (name == "cuMemFree_v2") return address(release);
    if (name == "cuCtxPushCurrent_v2") return address(already_current);
    if (name == "cuCtxPopCurrent_v2") return address(already_current);
    return address(refuse);
  }
};

void CudaHandoff::install(const Library& library) {
  library.set_get_library_symbol(Hooks::driver_symbol);
  library.set_cuda_acquire_context(Hooks::acquire_context);
  library.set_cuda_get_stream(Hooks::get_stream);
  library.reuse_device_allocations(nullptr, false);
  const void* implementation = library.cuda_device_interface()->impl;
  static_cast<DeviceInterfaceImpl*>(const_cast<void*>(implementation))->device_malloc =
      Hooks::allocate;
}

CudaHandoff::CudaHandoff(const Library& library, int device)
    : driver_(CudaDriver::get()),
      interface_(library.cuda_device_interface()),
      device_(device),
      context_(driver_.primary_context(device)) {
  if (torch_cuda().aoti_torch_get_current_cuda_stream(device, &stream_) != 0) {
    throw KernelError("torch has no current stream on cuda:" + std::to_string(device));
  }
}

int CudaHandoff::run(int (*pipeline)(void**), void** arguments) {
  // Pushed around the whole pipeline, so that extern stages see the right current device too.
  driver_.check(driver_.cuCtxPushCurrent_v2(context_), "cuCtxPushCurrent");
  CudaHandoff* outer = std::exchange(current, this);
  const int status = pipeline(arguments);
  current = outer;
  void* popped = nullptr;
  driver_.check(driver_.cuCtxPopCurrent_v2(&popped), "cuCtxPopCurrent");

  if (refusal_) throw *refusal_;
  return status;
}

}  // namespace halide_torch
