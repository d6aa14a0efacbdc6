"""Mamba-2's scan, over G groups of H heads. Within a chunk of time it is a product of matrices."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value


@ht.operator(
    "x[..., T, H, P], dt[..., T, H], A[..., H], B[..., T, N], C[..., T, N], skip[..., H, P],"
    "dt_bias[..., H], initial[..., H, P, N], sequence[..., T]:int32, z[..., T, H, P]?"
    " -> out[..., T, H, P], last[..., H, P, N]",
    variants=[{"chunk": 1}],
)
def mamba2_scan(
    x: Array, dt: Array, A: Array, B: Array, C: Array, skip: Array, dt_bias: Array, initial: Array,
    sequence: Array, z: Array | None, softplus: bool, least: float, most: float, *, chunk: int = 32,
) -> Any:  # fmt: skip
    (T, H, P), N, Q = x.shape, B.shape[1], chunk
    chunks, ids, steps = (T + Q - 1) // Q, lang.pad(sequence, "replicate"), lang.range(Q)

    def step_size(h: Value, t: Value) -> Value:
        biased = dt[t, h] + dt_bias[h]
        return biased.softplus().where(softplus, biased).clamp(least, most)

    delta = lang.pad(lang.array((H, T), step_size))
    b = lang.array((chunks, Q, N), lambda k, i, n: lang.pad(B)[k * Q + i, n])
    c = lang.array((chunks, Q, N), lambda k, i, n: lang.pad(C)[k * Q + i, n])
    drive = lang.array(
        (chunks, H, Q, P), lambda k, h, i, p: delta[h, k * Q + i] * lang.pad(x)[k * Q + i, h, p]
    )
    logs = lang.array(
        (chunks, H, Q),
        lambda k, h, i: A[h] * lang.sum(delta[h, k * Q + j].where(j <= i, 0) for j in steps),
    )

    def decay(k: Value, h: Value, i: Value, j: Value | None = None) -> Value:
        """From after step j of a chunk, or from its start, to after its step i."""
        if j is None:
            return logs[k, h, i].exp().where(ids[k * Q + i] == ids[k * Q - 1], 0)
        return (
            (logs[k, h, i] - logs[k, h, j])
            .exp()
            .where((ids[k * Q + i] == ids[k * Q + j]) & (j <= i), 0)
        )

    late = lang.array(
        (chunks, H, Q, P), lambda k, h, j, p: drive[k, h, j, p] * decay(k, h, Q - 1, j)
    )
    added = lang.array(
        (chunks, H, P, N), lambda k, h, p, n: lang.sum(late[k, h, j, p] * b[k, j, n] for j in steps)
    )

    def step(state: Array, k: Value) -> Any:
        return lang.array(
            (H, P, N), lambda h, p, n: state[h, p, n] * decay(k, h, Q - 1) + added[k, h, p, n]
        ), state

    last, starts = lang.scan(step, initial, chunks)
    scores = lang.array(
        (chunks, Q, Q), lambda k, i, j: lang.sum(c[k, i, n] * b[k, j, n] for n in lang.range(N))
    )
    weights = lang.array((chunks, H, Q, Q), lambda k, h, i, j: scores[k, i, j] * decay(k, h, i, j))

    def in_a_chunk(k: Value, h: Value, i: Value, p: Value) -> Value:
        carried = lang.sum(c[k, i, n] * starts[k, h, p, n] for n in lang.range(N))
        return carried * decay(k, h, i) + lang.sum(
            weights[k, h, i, j] * drive[k, h, j, p] for j in steps
        )

    y = lang.array((chunks, H, Q, P), in_a_chunk)

    def element(t: Value, h: Value, p: Value) -> Value:
        total = y[t // Q, h, t % Q, p] + skip[h, p] * x[t, h, p]
        return total if z is None else total * z[t, h, p].silu()

    return element, last
