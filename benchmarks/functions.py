"""Formulas of the `scheduler` suite as functions, forward and backward, against their generators.

`python -m benchmarks.functions [NAME ...]` runs the formulas whose names start so.
"""

import sys
from functools import partial
from typing import Any

import torch

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

from .formula_cases import CASES
from .race import print_table, race
from .scheduler import check_agreement, stepper


@ht.operator("decay[..., T, D], drive[..., T, D] -> h[..., T, D]")
def linear_recurrence(decay: Array, drive: Array) -> Any:
    T, D = drive.shape

    def step(h: Array, t: Value) -> Any:
        new = lang.array(D, lambda d: decay[t, d] * h[d] + drive[t, d])
        return new, new

    return lang.scan(step, lang.array(D, lambda d: 0.0), T)[1]


@ht.operator(
    "u[..., T, D], dt[..., T, D], A[D, S], B[..., T, S], C[..., T, S], skip[D] -> out[..., T, D]"
)
def selective_scan(u: Array, dt: Array, A: Array, B: Array, C: Array, skip: Array) -> Any:
    T, (D, S) = u.shape[0], A.shape

    def step(h: Array, t: Value) -> Any:
        def state(d: Value, s: Value) -> Value:
            return (dt[t, d] * A[d, s]).exp() * h[d, s] + dt[t, d] * u[t, d] * B[t, s]

        def output(d: Value) -> Value:
            return lang.sum(new[d, s] * C[t, s] for s in lang.range(S)) + skip[d] * u[t, d]

        new = lang.array((D, S), state)
        return new, lang.array(D, output)

    return lang.scan(step, lang.array((D, S), lambda d, s: 0.0), T)[1]


@ht.operator("first[..., C, H, W], second[..., C, H, W] -> out[..., 9, 9, H, W]")
def correlation(first: Array, second: Array) -> Any:
    C, padded = first.shape[0], lang.pad(second)
    return lambda j, i, y, x: lang.sum(
        first[c, y, x] * padded[c, y + j - 4, x + i - 4] for c in lang.range(C)
    )


@ht.operator("a[..., P, 3], b[..., Q, 3] -> from_a[..., P], from_b[..., Q]")
def chamfer_distance(a: Array, b: Array) -> Any:
    P, Q = a.shape[0], b.shape[0]
    square = lang.array((Q, P), lambda j, i: sum((a[i, c] - b[j, c]) ** 2 for c in range(3)))
    return lambda i: lang.amin(square[:, i]), lambda j: lang.amin(square[j])


@ht.operator("image[..., H, W], taps[4, 4] -> out[..., H // 2, W // 2]")
def downsample(image: Array, taps: Array) -> Any:
    padded = lang.pad(image)
    return lambda y, x: lang.sum(
        padded[2 * y + j - 1, 2 * x + i - 1] * taps[3 - j, 3 - i]
        for j in lang.range(4)
        for i in lang.range(4)
    )


@ht.operator("image[..., C, H, W], flow[..., 2, H, W] -> out[..., C, H, W]")
def forward_warp(image: Array, flow: Array) -> Any:
    C, H, W = image.shape

    def entry(c: Value, y: Value, x: Value, down: Value, right: Value) -> Any:
        u, v = x + flow[0, y, x], y + flow[1, y, x]
        column, row = u.floor().long() + right, v.floor().long() + down
        a, b = u - u.floor(), v - v.floor()
        share = torch.where(right == 0, 1 - a, a) * torch.where(down == 0, 1 - b, b)
        inside = (column >= 0) & (column < W) & (row >= 0) & (row < H)
        place = c, row.clamp(0, H - 1), column.clamp(0, W - 1)
        return place, torch.where(inside, share * image[c, y, x], 0)

    entries = (
        entry(c, y, x, down, right)
        for c in lang.range(C)
        for y in lang.range(H)
        for x in lang.range(W)
        for down in lang.range(2)
        for right in lang.range(2)
    )
    return lang.scatter((C, H, W), entries)


@ht.operator("h[..., D], gain[D] -> out[..., D]")
def rms_norm(h: Array, gain: Array, eps: float) -> Any:
    (D,) = h.shape
    scale = torch.rsqrt(lang.sum(h[d] ** 2 for d in lang.range(D)) / D + eps)
    return lambda d: h[d] * scale * gain[d]


@ht.operator("scores[..., D] -> out[..., D]")
def softmax(scores: Array) -> Any:
    top = lang.amax(scores).detach()
    weight = lang.array(scores.shape, lambda d: (scores[d] - top).exp())
    return lambda d: weight[d] / lang.sum(weight)


FUNCTIONS: dict[str, Any] = {
    "linear recurrence": linear_recurrence,
    "selective scan": selective_scan,
    "correlation": correlation,
    "chamfer distance": chamfer_distance,
    "downsampling by 2": downsample,
    "forward warping": forward_warp,
    "RMS norm": rms_norm,
    "softmax": softmax,
}


def row(name: str) -> list[str]:
    case, function = CASES[name], FUNCTIONS[name]
    step = stepper(case, case.arguments())
    check_agreement(step(function), step(case.op))
    ours, theirs = race({"f": partial(step, function), "g": partial(step, case.op)}, 2).values()
    times = (f"{seconds * 1e3:.1f}" for seconds in (ours, theirs))
    return [f"{name}, {case.shape}", *times, f"{ours / theirs:.2f}"]


def main(*names: str) -> None:
    print_table(
        "A function against a generator",
        ["Formula", "function (ms)", "generator (ms)", "ratio"],
        (row(name) for name in FUNCTIONS if name.startswith(names or "")),
    )


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
