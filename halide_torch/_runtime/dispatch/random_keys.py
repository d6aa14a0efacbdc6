"""The hidden inputs behind an operator's random numbers.

They are made by torch's own functions, so seeds, checkpoints, graphs and vmap treat them as usual.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import DRAWN_KEYS, OperatorSpec


def random_keys(spec: OperatorSpec, values: Sequence[Any]) -> list[Tensor]:
    """One for each item of the batch, or for each element of a pointwise operator's result."""
    shapes: list[Sequence[int]] = [()]
    device = None
    for argument, value in zip(spec.inputs, values, strict=False):
        if isinstance(value, Tensor) and argument.dims is not None:
            if spec.pointwise or argument.batched:
                named = 0 if spec.pointwise else len(argument.dims)
                shapes.append(value.shape[: max(value.dim() - named, 0)])
            if device is None or device.type == "cpu":
                device = value.device
    shape = torch.broadcast_shapes(*shapes)
    return [
        torch.randint(-(2**62), 2**62, shape, device=device)
        if argument.name == DRAWN_KEYS
        else torch.arange(math.prod(shape), device=device).view(shape)
        for argument in spec.inputs[len(values) :]
    ]
