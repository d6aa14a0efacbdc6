// Takes a call from Python's objects to its plan, and its results back. The GIL guards the table.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <memory>
#include <string>

#include "plan.h"

namespace halide_torch {

struct PythonPlan {
  // Writes into `outputs` unless that is empty.
  pybind11::list launch(const pybind11::sequence& tensors, const pybind11::sequence& scalars,
                        const pybind11::sequence& outputs) const;

  Plan plan;
  pybind11::object fail;   // Raises, given a cause, a message and a number of bytes.
  pybind11::object owner;  // Of the tables' memory.
};

// The plans of one pass of an operator, by its tensors' shapes, strides, dtypes and devices.
class Plans {
 public:
  // `kinds` has a letter for each argument: t(ensor), f(loat), b(ool) or i(nt).
  // `limits` has each int's range. While any of `modes` returns true, something
  // watches or transforms calls. `context`, unless None, returns what else a plan depends on.
  // With `writes_last`, the last tensor is no input: it takes the one result, and is returned.
  Plans(std::string kinds, std::vector<std::pair<int64_t, int64_t>> limits, pybind11::tuple modes,
        pybind11::object context, size_t most, bool writes_last);

  // `plan` is a PythonPlan, or a function of the tensors and scalars. `sizes` has each tensor's
  // element size and span, by which a storage that has shrunk is noticed. The plan holds only for
  // the present values of the `fixed` scalars.
  void remember(const pybind11::sequence& tensors, const pybind11::sequence& scalars,
                pybind11::object plan, std::vector<std::pair<int64_t, int64_t>> sizes,
                const std::vector<size_t>& fixed);

  // A list of results, or None if there is no plan. With `unseen`, the call has not been through
  // the dispatcher, so it is also None if torch would have anything to do.
  pybind11::object run(const pybind11::sequence& tensors, const pybind11::sequence& scalars,
                       bool unseen) const;

  // A function of the operator's own arguments, which is `run` unseen. It hands a call that needs
  // a gradient to `record`, as tensors and scalars.
  static pybind11::object shortcut(std::shared_ptr<const Plans> plans, pybind11::object record);

  void clear() { entries_.clear(); }
  size_t size() const { return entries_.size(); }

 private:
  struct Call;
  struct Entry {
    pybind11::object plan;
    const PythonPlan* native;
    std::vector<std::pair<int64_t, int64_t>> sizes;
    std::vector<std::pair<size_t, Number>> fixed;
  };
  using Entries = std::multimap<Sizes, Entry>;
  enum class Needs { kNothing, kGradient, kDispatcher };

  Needs needs(const Call& call) const;
  bool describe(Call& call) const;
  Entries::const_iterator find(const Call& call) const;
  bool take_last_as_result(Call& call, const Entry& entry) const;
  // Packed, the results are a tensor or a tuple, as an op returns them.
  pybind11::object run(Call& call, bool packed) const;

  std::string kinds_;
  std::vector<std::pair<int64_t, int64_t>> limits_;
  pybind11::tuple modes_;
  pybind11::object context_;
  size_t most_;
  bool writes_last_;
  Entries entries_;
};

// `internals` is _runtime/torch_internals.py. A plan that raises `rejection` counts as none.
void bind_to_torch(pybind11::handle internals, pybind11::object rejection);

int32_t dtype_of(pybind11::handle tensor);

}  // namespace halide_torch
