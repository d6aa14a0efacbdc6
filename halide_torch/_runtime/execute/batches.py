"""Leading `...` dimensions as one; and a batch as a loop, for kernels that cannot take one."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._spec.operators import Argument, OperatorSpec
from .layout import holds


def flattened(tensor: Tensor, argument: Argument, batch: Sequence[int]) -> Tensor:
    """A view, unless its strides forbid it."""
    if not argument.batched:
        return tensor
    item = tensor.shape[tensor.dim() - len(argument.dims or ()) :]
    shape = (*batch, *item)
    if len(shape) != tensor.dim() or not all(
        holds(a == b) for a, b in zip(shape, tensor.shape, strict=True)
    ):
        tensor = tensor.expand(shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *item)


def unflattened(tensor: Tensor, argument: Argument, batch: Sequence[int]) -> Tensor:
    if not argument.batched or len(batch) == 1:
        return tensor
    return tensor.reshape((*batch, *tensor.shape[1:]))


def item_by_item(
    spec: OperatorSpec,
    symbol: str,
    run_item: Callable[[Sequence[Tensor]], list[Tensor]],
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    """An output without that dimension is the gradient of something shared, and so a sum."""

    def place(argument: Argument) -> int | None:
        return argument.dims.index(symbol) if argument.dims and symbol in argument.dims else None

    dims = list(map(place, spec.tensors))
    count = next(t.shape[dim] for t, dim in zip(tensors, dims, strict=True) if dim is not None)
    columns = [
        [tensor] * count if dim is None else tensor.unbind(dim)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    results = zip(*map(run_item, zip(*columns, strict=True)), strict=True)
    return [
        _total(parts) if dim is None else torch.stack(parts, dim)
        for parts, dim in zip(results, map(place, spec.outputs), strict=True)
    ]


def _total(parts: Sequence[Tensor]) -> Tensor:
    start = torch.zeros_like(parts[0], dtype=torch.float64)
    return functools.reduce(Tensor.add_, parts, start).to(parts[0].dtype)
