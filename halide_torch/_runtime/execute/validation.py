"""Checks a call and describes its results. Real, meta and fake tensors all come through here."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import Argument, OperatorSpec
from ..._spec.signature import evaluate
from .layout import holds, output_strides, span

SUPPORTED = "dense (torch.strided) tensors on the CPU or on NVIDIA CUDA devices"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Results:
    dtype: torch.dtype  # What None stands for in the generator.
    device: torch.device
    shapes: list[Sequence[int]]
    sizes: dict[str, int]  # The signature's symbols.
    batch: Sequence[int] = ()  # Its `...` dimensions.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(argument: Argument, dtype: torch.dtype) -> torch.dtype:
    return getattr(torch, argument.dtype) if argument.dtype else dtype


def describe_results(
    spec: OperatorSpec, tensors: Sequence[Tensor], scalars: Sequence[Any] = ()
) -> Results:
    if len(tensors) != len(spec.tensors):
        raise TypeError(f"{spec.name}: expected {len(spec.tensors)} tensors, got {len(tensors)}")
    for argument, tensor in zip(spec.tensors, tensors, strict=True):
        check_layout(spec.name, argument.name, tensor)
    device, dtype = _common_device(spec, tensors), result_dtype(spec, tensors)
    if spec.pointwise:
        shape = _broadcast(
            spec, {a.name: t.shape for a, t in zip(spec.tensors, tensors, strict=True)}, "shape"
        )
        return Results(dtype, device, [shape] * len(spec.outputs), {})
    named = zip(spec.scalars, scalars, strict=False)
    sizes = _bind_symbols(spec, tensors, {a.name: v for a, v in named if a.name in spec.shape_ints})
    batch = batch_of(spec, tensors)
    shapes = [(*batch, *_output_shape(spec, output, sizes)) for output in spec.outputs]
    return Results(dtype, device, list(shapes), sizes, batch)


def batch_of(spec: OperatorSpec, tensors: Sequence[Tensor]) -> Sequence[int]:
    batches = {
        argument.name: tensor.shape[: tensor.dim() - len(argument.dims or ())]
        for argument, tensor in zip(spec.tensors, tensors, strict=True)
        if argument.batched
    }
    return (
        next(iter(batches.values()))
        if len(batches) == 1
        else _broadcast(spec, batches, "batch shape")
    )


def empty_outputs(
    spec: OperatorSpec,
    tensors: Sequence[Tensor],
    results: Results,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    dtypes = [dtype_of(output, dtype) for output in spec.outputs]
    if spec.pointwise:
        shape = results.shapes[0]
        strides = output_strides(shape, tensors)
        return [torch.empty_strided(shape, strides, dtype=d, device=device) for d in dtypes]
    formats = {
        tensor.dim(): form
        for tensor in (tensors if spec.preserves_format else ())
        if (form := _CHANNELS_LAST.get(tensor.dim()))
        if tensor.is_contiguous(memory_format=form) and not tensor.is_contiguous()
    }
    return [
        torch.empty(shape, dtype=d, device=device, memory_format=formats.get(len(shape)))
        for shape, d in zip(results.shapes, dtypes, strict=True)
    ]


def check_storage(operator: str, name: str, tensor: Tensor) -> None:
    needed = (tensor.storage_offset() + span(tensor)) * tensor.element_size()
    if tensor.numel() and needed > (held := tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"{operator}: expected {needed} bytes of storage for '{name}', but it has {held}; "
            "was it resized or freed?"
        )


def check_scalars(spec: OperatorSpec, scalars: Sequence[float]) -> None:
    for argument, scalar in zip(spec.scalars, scalars, strict=True):
        if argument.python_type == "int":
            limits = torch.iinfo(getattr(torch, argument.dtype or ""))
            if not limits.min <= scalar <= limits.max:
                raise ValueError(
                    f"{spec.name}: expected '{argument.name}' to fit {argument.dtype}, got {scalar}"
                )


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
        elif not _widens(tensor.dtype, getattr(torch, argument.dtype)):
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


def _widens(given: torch.dtype, declared: torch.dtype) -> bool:
    """Whether it is the declared dtype, or an integer whose every value that holds."""
    if given == declared or not all("int" in str(dtype) for dtype in (given, declared)):
        return given == declared
    narrow, wide = torch.iinfo(given), torch.iinfo(declared)
    return wide.min <= narrow.min and narrow.max <= wide.max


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
    return placed[0][1] if placed else tensors[0].device if tensors else torch.get_default_device()


def _broadcast(spec: OperatorSpec, shapes: Mapping[str, Sequence[int]], what: str) -> list[int]:
    result = [1] * max(map(len, shapes.values()), default=0)
    for index, (name, shape) in enumerate(shapes.items()):
        for dim in range(-len(shape), 0):
            if holds(result[dim] == 1):
                result[dim] = shape[dim]
            elif not holds(shape[dim] == 1) and holds(shape[dim] != result[dim]):
                earlier = " and ".join(
                    f"'{other}' of {what} {list(its)}" for other, its in [*shapes.items()][:index]
                )
                raise RuntimeError(
                    f"{spec.name}: expected '{name}' to broadcast with {earlier}, "
                    f"got {what} {list(shape)}"
                )
    return result


def _bind_symbols(
    spec: OperatorSpec, tensors: Sequence[Tensor], ints: Mapping[str, int]
) -> dict[str, int]:
    sizes, owners = dict(ints), {name: name for name in ints}
    for argument, tensor in zip(spec.tensors, tensors, strict=True):
        dims, name = argument.dims or (), argument.name
        shown = ", ".join(["..."] * argument.batched + list(dims))
        expected, extra = (
            f"{spec.name}: expected '{name}' of shape [{shown}]",
            tensor.dim() - len(dims),
        )
        if extra < 0 or (extra and not argument.batched):
            raise RuntimeError(f"{expected}, got {tensor.dim()} dimensions: {list(tensor.shape)}")
        for index, (dim, size) in enumerate(zip(dims, tensor.shape[extra:], strict=True), extra):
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
