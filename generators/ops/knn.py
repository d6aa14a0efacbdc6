"""Each point's nearest neighbours in another set, and its squared distances to them."""

import math
from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

_BLOCK = 8


def _square(a: Array, b: Array) -> Value:
    return lang.sum((a[d] - b[d]).square() for d in lang.range(a.shape[0]))


@ht.operator(
    "x[..., P, D], y[..., Q, D], after[..., P]?:int64 -> neighbours[..., P, k]:int64",
    variants=[{"k": k} for k in (4, 8, 16)],
)
def nearest(x: Array, y: Array, after: Array | None, *, k: int = 1) -> Any:
    """The k nearest lie in the k blocks whose own nearest are the nearest, so few need sorting.

    With `after`, they are the next k past that neighbour.
    """
    Q, padded = y.shape[0], lang.pad(y, value=math.inf)
    blocks = (Q // _BLOCK + 1).clamp(min=k)

    def finite(p: Value, q: Value) -> Value:
        square = _square(x[p], padded[q])
        most = square.full_like(math.inf).nan_to_num()
        return square.where(square < most, most)

    def element(p: Value, rank: Value) -> Value:
        def key(q: Value) -> Value:
            if after is None:
                return finite(p, q)
            square, last = finite(p, q), finite(p, taken := after[p].clamp(0, Q - 1).int())
            return square.where((square > last) | ((square == last) & (q > taken)), math.inf)

        def closest(block: Value) -> Value:
            return lang.amin(key(block * _BLOCK + i) for i in lang.range(_BLOCK))

        chosen = lang.topk((closest(b) for b in lang.range(blocks)), k, largest=False)[1]
        starts = lang.topk((chosen[r].int() * _BLOCK for r in lang.range(k)), k, largest=False)[0]
        keys = (key(starts[r] + i) for r in lang.range(k) for i in lang.range(_BLOCK))
        place = lang.topk(keys, k, largest=False)[1][rank]
        return starts[(place // _BLOCK).clamp(0, k - 1)] + place % _BLOCK

    return element


@ht.operator("x[..., P, D], y[..., Q, D], neighbours[..., P, K]:int64 -> squares[..., P, K]")
def neighbour_distances(x: Array, y: Array, neighbours: Array) -> Any:
    return lambda p, k: _square(x[p], y[neighbours[p, k].clamp(0, y.shape[0] - 1)])
