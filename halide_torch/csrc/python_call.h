// The fast path's two borders with Python: in from a public function, out to the Python kernel.
#pragma once

#include <pybind11/pybind11.h>

#include "fast_path.h"

namespace halide_torch {

// `internals` is _runtime/torch_internals.py, and `kernel` the operator's Python kernel.
void set_fallback(FastPath& path, pybind11::handle internals, pybind11::function kernel);

// A function of the operator's arguments. It hands them to `record` if they need a gradient, and
// otherwise to `twin`. It returns None if they, or torch's current modes, need the operator itself.
pybind11::object make_shortcut(const std::string& kinds, pybind11::handle internals,
                               pybind11::function twin, pybind11::function record);

}  // namespace halide_torch
