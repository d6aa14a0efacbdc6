"""Gradients at zeros, ties, NaN and empty tensors, and for what has no derivative."""

import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import n, over, results, unary, x
from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler


def test_an_unused_output_adds_nothing(device):
    @operator("a[N] -> twice[N], root[N]")
    def two_outputs(g):
        g.twice[x] = 2 * g.a[x]
        g.root[x] = hl.sqrt(g.a[x])

    a = torch.tensor([-1.0, 0.0, 4.0], device=device)
    assert gradients(lambda a: two_outputs(a)[0], a)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("through_a_stage", [False, True])
def test_a_branch_not_taken_adds_nothing(through_a_stage, device):
    def softplus(a, out):
        smooth = ht.math.log(1 + ht.math.exp(a[x]))
        if through_a_stage:
            stage = hl.Func()
            stage[x] = smooth
            smooth = stage[x]
        out[x] = hl.select(a[x] > 20, a[x], smooth)

    op, a = unary(softplus), torch.tensor([0.0, 100.0], device=device)
    assert gradients(op, a)[0].tolist() == [0.5, 1]
    assert torch.func.jvp(op, (a,), (torch.ones_like(a),))[1].tolist() == [0.5, 1]
    second = torch.func.grad(lambda a: torch.func.grad(lambda a: op(a).sum())(a).sum())
    assert second(a).tolist() == [0.25, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_power_of_zero(dtype, device):
    @operator("a[N], b[N] -> out[N]")
    def gamma(g):
        g.out[x] = hl.pow(g.a[x], g.b[x])

    bases, exponents = [0, 0, 0, 0, 0.5, -2], [2.2, 1, 0, 0.5, 2.2, 3]
    arguments = list(torch.tensor([bases, exponents], dtype=dtype, device=device))
    assert_close(results(gamma, arguments), results(torch.pow, arguments), equal_nan=True)


@pytest.mark.parametrize(("ours", "theirs"), [("maximum", "amax"), ("minimum", "amin")])
def test_ties_share_the_gradient(ours, theirs, device):
    def extreme(a, out):
        r = over(a)
        out[n] = getattr(hl, ours)(a[r, n] * a[r, n] * 0.75 + a[r, n])

    def reference(a):
        return getattr(a * a * 0.75 + a, theirs)(1)

    a = torch.randn(3, 2).repeat(1, 41).to(device)
    assert_close(results(unary(extreme, "a[N, C] -> out[N]"), [a]), results(reference, [a]))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_empty_tensors(shape, device):
    @operator("a[N, K], weights[K], bias[N] -> out[N]")
    def affine(g):
        r = over(g.a)
        g.out[n] = hl.sum(g.a[r, n] * g.weights[r]) + g.bias[n]

    arguments = [torch.randn(size).to(device) for size in (shape, shape[1], shape[0])]
    assert_close(results(affine, arguments), results(lambda a, w, b: (a * w).sum(1) + b, arguments))


def test_one_empty_output_beside_another(device):
    @operator("a[N] -> inner[N - 2], same[N]")
    def both(g):
        g.inner[x] = g.a[x] * g.a[x + 2]
        g.same[x] = g.a[x] * 3

    a = torch.randn(2).to(device)
    assert_close(results(both, [a]), results(lambda a: (a[:-2] * a[2:], a * 3), [a]))


FAST = {
    "fast_exp": (lambda v: hl.fast_exp(v), torch.exp),
    "fast_log": (lambda v: hl.fast_log(v), torch.log),
    "fast_sin": (lambda v: hl.fast_sin(v), torch.sin),
    "fast_cos": (lambda v: hl.fast_cos(v), torch.cos),
    "fast_pow": (lambda v: hl.fast_pow(v, v), lambda v: v**v),
    "fast_inverse": (lambda v: hl.fast_inverse(v), torch.reciprocal),
    "fast_inverse_sqrt": (lambda v: hl.fast_inverse_sqrt(v), torch.rsqrt),
    "hypot": (lambda v: hl.hypot(v, v * v), lambda v: v.hypot(v * v)),
    "absd": (lambda v: hl.absd(v, v * v), lambda v: (v - v * v).abs()),
    "fract": (lambda v: hl.fract(v * 3), lambda v: (v * 3).frac()),
}


def test_approximations_have_the_true_slopes(device):
    def every(a, out):
        out[x, n] = hl.mux(n, [ours(a[x]) for ours, _ in FAST.values()])

    def reference(a):
        return torch.stack([theirs(a) for _, theirs in FAST.values()])

    op, a = unary(every, f"a[N] -> out[{len(FAST)}, N]"), (torch.rand(6) + 0.6).to(device)
    assert_close(op(a), reference(a), atol=2e-3, rtol=2e-3)
    assert_close(*(torch.func.jacrev(f)(a) for f in (op, reference)), atol=2e-3, rtol=2e-3)


def test_the_backward_draws_the_same_random_numbers(device):
    def dropout(a, out):
        kept = hl.Func()
        kept[x] = hl.random_float() < 0.5
        out[x] = hl.select(kept[x], a[x], 0) * hl.random_float()

    op, a = unary(dropout), torch.ones(200, device=device)
    torch.manual_seed(1)
    result = op(a)
    assert 60 < result.count_nonzero() < 140
    hl.Func()[x] = hl.random_float()  # Moves Halide's counters on.
    torch.manual_seed(1)
    assert_close(gradients(op, a)[0], result)


def test_a_bit_trick_is_refused_by_name():
    def rough_root(a, out):
        halved = hl.Func("halved")
        halved[x] = hl.reinterpret(
            hl.Float(32), (hl.reinterpret(hl.Int(32), a[x]) >> 1) + 0x1FC00000
        )
        out[x] = halved[x] + 1

    op = unary(rough_root)
    assert op(torch.tensor([4.0])).item() == 3
    with pytest.raises(ht.BuildError, match=r"rough_root.*'halved'.*reinterpret.*backward="):
        gradients(op, torch.ones(2))


def test_bits_that_only_choose_have_a_gradient():
    def by_sign(a, out):
        out[x] = hl.select(hl.reinterpret(hl.Int(32), a[x]) < 0, 2 * a[x], 3 * a[x])

    assert gradients(unary(by_sign), torch.tensor([-0.0, 0.0, math.pi]))[0].tolist() == [2, 3, 3]


def test_a_third_derivative_of_a_scan():
    def running_product(a, out):
        r = hl.RDom([(1, a.width() - 1)]).x
        out[x] = a[x]
        out[r] *= hl.sin(out[r - 1])

    def reference(a):
        states = [a[0]]
        for value in a[1:]:
            states.append(value * states[-1].sin())
        return torch.stack(states)

    def third(function):
        for _ in range(3):
            function = torch.func.grad(lambda a, inner=function: inner(a).square().sum())
        return function

    a = torch.randn(5, dtype=torch.float64)
    assert_close(third(unary(running_product))(a), third(reference)(a))
