#include "python_call.h"

#include <algorithm>

namespace py = pybind11;

namespace halide_torch {
namespace {

// Carries a Python exception through torch's dispatcher with its type intact. Torch has its own
// pybind11, and builtin_exception is the one class whose layout all versions share.
class PythonError : public py::builtin_exception {
 public:
  explicit PythonError(const py::error_already_set& error)
      : py::builtin_exception(std::string(py::str(error.value()))), error_(error) {}
  void set_error() const override { PyErr_SetObject(error_.type().ptr(), error_.value().ptr()); }

 private:
  py::error_already_set error_;
};

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_true(PyObject* result) { return checked(result).ptr() == Py_True; }

// Converts between torch's handles and its Python tensors.
struct Tensors {
  OwnedTensor handle_of(py::handle tensor) const {
    const py::object capsule = internals.attr("capsule_from_tensor")(tensor);
    return OwnedTensor(static_cast<TensorHandle>(PyCapsule_GetPointer(capsule.ptr(), nullptr)));
  }

  py::object tensor_of(TensorHandle borrowed) const {
    return internals.attr("tensor_from_capsule")(py::capsule(borrowed));
  }

  py::handle internals;
};

struct Shortcut {
  py::object operator()(PyObject* const* arguments, size_t count) const {
    if (count != kinds.size() || any_mode_is_active()) return py::none();
    bool differentiable = false;
    for (size_t i = 0; i < count; ++i) {
      PyObject* argument = arguments[i];
      if (kinds[i] != 't') {
        if (kinds[i] == 'f' ? !PyFloat_Check(argument) : !PyBool_Check(argument)) return py::none();
      } else if (!is_plain(argument)) {
        return py::none();
      } else if (!differentiable) {
        differentiable = is_true(PyObject_GetAttr(argument, requires_grad.ptr()));
      }
    }
    const bool records = differentiable && is_true(PyObject_CallNoArgs(is_grad_enabled.ptr()));
    return checked(PyObject_Vectorcall((records ? record : twin).ptr(), arguments, count, nullptr));
  }

  bool is_plain(PyObject* object) const {
    const auto matches = [&](py::handle type) { return py::type::handle_of(object).is(type); };
    return std::any_of(plain_types.begin(), plain_types.end(), matches);
  }

  bool any_mode_is_active() const {
    return std::any_of(mode_checks.begin(), mode_checks.end(), [](py::handle check) {
      return PyObject_IsTrue(checked(PyObject_CallNoArgs(check.ptr())).ptr());
    });
  }

  std::string kinds;
  py::object twin, record, is_grad_enabled;
  py::tuple plain_types, mode_checks;
  py::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
};

PyObject* call_shortcut(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    const auto& shortcut = *static_cast<const Shortcut*>(PyCapsule_GetPointer(self, nullptr));
    return shortcut(arguments, count).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

}  // namespace

void set_fallback(FastPath& path, py::handle internals, py::function kernel) {
  // Its references are never released, since the interpreter may be gone by then.
  path.fallback = [&path, tensors = Tensors{internals.inc_ref()}, kernel = kernel.release()](
                      const uint64_t* stack, OwnedTensor* results) {
    const py::gil_scoped_acquire gil;
    try {
      py::list arguments;
      for (const char kind : path.argument_kinds) {
        const uint64_t slot = *stack++;
        if (kind == 't') arguments.append(tensors.tensor_of(reinterpret_cast<TensorHandle>(slot)));
        if (kind == 'f') arguments.append(unbox_double(slot));
        if (kind == 'b') arguments.append(static_cast<bool>(slot & 1));
      }
      for (const py::handle result : kernel(*arguments)) *results++ = tensors.handle_of(result);
    } catch (const py::error_already_set& error) {
      throw PythonError(error);
    }
  };
}

py::object make_shortcut(const std::string& kinds, py::handle internals, py::function twin,
                         py::function record) {
  // A plain C function, since pybind11's own dispatch would add a tenth to the call.
  static PyMethodDef method = {
      "shortcut", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_shortcut)),
      METH_FASTCALL, nullptr};
  const py::capsule self(
      new Shortcut{kinds, std::move(twin), std::move(record), internals.attr("is_grad_enabled"),
                   internals.attr("PLAIN_TYPES"), internals.attr("MODE_CHECKS")},
      [](void* shortcut) { delete static_cast<Shortcut*>(shortcut); });
  return checked(PyCFunction_New(&method, self.ptr()));
}

}  // namespace halide_torch
