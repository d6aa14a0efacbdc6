"""Checks a call and describes its results. Real, meta and fake tensors all come through here."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._spec.operators import Argument, OperatorSpec
from .._spec.signature import evaluate
from .layout import holds, output_strides

SUPPORTED = "dense (torch.strided) tensors on the CPU or on NVIDIA CUDA devices"


@dataclass(frozen=True)
class Results:
    dtype: torch.dtype  # What None stands for in the generator.
    device: torch.device
    shapes: list[Sequence[int]]
    sizes: dict[str, int]  # The signature's symbols.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(argument: Argument, dtype: torch.dtype) -> torch.dtype:
    return getattr(torch, argument.dtype) if argument.dtype else dtype


def describe_results(spec: OperatorSpec, tensors: Sequence[Tensor], batch_dims: int = 0) -> Results:
    if len(tensors) != len(spec.tensors):
        raise TypeError(f"{spec.name}: expected {len(spec.tensors)} tensors, got {len(tensors)}")
    for argument, tensor in zip(spec.tensors, tensors, strict=True):
        check_layout(spec.name, argument.name, tensor)
    device, dtype = _common_device(spec, tensors), result_dtype(spec, tensors)
    if spec.pointwise:
        return Results(dtype, device, [_broadcast_shape(spec, tensors)] * len(spec.outputs), {})
    sizes = _bind_symbols(spec, tensors, batch_dims)
    batch = tensors[0].shape[:batch_dims]
    shapes = [(*batch, *_output_shape(spec, output, sizes)) for output in spec.outputs]
    return Results(dtype, device, list(shapes), sizes)


def empty_outputs(
    spec: OperatorSpec, tensors: Sequence[Tensor], results: Results, dtype: torch.dtype
) -> list[Tensor]:
    dtypes = [dtype_of(output, dtype) for output in spec.outputs]
    if spec.pointwise:
        shape = results.shapes[0]
        strides = output_strides(shape, tensors)
        return [torch.empty_strided(shape, strides, dtype=d, device=results.device) for d in dtypes]
    pairs = zip(results.shapes, dtypes, strict=True)
    return [torch.empty(shape, dtype=d, device=results.device) for shape, d in pairs]


def check_layout(operator: str, name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        got = f"{'a nested tensor with ' * tensor.is_nested}layout {tensor.layout}"
    elif tensor.device.type not in ("cpu", "cuda", "meta"):
        got = f"a tensor on {tensor.device}"
    elif tensor.device.type == "cuda" and torch.version.hip:
        got = f"a ROCm tensor on {tensor.device}"
    else:
        return
    raise NotImplementedError(f"{operator}: expected {SUPPORTED}, but '{name}' is {got}")


def result_dtype(spec: OperatorSpec, tensors: Sequence[Tensor], check: bool = True) -> torch.dtype:
    generic = {}
    for argument, tensor in zip(spec.tensors, tensors, strict=True):
        if argument.dtype is None:
            generic[argument.name] = tensor
        elif tensor.dtype != getattr(torch, argument.dtype):
            raise RuntimeError(
                f"{spec.name}: expected '{argument.name}' to be torch.{argument.dtype}, "
                f"got {tensor.dtype}"
            )
    if not generic:
        name = dtype_name(torch.get_default_dtype())
        return getattr(torch, name if name in spec.dtypes else spec.dtypes[-1])  # type: ignore[no-any-return]
    dtype = promote(list(generic.values()))
    integers = not spec.pointwise and not all(t.is_floating_point() for t in generic.values())
    if check and (integers or dtype_name(dtype) not in spec.dtypes):
        got = ", ".join(f"'{name}' is {tensor.dtype}" for name, tensor in generic.items())
        expected = "a result" if spec.pointwise else "tensors"
        raise RuntimeError(
            f"{spec.name}: expected {expected} in {', '.join(spec.dtypes)}, but {got}"
        )
    return dtype


def promote(tensors: Sequence[Tensor]) -> torch.dtype:
    """As in torch, a 0-d tensor counts only if its kind is higher than the other tensors'."""

    def kind(tensor: Tensor) -> int:
        return 2 if tensor.is_complex() else int(tensor.is_floating_point())

    highest = max([kind(tensor) if tensor.dim() else -1 for tensor in tensors])
    counted = {tensor.dtype for tensor in tensors if tensor.dim() or kind(tensor) > highest}
    return functools.reduce(torch.promote_types, counted)


def is_number(tensor: Tensor) -> bool:
    """A 0-d CPU tensor mixes with tensors on any device."""
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _common_device(spec: OperatorSpec, tensors: Sequence[Tensor]) -> torch.device:
    placed = [
        (a.name, t.device) for a, t in zip(spec.tensors, tensors, strict=True) if not is_number(t)
    ]
    for name, device in placed[1:]:
        if device != placed[0][1]:
            raise RuntimeError(
                f"{spec.name}: expected all tensors on the same device, but '{placed[0][0]}' is on "
                f"{placed[0][1]} and '{name}' is on {device}"
            )
    return placed[0][1] if placed else tensors[0].device


def _broadcast_shape(spec: OperatorSpec, tensors: Sequence[Tensor]) -> list[int]:
    shape = [1] * max(tensor.dim() for tensor in tensors)
    for index, tensor in enumerate(tensors):
        for dim in range(-tensor.dim(), 0):
            size = tensor.shape[dim]
            if holds(shape[dim] == 1):
                shape[dim] = size
            elif not holds(size == 1) and holds(size != shape[dim]):
                earlier = " and ".join(
                    f"'{argument.name}' of shape {list(other.shape)}"
                    for argument, other in zip(spec.tensors[:index], tensors, strict=False)
                )
                raise RuntimeError(
                    f"{spec.name}: expected '{spec.tensors[index].name}' to broadcast with "
                    f"{earlier}, got shape {list(tensor.shape)}"
                )
    return shape


def _bind_symbols(spec: OperatorSpec, tensors: Sequence[Tensor], batch_dims: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for argument, tensor in zip(spec.tensors, tensors, strict=True):
        dims, name = argument.dims or (), argument.name
        expected = f"{spec.name}: expected '{name}' of shape [{', '.join(dims)}]"
        if (
            tensor.dim() != batch_dims + len(dims)
            or tensor.shape[:batch_dims] != tensors[0].shape[:batch_dims]
        ):
            raise RuntimeError(f"{expected}, got {tensor.dim()} dimensions: {list(tensor.shape)}")
        for index, (dim, size) in enumerate(zip(dims, tensor.shape[batch_dims:], strict=True)):
            if dim.isidentifier() and dim not in sizes:
                sizes[dim], owners[dim] = size, name
            elif holds(size != evaluate(dim, sizes)):
                clash = f"dimension {index} is {size}, not {evaluate(dim, sizes)}"
                if dim in sizes:
                    clash = f"{dim} is {sizes[dim]} in '{owners[dim]}' and {size} in '{name}'"
                raise RuntimeError(f"{expected}, got {list(tensor.shape)}: {clash}")
    return sizes


def _output_shape(spec: OperatorSpec, output: Argument, sizes: dict[str, int]) -> list[int]:
    shape = []
    for dim in output.dims or ():
        try:
            size = evaluate(dim, sizes)
        except ZeroDivisionError:
            size = None
        if size is None or holds(size < 0):
            raise RuntimeError(
                f"{spec.name}: dimension {dim} of '{output.name}' would be "
                f"{'undefined' if size is None else size} with {sizes}"
            )
        shape.append(size)
    return shape
