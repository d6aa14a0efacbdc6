"""A gradient's steps, counted in its Program, are a small multiple of its formula's."""

import pytest
import torch
from torch.testing import assert_close

from halide_torch._compiler.ir.costs import steps
from halide_torch._compiler.ir.estimates import Estimates

from ..formulas import gradients, hl, operator, program_of

pytestmark = pytest.mark.compiler

x = hl.Var("x")


def computed_past_the_edge(g):
    sines = hl.Func()
    sines[x] = hl.sin(hl.BoundaryConditions.repeat_edge(g.a)[x])
    return sines[x * x]


READS = {
    "remainder": (lambda g: g.a[x % 100], lambda a, i, k: a[i % 100]),
    "remainder by an int": (lambda g: g.a[x % g.k], lambda a, i, k: a[i % k]),
    "quotient by an int": (lambda g: g.a[x // hl.max(g.k, 1)], lambda a, i, k: a[i // k]),
    "large quotient": (lambda g: g.a[x // 5000], lambda a, i, k: a[i // 5000]),
    "clamped square": (
        lambda g: g.a[hl.clamp(x * x // 4, 0, g.a.width() - 1)],
        lambda a, i, k: a[(i * i // 4).clamp(max=len(a) - 1)],
    ),
    "computed past the edge": (
        computed_past_the_edge,
        lambda a, i, k: a[(i * i).clamp(max=len(a) - 1)].sin(),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_gradient_is_linear_if_its_formula_is(name):
    ours, theirs = READS[name]

    @operator("a[N] -> out[N]", scalars={"k": hl.InputScalar(hl.Int(32))})
    def product(g):
        g.out[x] = g.a[x] * ours(g)

    sizes = Estimates({"N": 10**6, "k": 1000})
    stages = program_of(product, (1,)).every_stage()
    work = sum(sizes.points(s.box) + (steps(s, sizes) if s.update else 0) for s in stages)
    assert work < 20 * 10**6
    a, i = torch.randn(50_001, dtype=torch.float64), torch.arange(50_001)
    expected = gradients(lambda a: a * theirs(a, i, 1000), a)
    assert_close(gradients(lambda a: product(a, 1000), a), expected)


@pytest.mark.parametrize("shape", [(17, 256), (2, 1100)])
def test_a_window_whose_length_is_an_argument(shape, device):
    @operator("a[H, W] -> out[H, W - k + 1]", scalars={"k": hl.InputScalar(hl.Int(32))})
    def sliding(g):
        value = g.a[x + hl.RDom([(0, g.k)]).x, hl._]
        g.out[x, hl._] = hl.maximum(value) + hl.sqrt(hl.sum(value * value))

    def reference(a):
        return a.unfold(1, 100, 1).amax(2) + a.unfold(1, 100, 1).norm(dim=2)

    a = torch.randn(shape, dtype=torch.float64)
    found = gradients(lambda a: sliding(a, 100), a.to(device))
    assert_close(found, gradients(reference, a), check_device=False)
