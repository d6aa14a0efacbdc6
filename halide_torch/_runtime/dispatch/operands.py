"""What a pointwise operator takes beyond its op: numbers in place of tensors, and `out=`."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import Argument
from .. import torch_internals as internals
from ..execute.validation import dtype_of, promote
from .definition import packed
from .out_variant import check_out, define_out_variant
from .registration import Registration, as_tensor

out_variant = functools.cache(define_out_variant)


def call_with_operands(operator: Registration, arguments: Sequence[Any], out: Any = None) -> Any:
    if out is not None and operator.write_planned(out, *arguments):
        return out
    spec, (operands, scalars) = operator.spec, operator.split(arguments)
    tensors, dtype = as_tensors(operator, operands)
    outs = (
        []
        if out is None
        else list(out)
        if type(out) in (tuple, list) and len(spec.outputs) > 1
        else [out]
    )
    if out is not None:
        if len(outs) != len(spec.outputs) or not all(isinstance(o, Tensor) for o in outs):
            expected = "a tensor" if len(spec.outputs) == 1 else f"{len(spec.outputs)} tensors"
            raise TypeError(
                f"{spec.name}: expected 'out' to be {expected}, got {type(out).__name__}"
            )
        _check_no_gradient(operator, [*tensors, *outs])
        traced = torch.compiler.is_compiling() or internals.transforms_active()
        plain = len(outs) == 1 and all(map(internals.is_plain, [*tensors, out]))
        if dtype is None and plain and not traced:
            if not operator.write_planned(out, *operator.join(tensors, scalars)):
                operator.ops.owner = operator
                out_variant(operator.ops)(*operator.join(tensors, scalars), out)
            return out
    results = operator.call(*operator.join(tensors, scalars))
    results = list(results) if len(spec.outputs) > 1 else [results]
    if dtype is not None:
        results = [
            r if a.dtype else r.to(dtype) for r, a in zip(results, spec.outputs, strict=True)
        ]
    for target, result in zip(outs, results, strict=False):
        check_out(spec.name, target, result.shape, result.dtype, result.device)
    for target, result in zip(outs, results, strict=False):
        target.copy_(result)  # The form in which transforms and the compiler can follow the write.
    return packed(outs or results)


def as_tensors(
    operator: Registration, operands: Sequence[Any]
) -> tuple[list[Tensor], torch.dtype | None]:
    """Numbers become 0-d tensors. Also the result's dtype, if it differs from what these give."""
    name = operator.spec.name
    given, has_float = [], False
    for argument, operand in zip(operator.spec.tensors, operands, strict=True):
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

    pairs = list(zip(operator.spec.tensors, operands, strict=True))
    generic = [o for a, o in pairs if isinstance(o, Tensor) and not a.dtype]
    dtype = promote(generic) if generic else torch.get_default_dtype()
    if has_float and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    # A half type would round the number, so it is held in float32, as the kernel computes.
    held = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    tensors = [o if isinstance(o, Tensor) else _number_tensor(name, a, o, held) for a, o in pairs]
    generic = [t for t, a in zip(tensors, operator.spec.tensors, strict=True) if not a.dtype]
    return tensors, None if not generic or promote(generic) == dtype else dtype


def _number_tensor(operator: str, argument: Argument, number: Any, dtype: torch.dtype) -> Tensor:
    if argument.dtype and not argument.floating:
        if isinstance(number, float):
            raise TypeError(
                f"{operator}: expected '{argument.name}' to be {argument.dtype}, got {number}"
            )
        return torch.tensor(number, dtype=dtype_of(argument, dtype), device="cpu")
    if not dtype_of(argument, dtype).is_floating_point:  # The call will be refused for its dtype.
        return torch.zeros((), dtype=dtype, device="cpu")
    # Through float64, so that a number too large for the dtype becomes infinity.
    if internals.varies_when_compiled(number):
        return as_tensor(number).to(dtype_of(argument, dtype))
    wide = torch.scalar_tensor(torch.sym_float(number), dtype=torch.float64, device="cpu")
    return wide.to(dtype_of(argument, dtype))


def _check_no_gradient(operator: Registration, tensors: Sequence[Tensor]) -> None:
    names = [argument.name for argument in operator.spec.tensors]
    for name, tensor in zip([*names, *["out"] * len(operator.spec.outputs)], tensors, strict=True):
        backward = tensor.requires_grad and torch.is_grad_enabled()
        if backward or (internals.in_dual_level() and internals.unpack_dual(tensor)[1] is not None):
            raise RuntimeError(
                f"{operator.spec.name}: out= does not support automatic differentiation, but "
                f"'{name}' {'requires grad' if backward else 'has a tangent'}"
            )
