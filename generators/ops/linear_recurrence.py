"""h[t] = a[t] * h[t - 1] + b[t], along the middle dimension."""

import halide as hl

import halide_torch as ht


@ht.operator("a[N, T, D], b[N, T, D], initial[N, D]? -> h[N, T, D]", variants=[{"reverse": True}])
@hl.generator(name="linear_recurrence")
class LinearRecurrence:
    reverse = hl.GeneratorParam(False)
    a = hl.InputBuffer(None, 3)
    b = hl.InputBuffer(None, 3)
    initial = hl.InputBuffer(None, 2)
    h = hl.OutputBuffer(None, 3)

    def generate(self) -> None:
        d, t, n = hl.vars("d t n")
        last = self.a.dim(1).extent() - 1
        step = hl.RDom([(1, last)]).x
        first, now, before = (
            (last, last - step, last - step + 1) if self.reverse else (0, step, step - 1)
        )

        start = self.b[d, t, n]
        if ht.math.given(self.initial):
            start = hl.select(t == first, self.a[d, t, n] * self.initial[d, n] + start, start)
        self.h[d, t, n] = start
        self.h[d, now, n] += self.a[d, now, n] * self.h[d, before, n]
