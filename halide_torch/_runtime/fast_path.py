"""Connects a pointwise operator to csrc/fast_path.h, which takes its ordinary calls in C++."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _C
from .._spec import FLOATING_DTYPES, KernelId
from . import autograd
from . import torch_internals as internals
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

    names = (operator.namespace, spec.name, spec.overload)
    claimed = _C.claim_fast_path(*names, kinds, len(spec.outputs), internals, python_kernel, record)
    if claimed is None:
        return _never
    path, call_directly = claimed

    def adopt(wanted: KernelId, kernel: Kernel) -> None:
        path.set_kernel(wanted.target == "cuda", FLOATING_DTYPES.index(wanted.dtype), kernel.native)

    operator.executor.on_forward_kernel = adopt
    return call_directly


def _never(*arguments: Any) -> None:
    return None
