// For the generated code that runs a kernel's parts: Halide pipelines in loops, or CUDA kernels.
#pragma once

#include <initializer_list>
#include <string>

#include "HalideRuntime.h"
#include "HalideRuntimeCuda.h"
#include "arithmetic.h"

#define HT_CHECK(call) \
  if (const int status = (call)) return status

namespace ht {

constexpr int kMostAxes = 64;

// Part of a buffer. `offset` is in elements.
template <int kAxes>
struct View {
  View(const halide_buffer_t& whole, int64_t offset,
       std::initializer_list<std::initializer_list<int64_t>> extents_and_strides)
      : buffer(whole) {
    buffer.host += offset * whole.type.bytes();
    buffer.dimensions = kAxes;
    buffer.dim = axes;
    halide_dimension_t* axis = axes;
    for (const auto& each : extents_and_strides) {
      *axis++ = {0, int32_t(ht::max<int64_t>(each.begin()[0], 0)), int32_t(each.begin()[1])};
    }
  }

  halide_buffer_t buffer;
  halide_dimension_t axes[kAxes + 1];
};

// A dense intermediate buffer, from the launcher's allocator.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  int allocate(halide_type_t type, std::initializer_list<int64_t> extents, bool on_device) {
    buffer.type = type;
    buffer.dim = axes_;
    double elements = 1;
    for (const int64_t given : extents) {
      const int64_t extent = ht::max<int64_t>(given, 1);
      if (elements * extent > INT32_MAX || buffer.dimensions == kMostAxes) {
        halide_error(nullptr, "expected fewer than 2**31 elements in each intermediate buffer");
        return halide_error_code_buffer_allocation_too_large;
      }
      axes_[buffer.dimensions++] = {0, int32_t(extent), int32_t(elements)};
      elements *= extent;
    }
    if (on_device) return halide_device_malloc(nullptr, &buffer, halide_cuda_device_interface());
    buffer.host = static_cast<uint8_t*>(halide_malloc(nullptr, buffer.size_in_bytes()));
    return buffer.host ? 0 : halide_error_out_of_memory(nullptr);
  }

  void release() {
    if (buffer.device) halide_device_free(nullptr, &buffer);
    if (buffer.host) halide_free(nullptr, buffer.host);
    buffer.host = nullptr;
  }

  halide_buffer_t buffer{};

 private:
  halide_dimension_t axes_[kMostAxes];
};

template <class Body>
int in_parallel(int64_t count, Body body) {
  const auto task = [](void*, int turn, uint8_t* closure) {
    return (*reinterpret_cast<Body*>(closure))(turn);
  };
  if (count <= 0) return 0;
  return halide_do_par_for(nullptr, task, 0, int(count), reinterpret_cast<uint8_t*>(&body));
}

inline std::string text(const char* words) { return words; }

template <class Number>
std::string text(Number number) {
  return std::to_string(number);
}

template <class... Parts>
int refuse(Parts... parts) {
  const std::string message = (std::string() + ... + (text(parts) + " "));
  halide_error(nullptr, message.c_str());
  return halide_error_code_requirement_failed;
}

inline int check_reads(const char* name, int axis, int64_t least, int64_t most, int64_t last) {
  if (least >= 0 && most <= last) return 0;
  const auto narrow = [](int64_t index) {
    return int(clamp<int64_t>(index, -INT32_MAX, INT32_MAX));
  };
  return halide_error_access_out_of_bounds(nullptr, name, axis, narrow(least), narrow(most), 0,
                                           int(last));
}

// For as many teams as the product. More than a grid can have stay so.
inline int64_t blocks(std::initializer_list<int64_t> factors, int teams_in_a_block) {
  double teams = 1;
  for (const int64_t factor : factors) teams *= ht::max<int64_t>(factor, 0);
  return int64_t(ceil(ht::min(teams / teams_in_a_block, 1e18)));
}

// A module of kernels in the current context. Halide's runtime loads it there once.
class Module {
 public:
  explicit Module(void** state) : state_(state) {}
  ~Module() {
    if (loaded_) halide_cuda_finalize_kernels(nullptr, *state_);
  }

  int load(const char* ptx, int size) {
    HT_CHECK(halide_cuda_initialize_kernels(nullptr, state_, ptx, size));
    loaded_ = true;
    return 0;
  }

  template <class... Arguments>
  int launch(const char* kernel, int64_t blocks, int threads, Arguments... arguments) const {
    if (blocks <= 0) return 0;
    if (blocks > INT32_MAX) return refuse("one of its loops has too many steps for a GPU's grid");
    size_t sizes[] = {sizeof arguments..., 0};
    void* addresses[] = {&arguments..., nullptr};
    int8_t are_buffers[sizeof...(arguments) + 1] = {};
    return halide_cuda_run(nullptr, *state_, kernel, int(blocks), 1, 1, threads, 1, 1, 0, sizes,
                           addresses, are_buffers);
  }

 private:
  void** state_;
  bool loaded_ = false;
};

}  // namespace ht
