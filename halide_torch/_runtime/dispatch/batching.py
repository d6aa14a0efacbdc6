"""vmap: the whole batch goes to the operator in one call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import OperatorSpec, mask_of
from ..execute.batches import flattened
from ..execute.validation import describe_results, dtype_of
from .derivatives import Passes


def _moved(
    tensors: Sequence[Tensor], dims: Sequence[int | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """With the batch first; and a stand-in for one item of each."""
    moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
    return moved, [
        t
        if dim is None
        else torch.empty_strided(t.shape[1:], t.stride()[1:], dtype=t.dtype, device=t.device)
        for t, dim in zip(moved, dims, strict=True)
    ]


def with_leading_batch(
    spec: OperatorSpec,
    tensors: Sequence[Tensor],
    scalars: Sequence[Any],
    dims: Sequence[int | None],
) -> list[Tensor]:
    """The batched tensors with the batch first; a pointwise operator's such that they broadcast."""
    moved, items = _moved(tensors, dims)
    # One item decides the dtype and any error: as a batch, a 0-d tensor would promote differently.
    results = describe_results(spec, items, scalars)
    size = next(t.shape[0] for t, dim in zip(moved, dims, strict=True) if dim is not None)
    operands = []
    for argument, tensor, item, dim in zip(spec.tensors, moved, items, dims, strict=True):
        if item.dim() == 0 and not (spec.pointwise and dim is None and results.shapes[0]):
            tensor = tensor.to(results.device, dtype_of(argument, results.dtype))
        if spec.pointwise and dim is None and not (item.dim() or results.shapes[0]):
            tensor = tensor.expand(size)
        elif spec.pointwise and dim is not None:
            tensor = tensor[(slice(None), *[None] * (len(results.shapes[0]) - item.dim()))]
        operands.append(tensor)
    return operands


def over_both_batches(
    operator: Passes, tensors: Sequence[Tensor], scalars: Sequence[Any], dims: Sequence[int | None]
) -> list[Tensor]:
    """For `...` dimensions, of which vmap's is one more; unless it is over a shared tensor."""
    spec, (moved, items) = operator.executor.spec, _moved(tensors, dims)
    results = describe_results(spec, items, scalars)
    batch, aligned, flat = results.batch, [], []
    for argument, tensor, item, dim in zip(spec.tensors, moved, items, dims, strict=True):
        rank = len(argument.dims or ())
        if item.dim() == 0:
            tensor = tensor.to(results.device, dtype_of(argument, results.dtype))
        if argument.batched and dim is not None:
            tensor = tensor[(slice(None), *[None] * (len(batch) + rank - item.dim()))]
        aligned.append(tensor)
    if all(a.batched or dim is None for a, dim in zip(spec.tensors, dims, strict=True)):
        return operator.run(aligned, scalars, ())
    for argument, tensor, dim in zip(spec.tensors, aligned, dims, strict=True):
        if argument.batched and dim is not None:
            size, item_shape = tensor.shape[0], tensor.shape[1 + len(batch) :]
            whole = tensor.expand(size, *batch, *item_shape)
            flat.append(whole.reshape(size, math.prod(batch), *item_shape))
        else:
            flat.append(flattened(tensor, argument, batch))
    path = (*spec.own_batch, -mask_of(dim is not None for dim in dims))
    return [
        t.reshape((t.shape[0], *batch, *t.shape[2:])) for t in operator.run(flat, scalars, path)
    ]
