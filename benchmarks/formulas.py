"""Operators that people write CUDA extensions for, with no schedule and no gradient written."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import halide as hl

import halide_torch as ht

x, y, c, n, d, t, s, m, q, i, j = hl.vars("x y c n d t s m q i j")


def formula(
    signature: str, members: Mapping[str, Any] = {}, **options: Any
) -> Callable[[Any], Any]:
    """Declares the buffers that the signature names. `members` adds scalars, or gives types."""
    inputs, outputs = (re.findall(r"(\w+)\[", side) for side in signature.split("->"))
    declared = {name: hl.InputBuffer(None, None) for name in inputs} | dict(members)
    declared |= {name: hl.OutputBuffer(None, None) for name in outputs}

    def decorate(generate: Any) -> Any:
        written = type(generate.__name__, (), declared | {"generate": generate})
        return ht.operator(signature, **options)(hl.generator(name=generate.__name__)(written))

    return decorate


def size(buffer: Any, axis: int) -> Any:
    return buffer.dim(axis).extent()


def along(buffer: Any, *axes: int) -> Any:
    return hl.RDom([(0, size(buffer, axis)) for axis in axes])


def zero(like: Any) -> Any:
    return ht.math.constant(0, like)


def zero_padded(buffer: Any) -> Any:
    return hl.BoundaryConditions.constant_exterior(buffer, zero(buffer))


@formula("decay[N, T, D], drive[N, T, D] -> h[N, T, D]")
def linear_recurrence(g: Any) -> None:
    later = hl.RDom([(1, size(g.decay, 1) - 1)]).x
    g.h[d, t, n] = g.drive[d, t, n]
    g.h[d, later, n] += g.decay[d, later, n] * g.h[d, later - 1, n]


@formula("u[N, T, D], step[N, T, D], A[D, S], B[N, T, S], C[N, T, S], skip[D] -> out[N, T, D]")
def selective_scan(g: Any) -> None:
    h, later, state = hl.Func("h"), hl.RDom([(1, size(g.u, 1) - 1)]).x, along(g.A, 0).x
    h[s, d, t, n] = g.step[d, t, n] * g.u[d, t, n] * g.B[s, t, n]
    h[s, d, later, n] += ht.math.exp(g.step[d, later, n] * g.A[s, d]) * h[s, d, later - 1, n]
    g.out[d, t, n] = hl.sum(h[state, d, t, n] * g.C[state, t, n]) + g.skip[d] * g.u[d, t, n]


@formula(
    "value[N, S, M, D], shapes[L, 2], starts[L], places[N, Q, M, L, P, 2], weights[N, Q, M, L, P]"
    " -> out[N, Q, M, D]",
    {"shapes": hl.InputBuffer(hl.Int(64), 2), "starts": hl.InputBuffer(hl.Int(64), 1)},
)
def deformable_attention(g: Any) -> None:
    r = along(g.weights, 0, 1)
    width, height = (hl.i32(g.shapes[axis, r.y]) for axis in (1, 0))
    u = g.places[0, r.x, r.y, m, q, n] * width - 0.5
    v = g.places[1, r.x, r.y, m, q, n] * height - 0.5

    def corner(right: int, down: int) -> Any:
        column, row = hl.i32(hl.floor(u)) + right, hl.i32(hl.floor(v)) + down
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel = hl.clamp(hl.i32(g.starts[r.y]) + row * width + column, 0, size(g.value, 2) - 1)
        return hl.select(inside, g.value[d, m, pixel, n], zero(g.value))

    rows = [hl.lerp(corner(0, down), corner(1, down), u - hl.floor(u)) for down in (0, 1)]
    g.out[d, m, q, n] = hl.sum(g.weights[r.x, r.y, m, q, n] * hl.lerp(*rows, v - hl.floor(v)))


@formula("first[N, C, H, W], second[N, C, H, W] -> out[N, 9, 9, H, W]")
def correlation(g: Any) -> None:
    channel = along(g.first, 2).x
    shifted = zero_padded(g.second)[x + i - 4, y + j - 4, channel, n]
    g.out[x, y, i, j, n] = hl.sum(g.first[x, y, channel, n] * shifted)


@formula("image[N, C, H, W], taps[4, 4] -> out[N, C, H * 2, W * 2]")
def upsample(g: Any) -> None:
    r, spaced = along(g.taps, 0, 1), hl.Func("spaced")
    on_grid = (x % 2 == 0) & (y % 2 == 0)
    spaced[x, y, c, n] = hl.select(
        on_grid, zero_padded(g.image)[x // 2, y // 2, c, n], zero(g.image)
    )
    g.out[x, y, c, n] = hl.sum(spaced[x + r.x - 2, y + r.y - 2, c, n] * g.taps[3 - r.x, 3 - r.y])


@formula("image[N, C, H, W], taps[4, 4] -> out[N, C, H // 2, W // 2]")
def downsample(g: Any) -> None:
    r = along(g.taps, 0, 1)
    window = zero_padded(g.image)[2 * x + r.x - 1, 2 * y + r.y - 1, c, n]
    g.out[x, y, c, n] = hl.sum(window * g.taps[3 - r.x, 3 - r.y])


@formula(
    "image[N, C, H, W] -> out[N, C, H, W]",
    {
        "side": hl.InputScalar(hl.Int(32)),
        "colour": hl.InputScalar(None),
        "space": hl.InputScalar(None),
    },
)
def bilateral_filter(g: Any) -> None:
    source, channel = hl.BoundaryConditions.mirror_interior(g.image), along(g.image, 2).x
    r, (weight, total) = hl.RDom([(-(g.side // 2), g.side)] * 2), hl.funcs("weight total")
    gap = hl.sum(hl.abs(source[x + i, y + j, channel, n] - source[x, y, channel, n])) / g.colour
    weight[x, y, i, j, n] = ht.math.exp(-0.5 * (gap * gap + (i * i + j * j) / (g.space * g.space)))
    total[x, y, n] = hl.sum(weight[x, y, r.x, r.y, n])
    weighted = hl.sum(weight[x, y, r.x, r.y, n] * source[x + r.x, y + r.y, c, n])
    g.out[x, y, c, n] = weighted / total[x, y, n]


@formula("a[N, P, 3], b[N, Q, 3] -> from_a[N, P], from_b[N, Q]")
def chamfer_distance(g: Any) -> None:
    squared, gaps = hl.Func("squared"), [g.a[axis, i, n] - g.b[axis, j, n] for axis in range(3)]
    squared[i, j, n] = gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2]
    g.from_a[i, n] = hl.minimum(squared[i, along(g.b, 1).x, n])
    g.from_b[j, n] = hl.minimum(squared[along(g.a, 1).x, j, n])


@formula("image[N, C, H, W], flow[N, 2, H, W] -> out[N, C, H, W]")
def forward_warp(g: Any) -> None:
    width, height = size(g.image, 0), size(g.image, 1)
    r = hl.RDom([(0, 2), (0, 2), (0, width), (0, height)])
    u, v = r.z + g.flow[r.z, r.w, 0, n], r.w + g.flow[r.z, r.w, 1, n]
    column, row = hl.i32(hl.floor(u)) + r.x, hl.i32(hl.floor(v)) + r.y
    a, b = u - hl.floor(u), v - hl.floor(v)
    share = hl.select(r.x == 0, 1 - a, a) * hl.select(r.y == 0, 1 - b, b)
    inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    g.out[x, y, c, n] = zero(g.image)
    g.out[hl.clamp(column, 0, width - 1), hl.clamp(row, 0, height - 1), c, n] += hl.select(
        inside, share * g.image[r.z, r.w, c, n], zero(g.image)
    )


@formula("h[N, D], gain[D] -> out[N, D]", {"eps": hl.InputScalar(None)})
def rms_norm(g: Any) -> None:
    r, scale = along(g.h, 0).x, hl.Func("scale")
    scale[n] = 1 / hl.sqrt(hl.sum(g.h[r, n] * g.h[r, n]) / size(g.h, 0) + g.eps)
    g.out[d, n] = g.h[d, n] * scale[n] * g.gain[d]


@formula("scores[N, D] -> out[N, D]")
def softmax(g: Any) -> None:
    r, (top, weight, total) = along(g.scores, 0).x, hl.funcs("top weight total")
    top[n] = ht.math.amax(g.scores[r, n])
    weight[d, n] = ht.math.exp(g.scores[d, n] - top[n])
    total[n] = hl.sum(weight[r, n])
    g.out[d, n] = weight[d, n] / total[n]


@formula("scores[N, D] -> out[N, D]")
def log_softmax(g: Any) -> None:
    r, (top, total) = along(g.scores, 0).x, hl.funcs("top total")
    top[n] = ht.math.amax(g.scores[r, n])
    total[n] = hl.sum(ht.math.exp(g.scores[r, n] - top[n]))
    g.out[d, n] = g.scores[d, n] - top[n] - hl.log(total[n])


@formula("a[P, 3], b[Q, 3], weights[Q] -> out[P]")
def kernel_sum(g: Any) -> None:
    r = along(g.b, 1).x
    gaps = [g.a[axis, i] - g.b[axis, r] for axis in range(3)]
    g.out[i] = hl.sum(ht.math.exp(-sum(gap * gap for gap in gaps)) * g.weights[r])


@formula("points[N, D], shift[D] -> out[N, D]")
def unit_vectors(g: Any) -> None:
    r, moved = along(g.points, 0).x, hl.Func("moved")
    moved[d, n] = g.points[d, n] + g.shift[d]
    g.out[d, n] = moved[d, n] / hl.sqrt(hl.sum(moved[r, n] * moved[r, n]))


def pyramid(levels: int) -> Any:
    """Compresses the detail at each level of a Laplacian pyramid."""

    def halved(f: Any) -> Any:
        rows, both = hl.Func(), hl.Func()
        rows[x, y, n] = (f[x, 2 * y - 1, n] + 2 * f[x, 2 * y, n] + f[x, 2 * y + 1, n]) / 4
        both[x, y, n] = (rows[2 * x - 1, y, n] + 2 * rows[2 * x, y, n] + rows[2 * x + 1, y, n]) / 4
        return both

    def doubled(f: Any) -> Any:
        rows, both = hl.Func(), hl.Func()
        rows[x, y, n] = (f[x // 2, y, n] + f[(x + 1) // 2, y, n]) / 2
        both[x, y, n] = (rows[x, y // 2, n] + rows[x, (y + 1) // 2, n]) / 2
        return both

    @formula("image[N, H, W] -> out[N, H, W]")
    def laplacian_pyramid(g: Any) -> None:
        blurred = [hl.BoundaryConditions.repeat_edge(g.image)]
        for _ in range(levels - 1):
            blurred.append(halved(blurred[-1]))
        result = blurred[-1]
        for fine, coarse in reversed(list(itertools.pairwise(blurred))):
            detail = fine[x, y, n] - doubled(coarse)[x, y, n]
            result, below = hl.Func(), doubled(result)
            result[x, y, n] = below[x, y, n] + detail / hl.sqrt(1 + detail * detail)
        g.out[x, y, n] = result[x, y, n]

    return laplacian_pyramid
