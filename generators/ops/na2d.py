"""Attention to a window of neighbours, which keeps its size at the borders."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator("q[N, X, Y, H, D], k[N, X, Y, H, D], v[N, X, Y, H, V] -> out[N, X, Y, H, V]")
def na2d(q: Array, k: Array, v: Array, rows: int, columns: int, scale: float) -> Any:
    N, X, Y, H, D = q.shape

    def near(source: Array, n: Value, x: Value, y: Value, h: Value, i: Value, j: Value) -> Any:
        top, left = (x - rows // 2).clamp(0, X - rows), (y - columns // 2).clamp(0, Y - columns)
        return source[n, top + i, left + j, h]

    def score(n: Value, x: Value, y: Value, h: Value, i: Value, j: Value) -> Value:
        key = near(k, n, x, y, h, i, j)
        return scale * lang.sum(q[n, x, y, h, d] * key[d] for d in lang.range(D))

    scores = lang.array((N, X, Y, H, rows, columns), score)

    def weight(*index: Value) -> Value:
        window = scores[index[:4]]
        total = lang.logsumexp(window[i, j] for i in lang.range(rows) for j in lang.range(columns))
        return (scores[index] - total).exp()

    weights = lang.array(scores.shape, weight)
    return lambda n, x, y, h, d: lang.sum(
        weights[n, x, y, h, i, j] * near(v, n, x, y, h, i, j)[d]
        for i in lang.range(rows)
        for j in lang.range(columns)
    )
