"""Picks, again and again, the point that is farthest from those picked so far."""

import math
from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator("points[..., D, P] -> picks[..., count]:int64")
def farthest_points(points: Array, count: int) -> Any:
    D, P = points.shape

    def step(gaps: Array, _: Value) -> Any:
        pick = lang.argmax(gaps)

        def gap(p: Value) -> Value:
            return gaps[p].minimum(
                lang.sum((points[d, p] - points[d, pick]).square() for d in lang.range(D))
            )

        return lang.array(P, gap), pick

    return lang.scan(step, lang.array(P, lambda p: math.inf), count)[1]
