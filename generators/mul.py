"""a * b. Like every pointwise operator, it is scheduled by codegen/pointwise.py."""

import halide as hl

import halide_torch as ht
from halide_torch._compiler.frontend.declaration import Partials


@ht.operator("a[...], b[...] -> out[...]", backward=Partials({"a": "b", "b": "a"}))
@hl.generator(name="mul")
class mul:
    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.out[hl._] = self.a[hl._] * self.b[hl._]
