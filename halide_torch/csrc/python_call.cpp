#include "python_call.h"

#include <algorithm>
#include <cstring>

#include "pointwise.h"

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

// Never destroyed, since the interpreter may be gone by then.
struct Torch {
  explicit Torch(py::handle internals)
      : plain_types(internals.attr("PLAIN_TYPES")),
        mode_checks(internals.attr("MODE_CHECKS")),
        is_grad_enabled(internals.attr("is_grad_enabled")),
        below_autograd(internals.attr("below_autograd")),
        capsule_from_tensor(internals.attr("capsule_from_tensor")),
        tensor_from_capsule(internals.attr("tensor_from_capsule")) {}

  OwnedTensor handle_of(PyObject* tensor) const {
    const py::object capsule = checked(PyObject_CallOneArg(capsule_from_tensor.ptr(), tensor));
    return OwnedTensor(static_cast<TensorHandle>(PyCapsule_GetPointer(capsule.ptr(), nullptr)));
  }

  py::object tensor_of(TensorHandle borrowed) const {
    const py::object capsule = checked(PyCapsule_New(borrowed, nullptr, nullptr));
    return checked(PyObject_CallOneArg(tensor_from_capsule.ptr(), capsule.ptr()));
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

  py::tuple plain_types, mode_checks;
  py::object is_grad_enabled, below_autograd, capsule_from_tensor, tensor_from_capsule;
  py::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  py::object is_nested = checked(PyUnicode_InternFromString("is_nested"));
  py::object enter = checked(PyUnicode_InternFromString("__enter__"));
};

// Other tensors reach Python kernels, whose exceptions the C ABI would swallow.
bool reaches_the_fast_path(TensorHandle tensor) {
  const TorchCpu& torch = torch_cpu();
  int32_t layout = 0, device = 0;
  return !torch.aoti_torch_get_layout(tensor, &layout) &&
         !torch.aoti_torch_get_device_type(tensor, &device) &&
         layout == torch.aoti_torch_layout_strided() &&
         (device == torch.aoti_torch_device_type_cpu() ||
          device == torch.aoti_torch_device_type_cuda());
}

struct DirectCall {
  const FastPath& path;
  Torch torch;
  py::function record;

  py::object operator()(PyObject* const* arguments, size_t count) const {
    const std::string& kinds = path.argument_kinds;
    if (count != kinds.size() || torch.any_mode_is_active()) return py::none();
    bool differentiable = false;
    for (size_t i = 0; i < count; ++i) {
      PyObject* argument = arguments[i];
      if (kinds[i] != 't') {
        if (kinds[i] == 'f' ? !PyFloat_Check(argument) : !PyBool_Check(argument)) return py::none();
      } else if (!torch.is_plain(argument) ||
                 is_true(PyObject_GetAttr(argument, torch.is_nested.ptr()))) {
        return py::none();
      } else if (!differentiable) {
        differentiable = is_true(PyObject_GetAttr(argument, torch.requires_grad.ptr()));
      }
    }
    if (differentiable && is_true(PyObject_CallNoArgs(torch.is_grad_enabled.ptr()))) {
      return checked(PyObject_Vectorcall(record.ptr(), arguments, count, nullptr));
    }
    return dispatch(arguments);
  }

  py::object dispatch(PyObject* const* arguments) const {
    const std::string& kinds = path.argument_kinds;
    uint64_t stack[kMaxOperands];
    OwnedTensor tensors[kMaxOperands];
    for (size_t i = 0; i < kinds.size(); ++i) {
      if (kinds[i] == 't') {
        tensors[i] = torch.handle_of(arguments[i]);
        if (!reaches_the_fast_path(tensors[i].get())) return py::none();
      } else if (kinds[i] == 'f') {
        const double real = PyFloat_AS_DOUBLE(arguments[i]);
        std::memcpy(&stack[i], &real, sizeof real);
      } else {
        stack[i] = arguments[i] == Py_True;
      }
    }
    // Torch's guard holds from __enter__ until it is destroyed.
    const py::object guard = checked(PyObject_CallNoArgs(torch.below_autograd.ptr()));
    checked(PyObject_CallMethodNoArgs(guard.ptr(), torch.enter.ptr()));
    for (size_t i = 0; i < kinds.size(); ++i) {
      if (tensors[i]) stack[i] = reinterpret_cast<uint64_t>(tensors[i].release());
    }
    std::exception_ptr error;
    PyThreadState* thread = PyEval_SaveThread();
    const bool dispatched = path.call_dispatcher(stack, error);
    PyEval_RestoreThread(thread);
    if (error) std::rethrow_exception(error);
    if (!dispatched) return py::none();

    for (int i = 0; i < path.outputs; ++i)
      tensors[i].reset(reinterpret_cast<TensorHandle>(stack[i]));
    if (path.outputs == 1) return torch.tensor_of(tensors[0].get());
    py::tuple results(path.outputs);
    for (int i = 0; i < path.outputs; ++i) results[i] = torch.tensor_of(tensors[i].get());
    return std::move(results);
  }
};

PyObject* call_directly(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    const auto& call = *static_cast<const DirectCall*>(PyCapsule_GetPointer(self, nullptr));
    return call(arguments, count).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace

void set_fallback(FastPath& path, py::handle internals, py::function kernel) {
  path.fallback = [&path, torch = new Torch(internals), kernel = kernel.release()](
                      const uint64_t* stack, OwnedTensor* results) {
    const py::gil_scoped_acquire gil;
    try {
      py::list arguments;
      for (const char kind : path.argument_kinds) {
        const uint64_t slot = *stack++;
        if (kind == 't') arguments.append(torch->tensor_of(reinterpret_cast<TensorHandle>(slot)));
        if (kind == 'f') arguments.append(unbox_double(slot));
        if (kind == 'b') arguments.append(static_cast<bool>(slot & 1));
      }
      for (const py::handle result : kernel(*arguments))
        *results++ = torch->handle_of(result.ptr());
    } catch (const py::error_already_set& error) {
      throw PythonError(error);
    }
  };
}

py::object make_direct_call(const FastPath& path, py::handle internals, py::function record) {
  // A plain C function, since pybind11's own dispatch would add a tenth to the call.
  static PyMethodDef method = {
      "call_directly", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_directly)),
      METH_FASTCALL, nullptr};
  const py::capsule self(new DirectCall{path, Torch(internals), std::move(record)});
  return checked(PyCFunction_New(&method, self.ptr()));
}

}  // namespace halide_torch
