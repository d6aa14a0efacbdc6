"""How a formula is spelled makes no difference to its Program."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import over, unary, x, y
from ..formulas import gradients, hl, operator, text_of

pytestmark = pytest.mark.compiler


def test_a_sum_and_an_update():
    def with_sum(a, out):
        r = over(a)
        out[x, y] = hl.sum(a[r, y] * a[r, x])

    def with_update(a, out):
        r = over(a)
        out[x, y] = ht.math.constant(0, a)
        out[x, y] += a[r, y] * a[r, x]

    first, second = (text_of(unary(f, "a[N, K] -> out[N, N]")) for f in (with_sum, with_update))
    assert first == second


def test_names_and_earlier_definitions():
    def named(label):
        def body(a, out):
            hl.Func(), hl.Var(), hl.RDom([(0, 1)])
            f, i = hl.Func(label), hl.Var(label + "_index")
            f[i] = hl.sin(a[i])
            out[x] = f[x] * f[a.width() - 1 - x]

        return unary(body)

    assert text_of(named("max")) == text_of(named("waves"))
    a = torch.randn(5)
    assert_close(named("max")(a), a.sin() * a.sin().flip(0))


def test_functions_imported_by_name():
    from halide import abs, clamp, erf, max, min

    @operator("a[N] -> out[5, N]")
    def kinks(g):
        a = g.a[x]
        g.out[x, y] = hl.mux(y, [abs(a), max(a, 0), erf(a), clamp(a, 0, 1), max(min(a, 1), 0)])

    # At its limits, a clamp passes the gradient on, where max and min do not.
    slopes = torch.func.jacrev(kinks)(torch.tensor([0.0, 1.0])).sum(2)
    of_erf = [2 / math.sqrt(math.pi), 2 / math.sqrt(math.pi) / math.e]
    assert_close(slopes, torch.tensor([[0, 1], [0, 1], of_erf, [1, 1], [0, 0]]))


@pytest.mark.parametrize("schedule", [None, "manual"])
def test_a_tuple_imported_by_name(schedule):
    from halide import Tuple

    @operator("a[N] -> out[N]", schedule=schedule)
    def fibonacci(g):
        f, r = hl.Func(), hl.RDom([(0, 5)])
        f[x] = Tuple([g.a[x], g.a[x]])
        f[x] = Tuple([f[x][1] + 0 * r.x, f[x][0] + f[x][1]])
        g.out[x] = f[x][1]

    assert fibonacci(torch.ones(1)).item() == 13
    assert gradients(fibonacci, torch.ones(1))[0].item() == 13


def test_a_numpy_number():
    @operator("a[N] -> out[N]")
    def scaled(g):
        g.out[x] = g.a[x] * hl.Expr(np.float32(2.75))

    assert scaled(torch.tensor([4.0])).item() == 11


def test_a_generator_that_branches_on_its_type():
    @operator("a[N] -> out[N]")
    def branching(g):
        g.out[x] = g.a[x] * g.a.type().bits()

    for dtype in (torch.float32, torch.float64):
        assert gradients(branching, torch.ones(1, dtype=dtype))[0].item() == dtype.itemsize * 8


def test_a_requirement_is_kept():
    @operator("a[N] -> out[N]")
    def even(g):
        g.add_requirement(g.a.width() % 2 == 0, "the size must be even, not", g.a.width())
        g.out[x] = g.a[x]

    assert even(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="must be even, not 3"):
        even(torch.ones(3))
