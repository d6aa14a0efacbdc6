"""Each point's least squared distance to the other set."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator("x[N, P, K], y[N, Q, K] -> from_x[N, P], from_y[N, Q]")
def chamfer_distance(x: Array, y: Array) -> Any:
    (_, P, K), Q = x.shape, y.shape[1]

    def square(n: Value, p: Value, q: Value) -> Value:
        return lang.sum((x[n, p, k] - y[n, q, k]).square() for k in lang.range(K))

    return (
        lambda n, p: lang.amin(square(n, p, q) for q in lang.range(Q)),
        lambda n, q: lang.amin(square(n, p, q) for p in lang.range(P)),
    )
