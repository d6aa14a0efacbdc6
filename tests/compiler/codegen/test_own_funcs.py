"""A hand-written schedule keeps its loops, and every bound that its formula has."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...guard_pages import guarded
from ..formulas import hl, operator
from .test_float_math import scheduled, x

pytestmark = pytest.mark.compiler

LOOKUPS = {
    "of_abs": (lambda g, p: g.table[hl.clamp(hl.i32(hl.abs(p)), 0, 15)], lambda p: p.abs()),
    "of_a_clamp": (lambda g, p: g.table[hl.i32(hl.clamp(p, 0, 15))], lambda p: p),
    "min_of_max": (lambda g, p: g.table[hl.min(hl.max(hl.i32(p * p), 0), 15)], lambda p: p * p),
    "promised": (lambda g, p: g.table[hl.unsafe_promise_clamped(hl.i32(p), 0, 15)], lambda p: p),
    "past_an_edge": (
        lambda g, p: hl.BoundaryConditions.repeat_edge(g.table)[hl.i32(hl.abs(p))],
        lambda p: p.abs(),
    ),
}


def test_no_value_reads_outside(device):
    outputs = ", ".join(f"{name}[N]" for name in LOOKUPS)

    @operator(f"table[16], p[N] -> {outputs}", schedule="manual")
    def lookups(g):
        for name, (ours, _) in LOOKUPS.items():
            getattr(g, name)[x] = ours(g, g.p[x])
        scheduled(g, [getattr(g, name) for name in LOOKUPS])

    p = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -3e9, 2.5, -3, 1e30, 15, 0])
    for at_the_end in (False, True):
        found = lookups(guarded(torch.arange(16.0).to(device), at_the_end), p.to(device))
        expected = [place(p).nan_to_num(0).clamp(0, 15).floor() for _, place in LOOKUPS.values()]
        assert_close(list(found), expected, check_device=False)


def test_tables_tuples_clones_and_specializations_survive():
    @operator("a[N] -> out[N]", schedule="manual")
    def everything(g):
        pair, twice = hl.Func("pair"), hl.Func("twice")
        table = hl.Buffer(np.float32([1, 2, 3]))
        pair[x] = (hl.max(g.a[x], 0), table[hl.clamp(hl.i32(g.a[x]), 0, 2)])
        twice[x] = hl.min(pair[x][0], 5) * 2
        g.out[x] = hl.max(twice[x], pair[x][1])
        pair.clone_in(twice).compute_root()
        twice.in_(g.out).compute_root()
        g.out.specialize(g.a.width() > 8).vectorize(x, 8)

    for a in torch.tensor([math.nan, -1, 0.25, 1.25, 7]), torch.tensor([math.nan, 1e30] * 5):
        entries = a.nan_to_num(0).clamp(0, 2).floor() + 1
        assert_close(everything(a), (a.clamp(0, 5) * 2).maximum(entries), equal_nan=True)


def test_an_index_from_a_float_keeps_its_tight_bounds():
    @operator("a[N] -> out[N]", scalars={"scale": hl.InputScalar(None)}, schedule="manual")
    def zoomed(g):
        squares = hl.Func("squares")
        squares[x] = g.a[x] * g.a[x]
        g.out[x] = squares[hl.i32(x * g.scale)]
        squares.compute_at(g.out, x)

    a = torch.arange(9.0)
    assert zoomed(a, 0.5).tolist() == [0, 0, 1, 1, 4, 4, 9, 9, 16]
    with pytest.raises(RuntimeError, match="a is accessed at"):
        zoomed(a, 1e30)


def test_calls_that_its_loops_cannot_compute_are_still_right():
    @operator("a[N] -> shuffled[N], total[]", schedule="manual")
    def long(g):
        g.shuffled[x] = g.a[(x * 7919) % g.a.width()]
        g.total[()] = hl.cast(g.a.type(), hl.sum(hl.RDom([(0, g.a.width())]).x))
        scheduled(g, [g.shuffled])

    for size in (11, 1_000_003):
        i = torch.arange(size)
        shuffled, total = long(guarded(i.float(), False))
        assert torch.equal(shuffled.long(), i * 7919 % size)
        assert total.item() == pytest.approx(size * (size - 1) / 2)


def test_an_index_with_no_bound_is_refused_by_name():
    @operator("table[16], p[N] -> out[N]", schedule="manual")
    def unbounded(g):
        g.out[x] = g.table[hl.i32(g.p[x])]

    with pytest.raises(ht.BuildError, match=r"'table' at cast:int32\(p\[x\]\).*hl\.clamp"):
        unbounded(torch.ones(16), torch.ones(3))


@pytest.mark.cuda
def test_one_number_that_makes_a_stage_needless_is_never_read_on_the_host():
    def with_stage(use):
        @operator("a[N], flag[] -> out[N]", schedule="manual", backward=False)
        def flagged(g):
            doubled = hl.Func("doubled")
            doubled[x] = g.a[x] * 2
            stages = [doubled.compute_root(), g.out, *use(g, doubled)]
            for stage in stages * g.target().has_gpu_feature():
                stage.gpu_tile(x, hl.Var(), hl.Var(), 32, hl.TailStrategy.GuardWithIf)

        return flagged

    def by_select(g, doubled):
        g.out[x] = hl.select(g.flag[()] > 0, doubled[x], g.a[x])
        return []

    def by_where(g, doubled):
        r = hl.RDom([(0, 2)])
        r.where(g.flag[()] > 0)
        g.out[x] = g.a[x]
        g.out[x] += doubled[x] * r.x
        return [g.out.update()]

    a, flag = torch.arange(3.0).cuda(), torch.ones(()).cuda()
    assert with_stage(by_select)(a, flag).tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="would read 'flag' on the host"):
        with_stage(by_where)(a, flag)
