"""The operators that check_handoff.cpp calls."""

import halide as hl

import halide_torch as ht

i, block, thread = hl.vars("i block thread")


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
    """Two stages with an intermediate between them, which the automatic schedule would fuse."""

    x = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        self.root = hl.Func("root")
        self.root[i] = hl.sqrt(self.x[i])
        self.out[i] = self.root[i + 1] - self.root[i]

    def schedule(self):
        if not self.target().has_gpu_feature():
            return NotImplemented
        for stage in (self.root, self.out):
            stage.compute_root().gpu_tile(i, block, thread, 256, hl.TailStrategy.GuardWithIf)
