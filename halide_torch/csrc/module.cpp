// halide_torch._C: the launcher as Python sees it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <variant>

#include "fast_path.h"
#include "platform.h"
#include "pointwise.h"
#include "python_call.h"

namespace py = pybind11;

namespace halide_torch {
namespace {

using Sizes = std::vector<int64_t>;
using Memory = std::tuple<uintptr_t, Sizes, Sizes>;  // Address, sizes, strides; in torch's order.
using Argument = std::variant<int64_t, double, Memory>;

halide_scalar_value_t convert(const Kernel& kernel, int parameter, const Argument& argument) {
  if (const auto* whole = std::get_if<int64_t>(&argument)) return kernel.convert(parameter, *whole);
  return kernel.convert(parameter, std::get<double>(argument));
}

void launch(const Kernel& kernel, const std::vector<Argument>& given, int device) {
  const int count = kernel.parameter_count();
  if (given.size() != static_cast<size_t>(count)) throw KernelError("wrong number of arguments");
  std::vector<std::vector<halide_dimension_t>> dimensions(count);
  std::vector<halide_buffer_t> buffers(count);
  std::vector<halide_scalar_value_t> scalars(count);
  std::vector<void*> arguments(count);
  for (int i = 0; i < count; ++i) {
    if (kernel.parameter(i).kind == halide_argument_kind_input_scalar) {
      scalars[i] = convert(kernel, i, given[i]);
      arguments[i] = &scalars[i];
      continue;
    }
    const auto& [address, sizes, strides] = std::get<Memory>(given[i]);
    for (int d = kernel.parameter(i).dimensions - 1; d >= 0; --d) {
      dimensions[i].emplace_back(0, sizes.at(d), strides.at(d));
    }
    buffers[i] = kernel.wrap(i, reinterpret_cast<void*>(address), dimensions[i].data(), device);
    arguments[i] = &buffers[i];
  }
  kernel.run(arguments.data(), device);
}

void launch_pointwise(const Kernel& kernel, const std::vector<Argument>& inputs,
                      const std::vector<Argument>& scalars, const std::vector<Memory>& outputs,
                      int device) {
  const Sizes& sizes = std::get<1>(outputs.at(0));
  if (sizes.size() > kMaxRank) throw KernelError("tensors may have at most 64 dimensions");
  if (std::max(inputs.size() + outputs.size(), scalars.size()) > kMaxOperands) {
    throw KernelError("a pointwise kernel takes at most 32 tensors and 32 scalars");
  }
  PointwiseCall call;
  call.shape.rank = sizes.size();
  std::copy(sizes.begin(), sizes.end(), call.shape.sizes);
  const auto bind = [](Operand& operand, const Memory& memory) {
    operand.data = reinterpret_cast<char*>(std::get<0>(memory));
    std::copy(std::get<2>(memory).begin(), std::get<2>(memory).end(), operand.strides);
  };
  for (const Argument& input : inputs) {
    Operand& operand = call.operands[call.inputs++];
    operand = {};
    if (const auto* memory = std::get_if<Memory>(&input)) {
      bind(operand, *memory);
    } else {
      operand.number = std::get<double>(input);
    }
  }
  for (const Memory& output : outputs) bind(call.operands[call.inputs + call.outputs++], output);
  halide_scalar_value_t converted[kMaxOperands];
  call.scalars = converted;
  for (const Argument& scalar : scalars) {
    converted[call.scalar_count] =
        convert(kernel, call.first_scalar_parameter() + call.scalar_count, scalar);
    ++call.scalar_count;
  }
  run_pointwise(kernel, call, device);
}

// Null if the operator cannot have one.
FastPath* claim_fast_path(const std::string& name, const std::string& overload,
                          const std::string& kinds, int outputs, py::handle internals,
                          py::function fallback) {
  FastPath* path = kinds.size() + outputs <= kMaxOperands ? FastPath::claim() : nullptr;
  if (!path) return nullptr;
  path->name = name;
  path->overload = overload;
  path->argument_kinds = kinds;
  path->outputs = outputs;
  set_fallback(*path, internals, std::move(fallback));
  return path;
}

template <typename... Arguments>
auto reporting_failure(void (*function)(Arguments...)) {
  using Failure = std::optional<std::pair<KernelError::Cause, std::string>>;
  return [function](Arguments... arguments) -> Failure {
    const py::gil_scoped_release released;
    try {
      function(arguments...);
      return std::nullopt;
    } catch (const KernelError& error) {
      return {{error.cause, error.what()}};
    }
  };
}

}  // namespace
}  // namespace halide_torch

PYBIND11_MODULE(_C, module) {
  using namespace halide_torch;
  torch_cpu();  // Fail at import, not in the first kernel.

  py::enum_<KernelError::Cause>(module, "Cause", py::module_local())
      .value("FAILED", KernelError::Cause::kFailed)
      .value("OUT_OF_MEMORY", KernelError::Cause::kOutOfMemory)
      .value("REJECTED_SIZES", KernelError::Cause::kRejectedSizes);

  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def("launch", reporting_failure(launch))
      .def("launch_pointwise", reporting_failure(launch_pointwise));

  py::class_<FastPath>(module, "FastPath", py::module_local())
      .def("register_with_torch", &FastPath::register_with_torch)
      .def("set_kernel", [](FastPath& path, bool cuda, int dtype, py::object kernel) {
        const Kernel* native = kernel.cast<const Kernel*>();
        if (path.kernels[cuda][dtype].exchange(native) != native) kernel.release();
      });

  module.def("claim_fast_path", claim_fast_path, py::return_value_policy::reference);
  module.def("make_shortcut", make_shortcut);
  module.def("builtin_library", [] { return reinterpret_cast<uintptr_t>(halide_torch_library()); });
  module.def("read_manifest",
             [](uintptr_t library) { return reinterpret_cast<const Library*>(library)->manifest; });
  module.def("load_kernels", [](uintptr_t library) {
    return Kernel::load(*reinterpret_cast<const Library*>(library));
  });
  module.def("prefer_huge_pages", [](uintptr_t address, size_t bytes) {
    platform::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}
