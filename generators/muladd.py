"""a * b + c. Like every pointwise operator, it is scheduled by codegen/pointwise.py."""

import halide as hl

import halide_torch as ht
from halide_torch._compiler.frontend.declaration import Partials

SIGNATURE = "a[...], b[...], c[...] -> out[...]"
PARTIALS = {"a": "b", "b": "a", "c": None}


class MulAdd:
    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    c = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.out[hl._] = self.a[hl._] * self.b[hl._] + self.c[hl._]


@hl.generator(name="muladd_gradient")
class MulAddGradient:
    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    c = hl.InputBuffer(None, None)
    d_out = hl.InputBuffer(None, None)
    d_a = hl.OutputBuffer(None, None)
    d_b = hl.OutputBuffer(None, None)
    d_c = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.d_a[hl._] = self.d_out[hl._] * self.b[hl._]
        self.d_b[hl._] = self.d_out[hl._] * self.a[hl._]
        self.d_c[hl._] = self.d_out[hl._]


@ht.operator("a[...], b[...] -> out[...]", backward=Partials(PARTIALS))
@hl.generator(name="muladd")
class muladd:
    """With a number for c."""

    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    c = hl.InputScalar(None)
    out = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.out[hl._] = self.a[hl._] * self.b[hl._] + self.c


@ht.operator(SIGNATURE, backward=Partials(PARTIALS))
@hl.generator(name="muladd_Tensor")
class muladd_tensor(MulAdd):
    """Its gradients run on mul's kernels."""

    _overload = "Tensor"


@ht.operator(SIGNATURE, backward=Partials(PARTIALS, first_order=MulAddGradient))
@hl.generator(name="muladd_manual")
class muladd_manual(MulAdd):
    """With the hand-written gradient."""


@ht.operator(SIGNATURE, backward=Partials(PARTIALS, first_order=None))
@hl.generator(name="muladd_derived")
class muladd_derived(MulAdd):
    """With the gradient derived from the formula."""
