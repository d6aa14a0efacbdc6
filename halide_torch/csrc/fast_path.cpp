#include "fast_path.h"

#include <algorithm>
#include <array>
#include <utility>

#include "platform.h"
#include "pointwise.h"

namespace halide_torch {
namespace {

constexpr int kFloat32 = 2, kFloat64 = 3;
constexpr int kItemBytes[FastPath::kDtypes] = {2, 2, 4, 8};

struct TensorView {
  int64_t rank;
  int64_t* sizes;
  int64_t* strides;
  int32_t torch_dtype;
  int dtype;  // An index of FastPath::kernels.
  int device;
  const void* data;
};

// False for a dtype with no kernel, and for a tensor that its storage no longer covers.
bool inspect(TensorHandle tensor, TensorView& view) {
  const TorchCpu& torch = torch_cpu();
  static const std::array<int32_t, FastPath::kDtypes> dtypes = {
      torch.aoti_torch_dtype_float16(), torch.aoti_torch_dtype_bfloat16(),
      torch.aoti_torch_dtype_float32(), torch.aoti_torch_dtype_float64()};
  int32_t device_type = 0;
  int64_t last = 0, storage_bytes = 0;
  if (torch.aoti_torch_get_dim(tensor, &view.rank) ||
      torch.aoti_torch_get_sizes(tensor, &view.sizes) ||
      torch.aoti_torch_get_strides(tensor, &view.strides) ||
      torch.aoti_torch_get_dtype(tensor, &view.torch_dtype) ||
      torch.aoti_torch_get_device_type(tensor, &device_type) ||
      torch.aoti_torch_get_device_index(tensor, &view.device) ||
      torch.aoti_torch_get_storage_offset(tensor, &last) ||
      torch.aoti_torch_get_storage_size(tensor, &storage_bytes)) {
    return false;
  }
  if (device_type == torch.aoti_torch_device_type_cpu()) view.device = kCpu;
  view.dtype = std::find(dtypes.begin(), dtypes.end(), view.torch_dtype) - dtypes.begin();
  if (view.dtype == FastPath::kDtypes || view.rank > kMaxRank) return false;
  for (int d = 0; d < view.rank; ++d) {
    if (view.sizes[d] == 0) return false;
    last += (view.sizes[d] - 1) * view.strides[d];
  }
  return (last + 1) * kItemBytes[view.dtype] <= storage_bytes &&
         torch.torch_get_const_data_ptr(tensor, &view.data) == 0;
}

bool broadcast(const TensorView* views, PointwiseCall& call) {
  Shape& shape = call.shape;
  for (int i = 0; i < call.inputs; ++i) shape.rank = std::max<int>(shape.rank, views[i].rank);
  std::fill_n(shape.sizes, shape.rank, 1);
  for (int i = 0; i < call.inputs; ++i) {
    const int missing = shape.rank - views[i].rank;
    for (int d = 0; d < views[i].rank; ++d) {
      if (views[i].sizes[d] == 1) continue;
      int64_t& size = shape.sizes[missing + d];
      if (size != 1 && size != views[i].sizes[d]) return false;
      size = views[i].sizes[d];
    }
  }
  for (int i = 0; i < call.inputs; ++i) {
    const int missing = shape.rank - views[i].rank;
    for (int d = 0; d < shape.rank; ++d) {
      const bool spans = d >= missing && views[i].sizes[d - missing] == shape.sizes[d];
      call.operands[i].strides[d] = spans ? views[i].strides[d - missing] : 0;
    }
  }
  return true;
}

// Twin of output_strides in _runtime/layout.py, which explains the rule. Returns the element count.
int64_t output_strides(const PointwiseCall& call, int64_t* strides) {
  const Shape& shape = call.shape;
  const auto compare = [&](int inner, int outer) {
    for (int i = 0; i < call.inputs; ++i) {
      const int64_t* given = call.operands[i].strides;
      if (given[inner] == 0 || given[outer] == 0) continue;
      if (given[inner] != given[outer]) return given[inner] > given[outer] ? 1 : -1;
      if (shape.sizes[inner] > shape.sizes[outer]) return 1;
    }
    return 0;
  };
  int order[kMaxRank];
  for (int i = 0; i < shape.rank; ++i) order[i] = shape.rank - 1 - i;
  for (int i = 1; i < shape.rank; ++i) {
    for (int moving = i, other = i - 1; other >= 0; --other) {
      const int verdict = compare(order[other], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  int64_t count = 1;
  for (int i = 0; i < shape.rank; ++i) {
    strides[order[i]] = count;
    count *= shape.sizes[order[i]];
  }
  return count;
}

// Finds the tensor that sets the result's dtype and device, and turns 0-d CPU tensors that
// differ from it into numbers. Null if any other promotion is needed.
const TensorView* bind_inputs(const TensorView* views, PointwiseCall& call) {
  const TensorView* lead = std::max_element(
      views, views + call.inputs, [](const auto& a, const auto& b) { return a.rank < b.rank; });
  for (int i = 0; i < call.inputs; ++i) {
    const TensorView& view = views[i];
    Operand& operand = call.operands[i];
    if (view.dtype == lead->dtype && view.device == lead->device) {
      operand.data = static_cast<char*>(const_cast<void*>(view.data));
    } else if (view.rank == 0 && lead->rank > 0 && view.device == kCpu && view.dtype >= kFloat32) {
      operand.data = nullptr;
      operand.number = view.dtype == kFloat64 ? *static_cast<const double*>(view.data)
                                              : *static_cast<const float*>(view.data);
    } else {
      return nullptr;
    }
  }
  return lead;
}

bool try_run(const FastPath& path, const uint64_t* stack, OwnedTensor* results) {
  PointwiseCall call;
  TensorView views[kMaxOperands];
  const std::string& kinds = path.argument_kinds;
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] != 't') continue;
    if (!inspect(reinterpret_cast<TensorHandle>(stack[i]), views[call.inputs++])) return false;
  }
  const TensorView* lead = bind_inputs(views, call);
  if (!lead || !broadcast(views, call)) return false;
  const Kernel* kernel = path.kernels[lead->device != kCpu][lead->dtype];
  if (!kernel) return false;

  halide_scalar_value_t scalars[kMaxOperands];
  call.scalars = scalars;
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] == 't') continue;
    const int parameter = call.first_scalar_parameter() + call.scalar_count;
    scalars[call.scalar_count++] = kinds[i] == 'f'
                                       ? kernel->convert(parameter, unbox_double(stack[i]))
                                       : kernel->convert(parameter, stack[i] & 1);
  }

  for (; call.outputs < path.outputs; ++call.outputs) {
    Operand& output = call.operands[call.inputs + call.outputs];
    const int64_t count = output_strides(call, output.strides);
    OwnedTensor& result = results[call.outputs];
    result = empty_tensor(call.shape.rank, call.shape.sizes, output.strides, lead->torch_dtype,
                          lead->device);
    void* data = nullptr;
    // The Python kernel then raises torch's own out-of-memory error.
    if (!result || torch_cpu().torch_get_mutable_data_ptr(result.get(), &data)) return false;
    if (lead->device == kCpu) platform::prefer_huge_pages(data, count * kItemBytes[lead->dtype]);
    output.data = static_cast<char*>(data);
  }
  try {
    run_pointwise(*kernel, call, lead->device);
  } catch (const KernelError& error) {
    throw std::runtime_error(path.name + ": " + error.what());
  }
  return true;
}

