#include "python_plans.h"

#include <algorithm>
#include <optional>
#include <random>

namespace py = pybind11;

namespace halide_torch {
namespace {

constexpr uintptr_t kVectorBytes = 16;
constexpr int64_t kBriefBytes = 4096;  // Done in less time than passing the GIL takes.

struct Torch {
  py::object capsule_from_tensor, tensor_from_capsule, has_storage, is_grad_enabled;
  py::object rejection;  // The exception for a call that a kernel was not built for.
  py::tuple plain_types;
  py::object requires_grad, is_nested, is_neg;  // Names.
};
const Torch* torch;  // Never freed, since the interpreter may be gone by then.

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_true(PyObject* result) { return checked(result).ptr() == Py_True; }

OwnedTensor handle_of(py::handle tensor) {
  if (const auto convert = torch_cpu().torch_tensor_from_pyobject) {
    TensorHandle handle = nullptr;
    if (convert(tensor.ptr(), &handle)) throw py::type_error("expected a tensor");
    return OwnedTensor(handle);
  }
  const py::object capsule =
      checked(PyObject_CallOneArg(torch->capsule_from_tensor.ptr(), tensor.ptr()));
  return OwnedTensor(static_cast<TensorHandle>(PyCapsule_GetPointer(capsule.ptr(), nullptr)));
}

py::object tensor_of(const OwnedTensor& handle) {
  if (const auto convert = torch_cpu().torch_tensor_to_pyobject) {
    void* tensor = nullptr;
    if (convert(handle.get(), nullptr, &tensor)) throw std::runtime_error("cannot wrap a result");
    return checked(static_cast<PyObject*>(tensor));
  }
  const py::object capsule = checked(PyCapsule_New(handle.get(), nullptr, nullptr));
  return checked(PyObject_CallOneArg(torch->tensor_from_capsule.ptr(), capsule.ptr()));
}

const void* data_of(const OwnedTensor& tensor) {
  const void* data = nullptr;
  torch_cpu().torch_get_const_data_ptr(tensor.get(), &data);
  return data;
}

// False for a tensor that is sparse, nested or a transform's wrapper.
bool is_strided(py::handle tensor) {
  return is_true(PyObject_CallOneArg(torch->has_storage.ptr(), tensor.ptr())) &&
         !is_true(PyObject_GetAttr(tensor.ptr(), torch->is_nested.ptr()));
}

void run_plan(const PythonPlan& native, const std::vector<const void*>& data,
              const std::vector<Number>& scalars, std::vector<OwnedTensor>& results) {
  const Plan& plan = native.plan;
  results.resize(plan.outputs.size());
  try {
    std::optional<py::gil_scoped_release> released;
    if (!plan.pointwise || plan.device != kCpu || plan.outputs[0].bytes > kBriefBytes)
      released.emplace();
    plan.run(data.data(), scalars.data(), scalars.size(), results.data());
  } catch (const KernelError& error) {
    native.fail(error.cause, error.what(), error.bytes);
    throw;
  }
}

py::list tensors_of(const std::vector<OwnedTensor>& handles) {
  py::list list(handles.size());
  for (size_t i = 0; i < handles.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, tensor_of(handles[i]).release().ptr());
  }
  return list;
}

template <typename Items>
py::list list_of(const Items& items) {
  py::list list;
  for (const py::handle item : items) list.append(item);
  return list;
}

}  // namespace

void bind_to_torch(py::handle internals, py::object rejection) {
  const auto name = [](const char* text) { return checked(PyUnicode_InternFromString(text)); };
  torch = new Torch{internals.attr("capsule_from_tensor"),
                    internals.attr("tensor_from_capsule"),
                    internals.attr("has_storage"),
                    internals.attr("is_grad_enabled"),
                    std::move(rejection),
                    internals.attr("PLAIN_TYPES"),
                    name("requires_grad"),
                    name("is_nested"),
                    name("is_neg")};
}

int32_t dtype_of(py::handle tensor) {
  int32_t dtype = 0;
  torch_cpu().aoti_torch_get_dtype(handle_of(tensor).get(), &dtype);
  return dtype;
}

py::list PythonPlan::launch(const py::sequence& tensors, const py::sequence& scalars,
                            const py::sequence& outputs) const {
  std::vector<const void*> data;
  std::vector<Number> numbers;
  std::vector<OwnedTensor> results;
  for (const py::handle tensor : tensors) data.push_back(data_of(handle_of(tensor)));
  for (const py::handle scalar : scalars) {
    numbers.push_back(PyLong_Check(scalar.ptr()) ? Number(scalar.cast<int64_t>())
                                                 : Number(scalar.cast<double>()));
  }
  for (const py::handle output : outputs) results.push_back(handle_of(output));
  if (data.size() != plan.inputs.size()) throw py::type_error("wrong number of tensors");
  run_plan(*this, data, numbers, results);
  return tensors_of(results);
}

namespace {

struct Scratch {
  std::vector<py::handle> tensors, scalars;
  std::vector<OwnedTensor> handles, results;
  std::vector<const void*> data;
  std::vector<Number> numbers;
  Sizes key, key_starts;  // The second has where each tensor's part starts, and the last ends.
};

}  // namespace

