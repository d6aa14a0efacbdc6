"""Mamba's scan, over G groups of D channels with S states each."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

_INPUTS = (
    "u[N, G, D, L], delta[N, G, D, L], A[G, D, S], B[N, G, S, L], C[N, G, S, L], skip[G, D],"
    "delta_bias[G, D], z[N, G, D, L]?"
)
_OUTPUTS = "out[N, G, D, L], last_state[N, G, D, S]"


@ht.operator(f"{_INPUTS}, initial[N, G, D, S] -> {_OUTPUTS}")
def selective_scan_from(
    u: Array, delta: Array, A: Array, B: Array, C: Array, skip: Array, delta_bias: Array,
    z: Array | None, initial: Array, delta_softplus: bool,
) -> Any:  # fmt: skip
    return _scan(u, delta, A, B, C, skip, delta_bias, z, initial, delta_softplus)


@ht.operator(f"{_INPUTS} -> {_OUTPUTS}")
def selective_scan(
    u: Array, delta: Array, A: Array, B: Array, C: Array, skip: Array, delta_bias: Array,
    z: Array | None, delta_softplus: bool,
) -> Any:  # fmt: skip
    zeros = lang.array((u.shape[0], *A.shape), lambda *_: 0.0)
    return _scan(u, delta, A, B, C, skip, delta_bias, z, zeros, delta_softplus)


def _scan(*arguments: Any) -> Any:
    u, delta, A, B, C, skip, delta_bias, z, initial, delta_softplus = arguments

    def step_size(n: Value, g: Value, d: Value, t: Value) -> Value:
        biased = delta[n, g, d, t] + delta_bias[g, d]
        return biased.softplus().where(delta_softplus, biased)

    def step(before: Array, t: Value) -> Any:
        def state(n: Value, g: Value, d: Value, s: Value) -> Value:
            drive = dt[n, g, d, t] * u[n, g, d, t] * B[n, g, s, t]
            return drive + (dt[n, g, d, t] * A[g, d, s]).exp() * before[n, g, d, s]

        return (after := lang.array(initial.shape, state)), after

    def element(n: Value, g: Value, d: Value, t: Value) -> Value:
        y = lang.sum(states[t, n, g, d, s] * C[n, g, s, t] for s in lang.range(A.shape[2]))
        y += skip[g, d] * u[n, g, d, t]
        return y if z is None else y * z[n, g, d, t].silu()

    dt = lang.array(u.shape, step_size)
    last, states = lang.scan(step, initial, u.shape[3])
    return element, last
