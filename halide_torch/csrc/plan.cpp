#include "plan.h"

#include <algorithm>
#include <string>

#include "platform.h"
#include "pointwise.h"

namespace halide_torch {
namespace {

struct Call {
  const Plan& plan;
  const void* const* inputs;
  const Number* scalars;
  size_t scalar_count;
  OwnedTensor* results;

  void* result(int index) const {
    void* data = nullptr;
    torch_cpu().torch_get_mutable_data_ptr(results[index].get(), &data);
    return data;
  }
};

halide_scalar_value_t convert(const Kernel& kernel, int parameter, const Number& number) {
  return std::visit([&](auto value) { return kernel.convert(parameter, value); }, number);
}

void run_with_buffers(const Call& call, const Plan::Step& step) {
  struct Slot {
    halide_buffer_t buffer;
    halide_scalar_value_t scalar;
  };
  const Kernel& kernel = step.kernel;
  const Plan& plan = call.plan;
  const size_t count =
      plan.inputs.size() + plan.tables.size() + call.scalar_count + step.outputs.size();
  if (count != static_cast<size_t>(kernel.parameter_count())) {
    throw KernelError("wrong number of arguments");
  }
  size_t rank = 0;
  for (size_t i = 0; i < count; ++i) rank += kernel.parameter(i).dimensions;
  std::vector<Slot> slots(count);
  std::vector<halide_dimension_t> dimensions(rank);
  std::vector<void*> arguments(count);

  size_t next = 0;
  halide_dimension_t* dimension = dimensions.data();
  const auto add_buffer = [&](const void* data, const Geometry& view, const Sizes& origin = {}) {
    slots[next].buffer = kernel.wrap(next, const_cast<void*>(data), dimension, plan.device);
    for (int d = kernel.parameter(next).dimensions - 1; d >= 0; --d) {
      *dimension++ = halide_dimension_t(origin.empty() ? 0 : origin.at(d), view.sizes.at(d),
                                        view.strides.at(d));
    }
    arguments[next] = &slots[next].buffer;
    ++next;
  };
  for (size_t i = 0; i < plan.inputs.size(); ++i) add_buffer(call.inputs[i], plan.inputs[i].view);
  for (const auto& [address, view] : plan.tables)
    add_buffer(reinterpret_cast<void*>(address), view);
  for (size_t i = 0; i < call.scalar_count; ++i, ++next) {
    slots[next].scalar = convert(kernel, next, call.scalars[i]);
    arguments[next] = &slots[next].scalar;
  }
  for (const int index : step.outputs) {
    add_buffer(call.result(index), plan.outputs[index].view, plan.outputs[index].origin);
  }
  kernel.run(arguments.data(), plan.device);
}

void run_with_operands(const Call& call, const Plan::Step& step) {
  const Plan& plan = call.plan;
  const Sizes& sizes = plan.outputs[0].view.sizes;
  if (sizes.size() > kMaxRank) throw KernelError("tensors may have at most 64 dimensions");
  if (std::max(plan.inputs.size() + step.outputs.size(), call.scalar_count) > kMaxOperands) {
    throw KernelError("a pointwise kernel takes at most 32 tensors and 32 scalars");
  }
  PointwiseCall pointwise;
  pointwise.shape.rank = sizes.size();
  std::copy(sizes.begin(), sizes.end(), pointwise.shape.sizes);
  Operand* operand = pointwise.operands;
  const auto add_operand = [&](const void* data, const Geometry& view) {
    operand->data = static_cast<char*>(const_cast<void*>(data));
    std::copy(view.strides.begin(), view.strides.end(), operand++->strides);
  };
  for (const auto& [view, number_bytes] : plan.inputs) {
    const void* data = call.inputs[pointwise.inputs++];
    if (number_bytes == sizeof(double)) operand->number = *static_cast<const double*>(data);
    if (number_bytes == sizeof(float)) operand->number = *static_cast<const float*>(data);
    add_operand(number_bytes ? nullptr : data, view);
  }
  for (const int index : step.outputs) add_operand(call.result(index), plan.outputs[index].view);
  pointwise.outputs = step.outputs.size();

  halide_scalar_value_t scalars[kMaxOperands];
  for (size_t i = 0; i < call.scalar_count; ++i) {
    scalars[i] = convert(step.kernel, pointwise.first_scalar_parameter() + i, call.scalars[i]);
  }
  pointwise.scalars = scalars;
  pointwise.scalar_count = call.scalar_count;
  run_pointwise(step.kernel, pointwise, plan.device);
}

}  // namespace

void Plan::run(const void* const* data, const Number* scalars, size_t scalar_count,
               OwnedTensor* results) const {
  const Call call{*this, data, scalars, scalar_count, results};
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& [whole, view, dtype, bytes, origin] = outputs[i];
    if (results[i]) continue;
    results[i] =
        empty_tensor(whole.sizes.size(), whole.sizes.data(), whole.strides.data(), dtype, device);
    if (!results[i]) throw KernelError("a result", KernelError::Cause::kNotAllocated, bytes);
    if (device == kCpu) platform::prefer_huge_pages(call.result(i), bytes);
  }
  for (const Step& step : steps) (pointwise ? run_with_operands : run_with_buffers)(call, step);
}

}  // namespace halide_torch
