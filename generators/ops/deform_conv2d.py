"""A convolution whose taps are bilinear samples, with the channels last.

The channels come in U units of C. A unit has one group's weights, and one group's offsets.
"""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator(
    "input[..., H, W, G, U, C], offset[..., G, U, KH, KW, 2, Y, X], mask[..., G, U, KH, KW, Y, X],"
    "weight[G, U, KH, KW, C, O] -> out[..., Y, X, G, O]"
)
def deform_conv2d(
    input: Array, offset: Array, mask: Array, weight: Array, stride_y: int, stride_x: int,
    padding_y: int, padding_x: int, dilation_y: int, dilation_x: int,
) -> Any:  # fmt: skip
    (G, U, KH, KW, C, _), (Y, X), padded = weight.shape, mask.shape[-2:], lang.pad(input)
    H, W = input.shape[:2]

    def sample(y: Value, x: Value, g: Value, u: Value, j: Value, i: Value, c: Value) -> Value:
        row = y * stride_y - padding_y + j * dilation_y + offset[g, u, j, i, 0, y, x]
        column = x * stride_x - padding_x + i * dilation_x + offset[g, u, j, i, 1, y, x]
        row, column = row.clamp(-2, H + 1), column.clamp(-2, W + 1)
        top, left, down, right = (
            row.floor().int(),
            column.floor().int(),
            row - row.floor(),
            column - column.floor(),
        )
        return sum(
            padded[top + a, left + b, g, u, c]
            * ((down if a else 1 - down) * (right if b else 1 - right) * mask[g, u, j, i, y, x])
            for a in (0, 1)
            for b in (0, 1)
        )

    samples = lang.array((Y, X, G, U, KH, KW, C), sample)
    return lambda y, x, g, o: lang.sum(
        samples[y, x, g, u, j, i, c] * weight[g, u, j, i, c, o]
        for u in lang.range(U)
        for j in lang.range(KH)
        for i in lang.range(KW)
        for c in lang.range(C)
    )
