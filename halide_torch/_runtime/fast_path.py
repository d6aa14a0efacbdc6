"""Connects a pointwise operator to csrc/fast_path.h, which takes its ordinary calls in C++."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _C
from .._spec import FLOATING_DTYPES, KernelId
from . import autograd
from . import torch_internals as internals
from .definition import define_forward
from .kernels import Kernel

if TYPE_CHECKING:
    from .registration import Registration


def add_fast_path(operator: "Registration") -> Callable[..., Any]:
    """Returns a function like `operator.op`, which gives None for a call that it cannot take."""
    spec = operator.spec
    kinds = "".join(argument.python_type[0].lower() for argument in spec.inputs)
    if not spec.strided or "i" in kinds or any(a.dtype for a in (*spec.tensors, *spec.outputs)):
        return _never

    def python_kernel(*arguments: Any) -> list[Tensor]:
        with internals.below_autograd(), internals.without_torch_function():
            return operator.executor.run(*operator.split(arguments))

    def record(*arguments: Any) -> Any:
        def compute(_: Sequence[Tensor]) -> Any:
            return operator.call(*arguments)

        if spec.gradient == "none":
            return None
        tensors, scalars = operator.split(arguments)
        return operator.node.apply(autograd.Call(operator.rules(scalars), compute), *tensors)

    outputs = len(spec.outputs)
    path = _C.claim_fast_path(spec.name, spec.overload, kinds, outputs, internals, python_kernel)
    if path is None:
        return _never

    # The operator's Autograd kernel is Python, so calls with no gradient go to a twin without one.
    twin = define_forward(f"_{operator.namespace}", spec)
    twin.serve_every_backend(operator.op)
    twin.library.impl(twin.name, torch.library.fallthrough_kernel, "Autograd")
    for namespace in (operator.namespace, twin.namespace):
        path.register_with_torch(namespace)

    def adopt(wanted: KernelId, kernel: Kernel) -> None:
        path.set_kernel(wanted.target == "cuda", FLOATING_DTYPES.index(wanted.dtype), kernel.native)

    operator.executor.on_forward_kernel = adopt
    return _C.make_shortcut(kinds, internals, internals.entry_point(twin.op), record)


def _never(*arguments: Any) -> None:
    return None
