"""vmap: the whole batch goes to the operator in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._spec.operators import OperatorSpec
from .validation import describe_results, dtype_of


def with_leading_batch(
    spec: OperatorSpec,
    tensors: Sequence[Tensor],
    dims: Sequence[int | None],
    size: int,
    batch_dims: int,
) -> list[Tensor]:
    """Operands for which the operator's outputs have the batch as their first dimension."""
    moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
    # One item decides the dtype and any error: as a batch, a 0-d tensor would promote differently.
    items = [
        t
        if dim is None
        else torch.empty_strided(t.shape[1:], t.stride()[1:], dtype=t.dtype, device=t.device)
        for t, dim in zip(moved, dims, strict=True)
    ]
    results = describe_results(spec, items, batch_dims)
    operands = []
    for argument, tensor, item, dim in zip(spec.tensors, moved, items, dims, strict=True):
        if spec.pointwise and dim is None and (item.dim() or results.shapes[0]):
            operands.append(tensor)
            continue
        if item.dim() == 0:
            tensor = tensor.to(results.device, dtype_of(argument, results.dtype))
        if dim is None:
            tensor = tensor.expand(size, *tensor.shape)
        if spec.pointwise:
            tensor = tensor[(slice(None), *[None] * (len(results.shapes[0]) - item.dim()))]
        operands.append(tensor)
    return operands
