// One call of one compiled Halide pipeline, on torch's threads or its CUDA stream.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "library.h"
#include "torch_abi.h"

namespace halide_torch {

struct KernelError : std::runtime_error {
  enum class Cause { kFailed, kOutOfMemory, kNotAllocated, kRejectedSizes };
  explicit KernelError(const std::string& message, Cause cause = Cause::kFailed, int64_t bytes = 0)
      : std::runtime_error(message), cause(cause), bytes(bytes) {}
  Cause cause;
  int64_t bytes;  // That torch did not allocate. Its C ABI does not say why.
};

class Kernel {
 public:
  Kernel(const Library& library, const KernelEntry& entry)
      : library_(&library), run_(entry.run), metadata_(entry.metadata()) {}

  // Hooks the library's Halide runtime up to torch, and returns its kernels.
  static std::vector<Kernel> load(const Library& library);

  int parameter_count() const { return metadata_->num_arguments; }
  const halide_filter_argument_t& parameter(int index) const { return metadata_->arguments[index]; }

  // Describes memory that the caller owns as the buffer parameter `index`.
  halide_buffer_t wrap(int index, void* data, halide_dimension_t* dimensions, int device) const;

  // Converts a number to the type of the scalar parameter `index`.
  template <typename Number>
  halide_scalar_value_t convert(int index, Number value) const;

  // Throws KernelError.
  void run(void** arguments, int device) const;

 private:
  const Library* library_;
  int (*run_)(void**);
  const halide_filter_metadata_t* metadata_;
};

template <typename Number>
halide_scalar_value_t Kernel::convert(int index, Number value) const {
  const halide_type_t type = parameter(index).type;
  halide_scalar_value_t scalar;
  if (type.code == halide_type_float && type.bits == 32) {
    scalar.u.f32 = static_cast<float>(value);
  } else if (type.code == halide_type_float) {
    scalar.u.f64 = static_cast<double>(value);
  } else {
    scalar.u.i64 = static_cast<int64_t>(value);  // Narrower integers are its low bytes.
  }
  return scalar;
}

}  // namespace halide_torch
