"""The operators that check_handoff.cpp calls."""

import halide as hl

import halide_torch as ht


@ht.operator("x[...] -> out[...]", backward=False, dtypes=["float32"])
@hl.generator(name="square")
class square:
    x = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self):
        self.out[hl._] = self.x[hl._] * self.x[hl._]


@ht.operator("x[N] -> out[N - 1]", backward=False, dtypes=["float32"])
@hl.generator(name="steps")
class steps:
    """Two stages, with an intermediate between them."""

    x = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        i, root = hl.Var(), hl.Func("root")
        root[i] = hl.sqrt(self.x[i])
        self.out[i] = root[i + 1] - root[i]