void run_boxed(const FastPath& path, uint64_t* stack) {
  OwnedTensor tensors[kMaxOperands], *results = tensors;
  for (size_t i = 0; i < path.argument_kinds.size(); ++i) {
    if (path.argument_kinds[i] == 't') (results++)->reset(reinterpret_cast<TensorHandle>(stack[i]));
  }
  if (!try_run(path, stack, results)) path.fallback(stack, results);
  for (int i = 0; i < path.outputs; ++i) {
    stack[i] = reinterpret_cast<uint64_t>(results[i].release());
  }
}

constexpr size_t kPoolSize = 256;
FastPath* const pool = new FastPath[kPoolSize];  // Torch may call into it until exit.

template <size_t... Slot>
constexpr std::array<BoxedKernel, kPoolSize> make_trampolines(std::index_sequence<Slot...>) {
  return {[](uint64_t* stack, uint64_t, uint64_t) { run_boxed(pool[Slot], stack); }...};
}

}  // namespace

FastPath* FastPath::claim() {
  static std::atomic<size_t> claimed{0};
  const size_t slot = claimed++;
  return slot < kPoolSize ? pool + slot : nullptr;
}

void FastPath::register_with_torch(const std::string& space) const {
  static constexpr auto trampolines = make_trampolines(std::make_index_sequence<kPoolSize>());
  const TorchCpu& torch = torch_cpu();
  const std::string op = overload.empty() ? name : name + "." + overload;
  for (const char* key : {"CPU", "CUDA"}) {
    TorchLibraryOpaque* library = nullptr;  // Never deleted: that would undo the registration.
    if (torch.aoti_torch_library_init_impl(space.c_str(), key, "fast_path.cpp", 0, &library) ||
        torch.torch_library_impl(library, op.c_str(), trampolines[this - pool], kTorchAbiVersion)) {
      throw std::runtime_error("torch refused the " + std::string(key) + " kernel of " + name);
    }
  }
}

}  // namespace halide_torch
