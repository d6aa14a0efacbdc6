"""The imaging operators as bare formulas, to race against those with hand-written schedules."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import halide as hl

import halide_torch as ht

from .formulas import along, c, formula, i, j, n, size, x, y, zero_padded


def separable(weights: list[float], value: Any) -> Any:
    """Filters down and then across. `value` is a Func of x, y, c and n."""
    radius, down, both = len(weights) // 2, hl.Func("down"), hl.Func("blurred")

    def weighted(sample: Callable[[int], Any]) -> Any:
        terms = (ht.math.constant(w, value) * sample(k - radius) for k, w in enumerate(weights))
        return functools.reduce(operator.add, terms)

    down[x, y, c, n] = weighted(lambda step: value[x, y + step, c, n])
    both[x, y, c, n] = weighted(lambda step: down[x + step, y, c, n])
    return both


@formula("a[N, C, H, W], b[N, C, H, W] -> out[N, C, H, W]")
def ssim_map(g: Any) -> None:
    bell = [math.exp(-(step**2) / (2 * 1.5**2)) for step in range(-5, 6)]

    def mean(value: Any) -> Any:
        plane = hl.Func("plane")
        plane[x, y, c, n] = value
        return separable([height / sum(bell) for height in bell], plane)[x, y, c, n]

    a, b = (zero_padded(image)[x, y, c, n] for image in (g.a, g.b))
    product, squares = mean(a) * mean(b), mean(a) * mean(a) + mean(b) * mean(b)
    covariance, variances = mean(a * b) - product, mean(a * a + b * b) - squares
    c1, c2 = (ht.math.constant(k**2, a) for k in (0.01, 0.03))
    g.out[x, y, c, n] = (
        (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    )


@formula("grid[N, 12, D, GH, GW], guide[N, H, W], image[N, 3, H, W] -> out[N, 3, H, W]")
def bilateral_slice_apply(g: Any) -> None:
    def cells_around(fraction: Any, axis: int) -> tuple[Any, Any, Any]:
        last = size(g.grid, axis) - 1
        position = hl.clamp(fraction * (last + 1) - 0.5, 0, hl.cast(g.grid.type(), last))
        cell = hl.clamp(hl.i32(hl.floor(position)), 0, last)
        return cell, hl.min(cell + 1, last), position - hl.floor(position)

    half = ht.math.constant(0.5, g.grid)
    *columns, across = cells_around((x + half) / size(g.guide, 0), 0)
    *rows, down = cells_around((y + half) / size(g.guide, 1), 1)
    *planes, deep = cells_around(g.guide[x, y, n], 2)

    def in_plane(z: Any) -> Any:
        lines = (hl.lerp(*(g.grid[u, v, z, 4 * i + j, n] for u in columns), across) for v in rows)
        return hl.lerp(*lines, down)

    matrix = hl.Func("matrix")
    matrix[x, y, j, i, n] = hl.lerp(*map(in_plane, planes), deep)
    r = along(g.image, 2).x
    g.out[x, y, c, n] = hl.sum(matrix[x, y, r, c, n] * g.image[x, y, r, n]) + matrix[x, y, 3, c, n]


@formula("image[N, C, H, W], weights[N, K, H, W] -> out[N, C, H, W]")
def pixel_conv(g: Any) -> None:
    side = hl.i32(hl.sqrt(hl.f32(size(g.weights, 2)) + 0.5))
    r = hl.RDom([(0, side), (0, side)])
    neighbour = zero_padded(g.image)[x + r.x - side // 2, y + r.y - side // 2, c, n]
    g.out[x, y, c, n] = hl.sum(g.weights[x, y, r.y * side + r.x, n] * neighbour)


@formula("image[N, C, H, W] -> out[N, C, H, W]")
def diffusion(g: Any) -> None:
    """A chain of six stencils: each step smooths, but less so across an edge."""
    current = hl.BoundaryConditions.repeat_edge(g.image)
    for _ in range(6):
        here, before, current = current[x, y, c, n], current, hl.Func("step")
        sides = before[x - 1, y, c, n] + before[x + 1, y, c, n]
        curvature = sides + before[x, y - 1, c, n] + before[x, y + 1, c, n] - 4 * here
        current[x, y, c, n] = here + 0.25 * curvature / (1 + curvature * curvature)
    g.out[x, y, c, n] = current[x, y, c, n]
