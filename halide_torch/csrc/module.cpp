// halide_torch._C: the launcher as Python sees it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "platform.h"
#include "python_plans.h"

namespace py = pybind11;

namespace halide_torch {
namespace {

using View = std::pair<Sizes, Sizes>;

// _C.pyi says what each argument is.
PythonPlan make_plan(int device, bool pointwise, const std::vector<std::pair<View, int>>& inputs,
                     const std::vector<std::pair<uintptr_t, View>>& tables,
                     const std::vector<std::tuple<View, View, py::object, int64_t, Sizes>>& outputs,
                     const std::vector<std::pair<Kernel, std::vector<int>>>& steps, py::object fail,
                     py::object owner) {
  const auto geometry = [](const View& view) { return Geometry{view.first, view.second}; };
  Plan plan{device, pointwise, {}, {}, {}, {}};
  for (const auto& [view, bytes] : inputs) plan.inputs.push_back({geometry(view), bytes});
  for (const auto& [address, view] : tables) plan.tables.push_back({address, geometry(view)});
  for (const auto& [whole, view, example, bytes, origin] : outputs) {
    plan.outputs.push_back({geometry(whole), geometry(view), dtype_of(example), bytes, origin});
  }
  for (const auto& [kernel, written] : steps) plan.steps.push_back({kernel, written});
  return {std::move(plan), std::move(fail), std::move(owner)};
}

}  // namespace
}  // namespace halide_torch

PYBIND11_MODULE(_C, module) {
  using namespace halide_torch;
  torch_cpu();  // Fail at import, not in the first kernel.

  py::enum_<KernelError::Cause>(module, "Cause", py::module_local())
      .value("FAILED", KernelError::Cause::kFailed)
      .value("OUT_OF_MEMORY", KernelError::Cause::kOutOfMemory)
      .value("NOT_ALLOCATED", KernelError::Cause::kNotAllocated)
      .value("REJECTED_SIZES", KernelError::Cause::kRejectedSizes);

  py::class_<Kernel>(module, "Kernel", py::module_local());

  py::class_<PythonPlan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def("launch", &PythonPlan::launch);

  using Run = py::object (Plans::*)(const py::sequence&, const py::sequence&, bool) const;
  py::class_<Plans, std::shared_ptr<Plans>>(module, "Plans", py::module_local())
      .def(py::init<std::string, std::vector<std::pair<int64_t, int64_t>>, py::tuple, py::object,
                    size_t, bool>())
      .def("remember", &Plans::remember)
      .def("run", static_cast<Run>(&Plans::run))
      .def("shortcut", [](std::shared_ptr<Plans> plans,
                          py::object record) { return Plans::shortcut(plans, record); })
      .def("clear", &Plans::clear)
      .def("__len__", &Plans::size);

  module.def("bind_to_torch", bind_to_torch);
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
