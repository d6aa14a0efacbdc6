"""The extension's operators, and add, mul and muladd as Python functions."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C
from . import torch_internals as internals
from .derivatives import PartialRules
from .function import function_base
from .kernels import LoadedLibrary
from .out_variant import copy_into, define_out_variant
from .registration import Registration
from .validation import promote

Operand: TypeAlias = Tensor | float

LIBRARY = LoadedLibrary(_C.builtin_library())
OPERATORS = {
    spec.key: Registration("halide_torch", spec, LIBRARY) for spec in LIBRARY.manifest.operators
}
_ADD, _MUL = OPERATORS["add"], OPERATORS["mul"]
_MULADD_NUMBER, _MULADD = OPERATORS["muladd"], OPERATORS["muladd_Tensor"]
_OUT_VARIANTS = {
    operator.spec.key: define_out_variant(operator)
    for operator in (_ADD, _MUL, _MULADD_NUMBER, _MULADD)
}
PartialRules.add, PartialRules.mul = staticmethod(_ADD.call), staticmethod(_MUL.call)


def add(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a + b`, with torch's broadcasting and type promotion."""
    if out is None and not is_dynamo_compiling():
        result: Tensor | None = _ADD.shortcut(a, b)
        if result is not None:
            return result
    return call_with_operands(_ADD, (a, b), out)


def mul(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a * b`, with torch's broadcasting and type promotion."""
    if out is None and not is_dynamo_compiling():
        result: Tensor | None = _MUL.shortcut(a, b)
        if result is not None:
            return result
    return call_with_operands(_MUL, (a, b), out)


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
    return call_with_operands(_MULADD, (a, b, c), out)


def call_with_operands(
    operator: Registration, operands: Sequence[Any], out: Tensor | None = None
) -> Tensor:
    name = operator.spec.name
    tensors, dtype = _as_tensors(operator, operands)
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"{name}: expected 'out' to be a tensor, got {type(out).__name__}")
        _check_no_gradient(operator, [*tensors, out])
        traced = torch.compiler.is_compiling() or internals.transforms_active()
        if dtype is None and not traced and all(map(internals.is_plain, [*tensors, out])):
            _OUT_VARIANTS[operator.spec.key](*tensors, out)
            return out
    result: Tensor = operator.call(*tensors)
    if dtype is not None:
        result = result.to(dtype)
    if out is None:
        return result
    copy_into(name, out, result)
    return out


def _as_tensors(
    operator: Registration, operands: Sequence[Any]
) -> tuple[list[Tensor], torch.dtype | None]:
    """Numbers become 0-d tensors. Also the result's dtype, if it differs from what these give."""
    name = operator.spec.name
    given, has_float = [], False
    for argument, operand in zip(operator.spec.inputs, operands, strict=True):
        if isinstance(operand, Tensor):
            given.append(operand)
        elif isinstance(operand, int | torch.SymInt):
            pass
        elif isinstance(operand, float | torch.SymFloat | numbers.Real):
            has_float = has_float or not isinstance(operand, numbers.Integral)
        else:
            raise TypeError(
                f"{name}: expected '{argument.name}' to be a tensor or a real number, "
                f"got {type(operand).__name__}"
            )
    if not given:
        raise TypeError(f"{name}: expected at least one tensor, got only numbers")
    if len(given) == len(operands):
        return given, None

    dtype = promote(given)
    if has_float and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    # A half type would round the number, so it is held in float32, as the kernel computes.
    held = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    tensors = [o if isinstance(o, Tensor) else _number_tensor(o, held) for o in operands]
    return tensors, None if promote(tensors) == dtype else dtype


def _number_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:  # The call will be refused, by its dtype and not for overflow.
        return torch.zeros((), dtype=dtype, device="cpu")
    # Through float64, so that a number too large for the dtype becomes infinity.
    return torch.scalar_tensor(torch.sym_float(number), dtype=torch.float64, device="cpu").to(dtype)


def _check_no_gradient(operator: Registration, tensors: Sequence[Tensor]) -> None:
    names = [argument.name for argument in operator.spec.inputs]
    for name, tensor in zip([*names, "out"], tensors, strict=True):
        backward = tensor.requires_grad and torch.is_grad_enabled()
        if backward or (internals.in_dual_level() and internals.unpack_dual(tensor)[1] is not None):
            raise RuntimeError(
                f"{operator.spec.name}: out= does not support automatic differentiation, but "
                f"'{name}' {'requires grad' if backward else 'has a tangent'}"
            )


def _resolver(operator: Registration) -> Any:
    def resolve(*operands: Any) -> tuple[Registration, Sequence[Any]]:
        if len(operands) != len(operator.spec.inputs):
            count = len(operator.spec.inputs)
            raise TypeError(f"{operator.spec.name}: expected {count} operands, got {len(operands)}")
        tensors, dtype = _as_tensors(operator, operands)
        return operator, tensors if dtype is None else [tensor.to(dtype) for tensor in tensors]

    return resolve


class AddFunction(function_base(_resolver(_ADD))):  # type: ignore[misc]
    """`AddFunction.apply(a, b)` is `a + b`."""


class MulAddFunction(function_base(_resolver(_MULADD))):  # type: ignore[misc]
    """`MulAddFunction.apply(a, b, c)` is `a * b + c`."""
