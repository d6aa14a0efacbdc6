"""The gated delta rule for one head. Within a chunk of time it is a product of matrices."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator(
    "q[..., T, K], k[..., T, K], v[..., T, V], gate[..., T, R], rate[..., T], initial[..., K, V],"
    "sequence[..., T]:int32 -> out[..., T, V], last[..., K, V]",
    variants=[{"chunk": 1}, {"per_channel": True}, {"chunk": 1, "per_channel": True}],
)
def gated_delta_rule(
    q: Array, k: Array, v: Array, gate: Array, rate: Array, initial: Array, sequence: Array,
    scale: float, normalized: bool, *, chunk: int = 16, per_channel: bool = False,
) -> Any:  # fmt: skip
    (T, K), V, Q = k.shape, v.shape[1], chunk
    chunks, ids, steps, keys = (
        (T + Q - 1) // Q,
        lang.pad(sequence, "replicate"),
        lang.range(Q),
        lang.range(K),
    )

    def unit(a: Array) -> Any:
        size = lang.array(
            T,
            lambda t: (
                (lang.sum(a[t, d] * a[t, d] for d in keys) + 1e-6).rsqrt().where(normalized, 1)
            ),
        )
        return lang.pad(lang.array((T, K), lambda t, d: a[t, d] * size[t]))

    qs, ks, vs, rates, gates = unit(q), unit(k), lang.pad(v), lang.pad(rate), lang.pad(gate)

    def step(memory: Array, c: Value) -> Any:
        t = c * Q
        query = lang.array((Q, K), lambda i, d: qs[t + i, d])
        key = lang.array((Q, K), lambda i, d: ks[t + i, d])
        logs = lang.array(
            (Q, K if per_channel else 1),
            lambda i, d: lang.sum(gates[t + j, d].where(j <= i, 0) for j in steps),
        )

        def decay(d: Value, i: Value, j: Value | None = None) -> Value:
            d = d if per_channel else 0
            if j is None:
                return logs[i, d].exp().where(ids[t + i] == ids[t - 1], 0)
            return (logs[i, d] - logs[j, d]).exp().where((ids[t + i] == ids[t + j]) & (j <= i), 0)

        def pairs(a: Array) -> Any:
            if per_channel:
                return lang.array(
                    (Q, Q),
                    lambda i, j: lang.sum(a[i, d] * key[j, d] * decay(d, i, j) for d in keys),
                )
            return lang.array(
                (Q, Q), lambda i, j: lang.sum(a[i, d] * key[j, d] for d in keys) * decay(0, i, j)
            )

        def recalled(a: Array) -> Any:
            return _product(lang.array((Q, K), lambda i, d: a[i, d] * decay(d, i)), memory)

        old, overlaps = recalled(key), pairs(key)
        errors = lang.array((Q, V), lambda i, e: rates[t + i] * (vs[t + i, e] - old[i, e]))
        changes = _product(
            _inverse(lang.array((Q, Q), lambda i, j: rates[t + i] * overlaps[i, j]), Q), errors
        )
        added = _product(lang.array((K, Q), lambda d, j: key[j, d] * decay(d, Q - 1, j)), changes)
        far, near = recalled(query), _product(pairs(query), changes)
        memory = lang.array((K, V), lambda d, e: memory[d, e] * decay(d, Q - 1) + added[d, e])
        return memory, lang.array((Q, V), lambda i, e: scale * (far[i, e] + near[i, e]))

    last, out = lang.scan(step, initial, chunks)
    return lambda t, e: out[t // Q, t % Q, e], last


def _product(a: Array, b: Array) -> Any:
    inner = lang.range(b.shape[0])
    return lang.array(
        (a.shape[0], b.shape[1]), lambda i, j: lang.sum(a[i, m] * b[m, j] for m in inner)
    )


def _inverse(a: Array, size: int) -> Any:
    """Of the identity plus what lies below the diagonal, in blocks that double."""

    def corners(block: int) -> Any:
        return lang.array(
            a.shape,
            lambda i, j: a[i, j].where((i // block == j // block + 1) & (i // block % 2 == 1), 0),
        )

    def less(whole: Array, part: Array) -> Any:
        return lang.array(a.shape, lambda i, j: whole[i, j] - part[i, j])

    inverse = less(
        lang.array(a.shape, lambda i, j: a[i, j].ones_like().where(i == j, 0)), corners(1)
    )
    for level in range(1, size.bit_length() - 1):
        inverse = less(inverse, _product(inverse, _product(corners(1 << level), inverse)))
    return inverse