// Each takes over the vectors of the last that ended, and so allocates nothing.
struct Plans::Call : Scratch {
  Call() : Scratch(std::move(spare)) {}

  Call(const py::sequence& given_tensors, const py::sequence& given_scalars) : Call() {
    // The sequences keep their items alive.
    for (const py::handle tensor : given_tensors) tensors.push_back(tensor);
    for (const py::handle scalar : given_scalars) scalars.push_back(scalar);
  }

  ~Call() {
    [](auto&... vectors) { (vectors.clear(), ...); }(tensors, scalars, handles, results, data,
                                                     numbers, key, key_starts);
    spare = std::move(*this);
  }

  static inline Scratch spare;
};

Plans::Plans(std::string kinds, std::vector<std::pair<int64_t, int64_t>> limits, py::tuple modes,
             py::object context, size_t most, bool writes_last)
    : kinds_(std::move(kinds)),
      limits_(std::move(limits)),
      modes_(std::move(modes)),
      context_(std::move(context)),
      most_(most),
      writes_last_(writes_last) {}

Plans::Needs Plans::needs(const Call& call) const {
  for (const py::handle mode : modes_) {
    if (PyObject_IsTrue(checked(PyObject_CallNoArgs(mode.ptr())).ptr())) return Needs::kDispatcher;
  }
  bool differentiable = false;
  for (const py::handle tensor : call.tensors) {
    const auto matches = [&](py::handle type) { return py::type::handle_of(tensor).is(type); };
    if (std::none_of(torch->plain_types.begin(), torch->plain_types.end(), matches) ||
        is_true(PyObject_CallMethodNoArgs(tensor.ptr(), torch->is_neg.ptr()))) {
      return Needs::kDispatcher;
    }
    differentiable =
        differentiable || is_true(PyObject_GetAttr(tensor.ptr(), torch->requires_grad.ptr()));
  }
  const bool records = differentiable && is_true(PyObject_CallNoArgs(torch->is_grad_enabled.ptr()));
  return records ? Needs::kGradient : Needs::kNothing;
}

// False for a call that can have no plan.
bool Plans::describe(Call& call) const {
  const TorchCpu& abi = torch_cpu();
  const size_t tensor_count = std::count(kinds_.begin(), kinds_.end(), 't');
  if (call.tensors.size() != tensor_count || call.scalars.size() != kinds_.size() - tensor_count) {
    return false;
  }
  for (const py::handle tensor : call.tensors) {
    if (!is_strided(tensor)) return false;
    const TensorHandle handle = call.handles.emplace_back(handle_of(tensor)).get();
    int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
    int32_t dtype = 0, device_type = 0, device = 0;
    if (abi.aoti_torch_get_dim(handle, &rank) || abi.aoti_torch_get_sizes(handle, &sizes) ||
        abi.aoti_torch_get_strides(handle, &strides) || abi.aoti_torch_get_dtype(handle, &dtype) ||
        abi.aoti_torch_get_device_type(handle, &device_type) ||
        abi.aoti_torch_get_device_index(handle, &device)) {
      return false;
    }
    const void* data = call.data.emplace_back(data_of(call.handles.back()));
    // No address, as an efficient zero tensor has none, is a geometry of its own.
    const int64_t place = data ? reinterpret_cast<uintptr_t>(data) % kVectorBytes != 0 : -1;
    call.key_starts.push_back(call.key.size());
    call.key.insert(call.key.end(), {rank, dtype, device_type, device, place});
    call.key.insert(call.key.end(), sizes, sizes + rank);
    call.key.insert(call.key.end(), strides, strides + rank);
  }
  call.key_starts.push_back(call.key.size());
  auto limits = limits_.begin();
  for (const char kind : kinds_) {
    if (kind == 't') continue;
    PyObject* scalar = call.scalars[call.numbers.size()].ptr();
    if (kind == 'f' && PyFloat_Check(scalar)) {
      call.numbers.emplace_back(PyFloat_AS_DOUBLE(scalar));
      continue;
    }
    if (kind == 'b' ? !PyBool_Check(scalar) : !PyLong_Check(scalar)) return false;
    int overflow = 0;
    const int64_t whole = PyLong_AsLongLongAndOverflow(scalar, &overflow);
    if (overflow) return false;
    if (kind == 'i') {
      const auto [least, greatest] = *limits++;
      if (whole < least || whole > greatest) return false;
    }
    call.numbers.emplace_back(whole);
  }
  if (!context_.is_none()) call.key.push_back(py::hash(context_()));
  return true;
}

Plans::Entries::const_iterator Plans::find(const Call& call) const {
  const auto holds = [&](const auto& fixed) { return call.numbers[fixed.first] == fixed.second; };
  for (auto [entry, end] = entries_.equal_range(call.key); entry != end; ++entry) {
    const auto& fixed = entry->second.fixed;
    if (std::all_of(fixed.begin(), fixed.end(), holds)) return entry;
  }
  return entries_.end();
}

