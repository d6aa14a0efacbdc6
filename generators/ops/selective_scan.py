"""Mamba's scan, over G groups of D channels with S states each."""

from typing import Any

import halide as hl

import halide_torch as ht


def softplus(x: Any) -> Any:
    """The second term gives back what rounding `1 + small` lost."""
    small = ht.math.exp(x)
    whole = 1 + small
    return hl.select(x > 20, x, ht.math.log(whole) + (small - (whole - 1)) / whole)


@ht.operator(
    "u[N, G, D, L], delta[N, G, D, L], A[G, D, S], B[N, G, S, L], C[N, G, S, L], skip[G, D],"
    "delta_bias[G, D], z[N, G, D, L]? -> out[N, G, D, L], last_state[N, G, D, S]"
)
@hl.generator(name="selective_scan")
class SelectiveScan:
    u = hl.InputBuffer(None, 4)
    delta = hl.InputBuffer(None, 4)
    A = hl.InputBuffer(None, 3)
    B = hl.InputBuffer(None, 4)
    C = hl.InputBuffer(None, 4)
    skip = hl.InputBuffer(None, 2)
    delta_bias = hl.InputBuffer(None, 2)
    z = hl.InputBuffer(None, 4)
    delta_softplus = hl.InputScalar(hl.Bool())
    out = hl.OutputBuffer(None, 4)
    last_state = hl.OutputBuffer(None, 4)

    def generate(self) -> None:
        s, t, d, g, n = hl.vars("s t d g n")
        step, state = hl.funcs("step state")
        length = self.u.dim(0).extent()
        later, each = hl.RDom([(1, length - 1)]).x, hl.RDom([(0, self.A.dim(0).extent())]).x

        biased = self.delta[t, d, g, n] + self.delta_bias[d, g]
        step[t, d, g, n] = hl.select(self.delta_softplus, softplus(biased), biased)

        state[s, t, d, g, n] = step[t, d, g, n] * self.u[t, d, g, n] * self.B[t, s, g, n]
        decay = ht.math.exp(step[later, d, g, n] * self.A[s, d, g])
        state[s, later, d, g, n] += decay * state[s, later - 1, d, g, n]

        y = hl.sum(state[each, t, d, g, n] * self.C[t, each, g, n])
        y += self.skip[d, g] * self.u[t, d, g, n]
        if ht.math.given(self.z):
            y *= self.z[t, d, g, n] * ht.math.sigmoid(self.z[t, d, g, n])
        self.out[t, d, g, n] = y
        self.last_state[s, d, g, n] = state[s, length - 1, d, g, n]
