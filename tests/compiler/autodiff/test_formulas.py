"""Programs that people write, against finite differences, to second order."""

import pytest
import torch

import halide_torch as ht

from ...zoo import over, x, y
from ..formulas import gradients, hl, operator

formulas = pytest.importorskip("benchmarks.formulas")
pytestmark = pytest.mark.compiler


@operator("lower[N, N], b[N] -> out[N]")
def triangular_solve(g):
    r = hl.RDom([(0, g.b.width())] * 2)
    r.where(r.x < r.y)
    g.out[x] = g.b[x]
    g.out[r.y] -= g.lower[r.x, r.y] * g.out[r.x]


@operator("cost[H, W] -> out[H, W]")
def time_warping(g):
    best, r = hl.Func(), hl.RDom([(0, g.cost.width()), (0, g.cost.height())])
    best[x, y] = ht.math.constant(1e3, g.cost)
    best[-1, -1] = ht.math.constant(0, g.cost)
    before = hl.min(best[r.x - 1, r.y], best[r.x, r.y - 1], best[r.x - 1, r.y - 1])
    best[r.x, r.y] = g.cost[r.x, r.y] + before
    g.out[x, y] = best[x, y]


@operator("a[N] -> mean[], spread[]")
def welford(g):
    state, value, zero = hl.Func(), g.a[over(g.a)], ht.math.constant(0, g.a)
    state[()] = (zero, zero, 0)
    mean, spread, count = (state[()][index] for index in range(3))
    moved = mean + (value - mean) / (count + 1)
    state[()] = (moved, spread + (value - mean) * (value - moved), count + 1)
    g.mean[()], g.spread[()] = state[()][0], state[()][1]


@operator("a[...] -> out[...]")
def newtons_root(g):
    root, square = hl.Func(), g.a[hl._] * g.a[hl._] + 1
    root[hl._] = square
    root[hl._] = (root[hl._] + square / root[hl._]) / 2 + 0 * hl.RDom([(0, 6)]).x
    g.out[hl._] = root[hl._]


@operator("a[N] -> out[N]")
def bit_indexed(g):
    g.out[x] = g.a[hl.clamp(x ^ 1, 0, g.a.width() - 1)] * g.a[x >> 1]


def normal(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def attention_arguments():
    value, places, weights = normal((1, 16, 2, 2), (1, 3, 2, 2, 2, 2), (1, 3, 2, 2, 2))
    return [value, torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12]), places.sigmoid(), weights]


def scan_arguments():
    return [t / 2 for t in normal((2, 4, 3), (2, 4, 3), (3, 2), (2, 4, 2), (2, 4, 2), (3,))]


CASES = {
    triangular_solve: lambda: normal((4, 4), (4,)),
    time_warping: lambda: normal((3, 4)),
    welford: lambda: normal((5,)),
    newtons_root: lambda: normal((2, 3)),
    bit_indexed: lambda: normal((5,)),
    formulas.selective_scan: scan_arguments,
    formulas.deformable_attention: attention_arguments,
    formulas.upsample: lambda: normal((1, 2, 3, 4), (4, 4)),
    formulas.chamfer_distance: lambda: normal((2, 5, 3), (2, 4, 3)),
    formulas.forward_warp: lambda: normal((1, 2, 4, 5), (1, 2, 4, 5)),
}


@pytest.mark.parametrize("op", CASES, ids=lambda op: op.__name__)
def test_derivatives(op, device):
    leaves = [t.to(device).requires_grad_(t.is_floating_point()) for t in CASES[op]()]
    on_cpu = device == "cpu"
    options = {"fast_mode": True, "nondet_tol": 0 if on_cpu else 1e-9}
    assert torch.autograd.gradcheck(op, leaves, **options)
    if on_cpu:
        assert torch.autograd.gradgradcheck(op, leaves, **options)


def test_a_requirement_on_a_value():
    @operator("a[N] -> out[N]")
    def checked(g):
        g.out[x] = hl.require(g.a[x] < 100, g.a[x] * g.a[x], hl.Expr("too large"))

    assert gradients(checked, torch.tensor([3.0]))[0].item() == 6
    with pytest.raises(RuntimeError, match="too large"):
        checked(torch.tensor([1.0, 200.0]))