// False unless each input lies apart from it, or is the very same elements.
bool Plans::take_last_as_result(Call& call, const Entry& entry) const {
  const size_t last = call.data.size() - 1;
  const auto start = [&](size_t i) { return reinterpret_cast<uintptr_t>(call.data[i]); };
  const auto end = [&](size_t i) {
    return start(i) + entry.sizes[i].first * entry.sizes[i].second;
  };
  const auto key = [&](size_t i) { return call.key.begin() + call.key_starts[i]; };
  for (size_t i = 0; i < last; ++i) {
    if (end(i) <= start(last) || end(last) <= start(i)) continue;
    if (start(i) != start(last) || !std::equal(key(i), key(i + 1), key(last), key(last + 1))) {
      return false;
    }
  }
  call.results.push_back(std::move(call.handles.back()));
  return true;
}

py::object Plans::run(Call& call, bool packed) const {
  const auto entry = find(call);
  if (entry == entries_.end()) return py::none();
  const auto& [plan, native, sizes, fixed] = entry->second;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto [element_bytes, span] = sizes[i];
    int64_t offset = 0, held = 0;
    torch_cpu().aoti_torch_get_storage_offset(call.handles[i].get(), &offset);
    torch_cpu().aoti_torch_get_storage_size(call.handles[i].get(), &held);
    if (span && (offset + span) * element_bytes > held) return py::none();
  }
  if (writes_last_ && !take_last_as_result(call, entry->second)) return py::none();
  const py::object kept = plan;  // Another thread may clear the table meanwhile.
  py::object returned;
  try {
    if (native) {
      run_plan(*native, call.data, call.numbers, call.results);
    } else {
      returned = kept(list_of(call.tensors), list_of(call.scalars));
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(torch->rejection)) throw;
    return py::none();  // With other ints, the call may need another plan.
  }
  if (writes_last_) return py::reinterpret_borrow<py::object>(call.tensors.back());
  if (packed && call.results.size() == 1) return tensor_of(call.results[0]);
  const py::list results = returned ? py::list(returned) : tensors_of(call.results);
  if (!packed) return results;
  return results.size() == 1 ? py::object(results[0]) : py::tuple(results);
}

py::object Plans::run(const py::sequence& tensors, const py::sequence& scalars, bool unseen) const {
  Call call(tensors, scalars);
  if ((unseen && needs(call) != Needs::kNothing) || !describe(call)) return py::none();
  return run(call, false);
}

void Plans::remember(const py::sequence& tensors, const py::sequence& scalars, py::object plan,
                     std::vector<std::pair<int64_t, int64_t>> sizes,
                     const std::vector<size_t>& fixed) {
  Call call(tensors, scalars);
  if (!describe(call)) return;
  const auto* native = py::isinstance<PythonPlan>(plan) ? plan.cast<const PythonPlan*>() : nullptr;
  Entry entry{std::move(plan), native, std::move(sizes), {}};
  for (const size_t scalar : fixed) entry.fixed.emplace_back(scalar, call.numbers.at(scalar));
  // Freeing a plan can run Python, so the table is in order before any is freed.
  decltype(entries_)::node_type dropped;
  if (const auto rejected = find(call); rejected != entries_.end()) {
    dropped = entries_.extract(rejected);
  } else if (entries_.size() >= most_) {
    // By chance, since dropping the oldest would miss every time when many shapes take turns.
    static std::minstd_rand chance;
    dropped = entries_.extract(std::next(entries_.begin(), chance() % entries_.size()));
  }
  entries_.emplace(std::move(call.key), std::move(entry));
}

py::object Plans::shortcut(std::shared_ptr<const Plans> plans, py::object record) {
  using Bound = std::pair<std::shared_ptr<const Plans>, py::object>;
  const auto call_it = [](PyObject* self, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      const auto& [plans, record] = *static_cast<const Bound*>(PyCapsule_GetPointer(self, nullptr));
      if (static_cast<size_t>(count) != plans->kinds_.size()) Py_RETURN_NONE;
      Call call;
      for (Py_ssize_t i = 0; i < count; ++i) {
        (plans->kinds_[i] == 't' ? call.tensors : call.scalars).emplace_back(given[i]);
      }
      const Needs needs = plans->needs(call);
      if (needs == Needs::kDispatcher || !plans->describe(call)) Py_RETURN_NONE;
      if (needs == Needs::kGradient) {
        if (plans->writes_last_ || plans->find(call) == plans->entries_.end()) Py_RETURN_NONE;
        return record(list_of(call.tensors), list_of(call.scalars)).release().ptr();
      }
      return plans->run(call, true).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  // A plain C function, since pybind11's own dispatch would add a tenth to the call.
  static PyMethodDef method = {
      "shortcut", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call_it)),
      METH_FASTCALL, nullptr};
  const py::capsule self(new Bound(std::move(plans), std::move(record)),
                         [](void* bound) { delete static_cast<Bound*>(bound); });
  return checked(PyCFunction_New(&method, self.ptr()));
}

}  // namespace halide_torch
