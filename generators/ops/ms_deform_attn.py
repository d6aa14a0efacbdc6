"""Each query's weighted sum of bilinear samples, at P places in each of L images."""

import math
from typing import Any

import halide as hl

import halide_torch as ht


@ht.operator(
    "value[N, S, M, D], spatial_shapes[L, 2], level_start_index[L],"
    "sampling_locations[N, Q, M, L, P, 2], attention_weights[N, Q, M, L, P] -> out[N, Q, M, D]"
)
@hl.generator(name="ms_deform_attn")
class DeformableAttention:
    value = hl.InputBuffer(None, 4)
    spatial_shapes = hl.InputBuffer(hl.Int(64), 2)
    level_start_index = hl.InputBuffer(hl.Int(64), 1)
    sampling_locations = hl.InputBuffer(None, 6)
    attention_weights = hl.InputBuffer(None, 5)
    out = hl.OutputBuffer(None, 4)

    def generate(self) -> None:
        d, m, q, n = hl.vars("d m q n")
        weights, pixels = self.attention_weights, self.value.dim(2).extent()
        r = hl.RDom([(0, weights.dim(0).extent()), (0, weights.dim(1).extent())])
        point, level = r.x, r.y
        sizes = self.spatial_shapes[0, level], self.spatial_shapes[1, level]
        start = self.level_start_index[level]
        height, width = map(hl.i32, sizes)

        def place(axis: int, size: Any) -> Any:
            """In pixels. Infinity has no fraction, so it gives way to another place outside."""
            exact = self.sampling_locations[axis, point, level, m, q, n] * size - 0.5
            return hl.select(hl.is_inf(exact), ht.math.constant(-2, exact), exact)

        x, y = place(0, width), place(1, height)

        def corner(right: int, down: int) -> Any:
            column, row = hl.floor(x) + right, hl.floor(y) + down
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            pixel = hl.clamp(hl.i32(start) + hl.i32(row) * width + hl.i32(column), 0, pixels - 1)
            return hl.select(inside, self.value[d, m, pixel, n], ht.math.constant(0, x))

        # A GPU cannot raise, so a level that lies outside `value` gives NaN.
        end = hl.f64(start) + hl.f64(sizes[0]) * hl.f64(sizes[1])
        fits = (hl.min(start, *sizes) >= 0) & (end <= pixels)
        weight = weights[point, level, m, q, n] * hl.select(fits, 1.0, math.nan)

        top, bottom = (hl.lerp(corner(0, v), corner(1, v), x - hl.floor(x)) for v in (0, 1))
        self.out[d, m, q, n] = hl.sum(weight * hl.lerp(top, bottom, y - hl.floor(y)))
