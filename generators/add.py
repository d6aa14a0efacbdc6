"""a + b. Like every pointwise operator, it is scheduled by codegen/pointwise.py."""

import halide as hl

import halide_torch as ht
from halide_torch._compiler.frontend.declaration import Partials

SIGNATURE = "a[...], b[...] -> out[...]"
PARTIALS = {"a": None, "b": None}


class Add:
    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.out[hl._] = self.a[hl._] + self.b[hl._]


@hl.generator(name="add_gradient")
class AddGradient:
    a = hl.InputBuffer(None, None)
    b = hl.InputBuffer(None, None)
    d_out = hl.InputBuffer(None, None)
    d_a = hl.OutputBuffer(None, None)
    d_b = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.d_a[hl._] = self.d_out[hl._]
        self.d_b[hl._] = self.d_out[hl._]


@ht.operator(SIGNATURE, backward=Partials(PARTIALS))
@hl.generator(name="add")
class add(Add):
    """Passes the upstream gradient through."""


@ht.operator(SIGNATURE, backward=Partials(PARTIALS, first_order=AddGradient))
@hl.generator(name="add_manual")
class add_manual(Add):
    """With the hand-written gradient."""


@ht.operator(SIGNATURE, backward=Partials(PARTIALS, first_order=None))
@hl.generator(name="add_derived")
class add_derived(Add):
    """With the gradient derived from the formula."""
