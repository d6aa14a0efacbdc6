"""The products of each window of one image with a patch of nearby windows of another."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

HEIGHT, WIDTH = (
    f"({size} + 2 * padding_{v} - dilation_{v} * (kernel_{v} - 1) - 1) // stride_{v} + 1"
    for size, v in ("Hy", "Wx")
)


@ht.operator(
    f"input1[N, C, H, W], input2[N, C, H, W] -> out[N, patch_y, patch_x, {HEIGHT}, {WIDTH}]"
)
def spatial_correlation_sample(
    input1: Array, input2: Array, kernel_y: int, kernel_x: int, patch_y: int, patch_x: int,
    stride_y: int, stride_x: int, padding_y: int, padding_x: int, dilation_y: int, dilation_x: int,
    dilation_patch_y: int, dilation_patch_x: int,
) -> Any:  # fmt: skip
    def element(n: Value, j: Value, i: Value, y: Value, x: Value) -> Value:
        def product(c: Value, v: Value, u: Value) -> Value:
            row = y * stride_y + v * dilation_y - padding_y
            column = x * stride_x + u * dilation_x - padding_x
            shifted = lang.pad(input2[n, c])[row + down, column + right]
            return lang.pad(input1[n, c])[row, column] * shifted

        down = (j - (patch_y - 1) // 2) * dilation_patch_y
        right = (i - (patch_x - 1) // 2) * dilation_patch_x
        return lang.sum(
            product(c, v, u)
            for c in lang.range(input1.shape[1])
            for v in lang.range(kernel_y)
            for u in lang.range(kernel_x)
        )

    return element
