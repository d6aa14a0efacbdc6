"""The extension's operators, and add, mul and muladd as Python functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C
from .dispatch.function import function_base
from .dispatch.operands import as_tensors, call_with_operands, out_variant
from .dispatch.registration import Registration
from .execute.kernels import LoadedLibrary
from .execute.packaged import PackagedKernels

Operand: TypeAlias = Tensor | float

LIBRARY = LoadedLibrary(_C.builtin_library())
OPERATORS: dict[str, Registration] = {}
_KERNELS = Path(__file__).parents[1] / "ops" / "_kernels"  # Only a published wheel has these.
OPERATORS |= {
    spec.key: Registration(
        "halide_torch", spec, PackagedKernels(spec, LIBRARY, _KERNELS), OPERATORS
    )
    for spec in LIBRARY.manifest.operators
}
_ADD, _MUL = OPERATORS["add"], OPERATORS["mul"]
_MULADD_NUMBER, _MULADD = OPERATORS["muladd"], OPERATORS["muladd_Tensor"]
for _operator in (_ADD, _MUL, _MULADD_NUMBER, _MULADD):
    out_variant(_operator.ops)


def add(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a + b`, with torch's broadcasting and type promotion."""
    if out is None and not is_dynamo_compiling():
        result: Tensor | None = _ADD.shortcut(a, b)
        if result is not None:
            return result
    return call_with_operands(_ADD, (a, b), out)  # type: ignore[no-any-return]


def mul(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * b`, with torch's broadcasting and type promotion."""
    if out is None and not is_dynamo_compiling():
        result: Tensor | None = _MUL.shortcut(a, b)
        if result is not None:
            return result
    return call_with_operands(_MUL, (a, b), out)  # type: ignore[no-any-return]


def muladd(a: Operand, b: Operand, c: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * b + c` in one pass, with torch's broadcasting and type promotion."""
    if out is None and type(c) is float:
        # With integer tensors the number would decide the dtype, which a scalar argument cannot.
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_floating_point():
            return _MULADD_NUMBER.call(a, b, c)  # type: ignore[no-any-return]
    elif out is None and not is_dynamo_compiling():
        result: Tensor | None = _MULADD.shortcut(a, b, c)
        if result is not None:
            return result
    return call_with_operands(_MULADD, (a, b, c), out)  # type: ignore[no-any-return]


def _resolver(operator: Registration) -> Any:
    def resolve(*operands: Any) -> tuple[Registration, Sequence[Any]]:
        if len(operands) != len(operator.spec.inputs):
            count = len(operator.spec.inputs)
            raise TypeError(f"{operator.spec.name}: expected {count} operands, got {len(operands)}")
        tensors, dtype = as_tensors(operator, operands)
        return operator, tensors if dtype is None else [tensor.to(dtype) for tensor in tensors]

    return resolve


class AddFunction(function_base(_resolver(_ADD))):  # type: ignore[misc]
    """`AddFunction.apply(a, b)` is `a + b`."""


class MulAddFunction(function_base(_resolver(_MULADD))):  # type: ignore[misc]
    """`MulAddFunction.apply(a, b, c)` is `a * b + c`."""
