// What a library of compiled kernels shows the launcher. Operator wheels hold this table, so
// changing it takes a new format version (see _spec/operators.py).
#pragma once

#include "HalideRuntime.h"
#include "HalideRuntimeCuda.h"

namespace halide_torch {

struct KernelEntry {
  int (*run)(void** arguments);
  const halide_filter_metadata_t* (*metadata)();
};

struct Library {
  const char* manifest;        // JSON: the operators and, in the order below, their kernels.
  const KernelEntry* kernels;  // Ends with a null entry.

  // The library's private copy of Halide's runtime. Setters work in any link order, which
  // overriding its weak symbols does not.
  decltype(&halide_set_error_handler) set_error_handler;
  decltype(&halide_set_custom_do_par_for) set_do_par_for;
  decltype(&halide_set_custom_malloc) set_malloc;
  decltype(&halide_set_custom_free) set_free;
  decltype(&halide_set_custom_get_library_symbol) set_get_library_symbol;
  decltype(&halide_set_cuda_acquire_context) set_cuda_acquire_context;
  decltype(&halide_set_cuda_get_stream) set_cuda_get_stream;
  decltype(&halide_reuse_device_allocations) reuse_device_allocations;
  decltype(&halide_cuda_device_interface) cuda_device_interface;
};

}  // namespace halide_torch

#ifdef _WIN32
#define HALIDE_TORCH_EXPORT __declspec(dllexport)
#else
#define HALIDE_TORCH_EXPORT __attribute__((visibility("default")))
#endif

extern "C" HALIDE_TORCH_EXPORT const halide_torch::Library* halide_torch_library();
