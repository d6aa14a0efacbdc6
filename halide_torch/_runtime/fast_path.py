"""Connects a pointwise operator to csrc/fast_path.h, which takes its ordinary calls in C++."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from .. import _C
from .._spec.operators import FLOATING_DTYPES, DerivativePath, KernelId, bits_of
from . import autograd
from . import torch_internals as internals
from .definition import define_forward, packed
from .kernels import Kernel

if TYPE_CHECKING:
    from .registration import Registration

# Takes an op's arguments and returns its results, or None for a call that it cannot take.
Shortcut: TypeAlias = Callable[..., Any]


class FastPaths:
    def __init__(self, operator: "Registration") -> None:
        self._operator = operator
        self._gradients: dict[int, Shortcut] = {}
        self._defining = threading.Lock()
        self.forward = self._define((), self._record)

    def gradients(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], mask: int
    ) -> list[Tensor] | None:
        """The first derivative, whose `tensors` end with the upstream gradients."""
        operator = self._operator
        count = len(operator.spec.tensors)
        arguments = (*operator.join(tensors[:count], scalars), *tensors[count:])
        results: list[Tensor] = []
        for part in [mask] if operator.executor.source.fuses_gradients else bits_of(mask):
            with self._defining:
                if part not in self._gradients:
                    self._gradients[part] = self._define((part,), _never)
            if (result := self._gradients[part](*arguments)) is None:
                return None
            results += result if isinstance(result, tuple) else [result]
        return results

    def _record(self, *arguments: Any) -> Any:
        operator = self._operator
        if operator.spec.gradient == "none":
            return None
        tensors, scalars = operator.split(arguments)
        call = autograd.Call(operator.rules(scalars), lambda _: operator.call(*arguments))
        return operator.node.apply(call, *tensors)

    def _define(self, path: DerivativePath, record: Shortcut) -> Shortcut:
        operator, executor = self._operator, self._operator.executor
        spec = executor.derivative(path)
        kinds = "".join(argument.python_type[0].lower() for argument in spec.inputs)
        if not spec.strided or "i" in kinds or any(a.dtype for a in (*spec.tensors, *spec.outputs)):
            return _never
        if path:
            spec = dataclasses.replace(spec, overload=f"{spec.overload}gradients{path[0]}")

        def python_kernel(*arguments: Any) -> list[Tensor]:
            with internals.below_autograd(), internals.without_torch_function():
                return executor.run(*operator.split(arguments), path)

        def general(*arguments: Any) -> Any:
            tensors, scalars = operator.split(arguments)
            return packed(operator.derivative_op(tensors, *scalars, path, 0))

        fast = _C.claim_fast_path(
            spec.name, spec.overload, kinds, len(spec.outputs), internals, python_kernel
        )
        if fast is None:
            return _never

        def adopt(wanted: KernelId, kernel: Kernel) -> None:
            if not (kernel.traits.all_gradients or kernel.tables):
                dtype = FLOATING_DTYPES.index(wanted.dtype)
                fast.set_kernel(wanted.target == "cuda", dtype, kernel.native)

        executor.watch(path, adopt)
        # An op's Autograd kernel is Python, so calls with no gradient go to a twin without one.
        twin = define_forward(f"_{operator.namespace}", spec)
        twin.serve_every_backend(general if path else operator.op)
        twin.library.impl(twin.name, torch.library.fallthrough_kernel, "Autograd")
        fast.register_with_torch(twin.namespace)
        if not path:
            fast.register_with_torch(operator.namespace)
        return _C.make_shortcut(kinds, internals, internals.entry_point(twin.op), record)


def _never(*arguments: Any) -> None:
    return None
