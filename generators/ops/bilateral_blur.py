"""The mean of each pixel's window, weighted by distance in space and in colour."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

BORDERS = "reflect", "replicate", "circular", "constant"


@ht.operator(
    "input[N, C, H, W], sigma_color[N], sigma_space[N, 2] -> out[N, C, H, W]",
    variants=[{"border": border, "norm": norm} for border in BORDERS for norm in ("l1", "l2")],
)
def bilateral_blur(
    input: Array, sigma_color: Array, sigma_space: Array, radius_y: int, radius_x: int,
    *, border: str = "reflect", norm: str = "l1",
) -> Any:  # fmt: skip
    N, C, H, W = input.shape
    rows, columns = 2 * radius_y + 1, 2 * radius_x + 1

    def near(n: Value, c: Value, j: Value, i: Value, y: Value, x: Value) -> Value:
        return lang.pad(input[n, c], border)[y + j - radius_y, x + i - radius_x]

    def weight(n: Value, j: Value, i: Value, y: Value, x: Value) -> Value:
        gaps = lang.array(C, lambda c: near(n, c, j, i, y, x) - input[n, c, y, x])
        length = lang.sum(gaps[c].abs() if norm == "l1" else gaps[c] ** 2 for c in lang.range(C))
        colour = -0.5 / sigma_color[n] ** 2 * (length**2 if norm == "l1" else length)
        down, across = (j - radius_y) / sigma_space[n, 0], (i - radius_x) / sigma_space[n, 1]
        return (colour - (across**2 + down**2) / 2).exp()

    def summed(term: Any) -> Value:
        return lang.sum(term(j, i) for j in lang.range(rows) for i in lang.range(columns))

    weights = lang.array((N, rows, columns, H, W), weight)
    return lambda n, c, y, x: (
        summed(lambda j, i: weights[n, j, i, y, x] * near(n, c, j, i, y, x))
        / summed(lambda j, i: weights[n, j, i, y, x])
    )
