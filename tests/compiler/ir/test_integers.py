"""Arithmetic on indices, sizes and int arguments has its true value, past 32 bits too."""

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...guard_pages import guarded
from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler

x, y = hl.vars("x y")
INT, LONG = hl.Int(32), hl.Int(64)


def test_a_resampler_at_every_size_in_turn():
    @operator("a[N], like[M] -> out[M]")
    def nearest(g):
        g.out[x] = g.a[x * g.a.width() // g.like.width()]

    for old, new in [(5, 7), (11025, 12000), (22050, 24000), (441_000, 480_000)]:
        a, places = guarded(torch.arange(old).float(), False), torch.arange(new) * old // new
        assert torch.equal(nearest(a, torch.zeros(new)), places.float())
    (slopes,) = gradients(lambda a: nearest(a, torch.zeros(new)), a)
    assert torch.equal(slopes, places.bincount(minlength=old).float())


def test_values_from_sizes_and_indices():
    @operator("a[N], b[M] -> mean[], weighted[], cubes[N], far[N], odd[N]", {"odd": LONG})
    def large(g):
        n, r = g.a.width(), hl.RDom([(0, g.a.width())]).x
        g.mean[()] = hl.sum(g.a[r]) / (n * g.b.width())
        g.weighted[()] = hl.sum(g.a[r] * r) / hl.sum(r)
        g.cubes[x] = hl.cast(g.a.type(), x * x * x * x * x)
        g.far[x] = hl.select(x * n > 3 * n * n // 4, hl.cast(g.a.type(), hl.abs(x * n - n * n)), 0)
        g.odd[x] = hl.i64((x * x * x * x * x + 7) % n)

    n = 100_003
    mean, weighted, cubes, far, odd = large(*torch.ones(2, n, dtype=torch.float64))
    i = torch.arange(n)
    assert_close((mean.item(), weighted.item()), (1 / n, 1.0))
    assert_close(cubes, i.double() ** 5)
    assert torch.equal(far, torch.where(i * n > 3 * n * n // 4, n * n - i * n, 0).double())
    assert odd.tolist() == [(j**5 + 7) % n for j in range(n)]


@pytest.mark.parametrize("type_", [INT, LONG], ids=str)
def test_an_int_argument_that_grows_under_one_plan(type_, device):
    @operator("a[N] -> out[N]", scalars={"k": hl.InputScalar(type_)})
    def strided(g):
        g.out[x] = g.a[hl.i32((x * g.k + g.k) % g.a.width())]

    a = torch.arange(101.0)
    for k in (3, 3, 2**31 - 1, -(2**31), 5, *[2**62 + 1] * (type_ == LONG)):
        assert strided(a.to(device), k).tolist() == [(i * k + k) % 101 for i in range(101)]


def test_a_stage_that_is_read_past_32_bits():
    @operator("a[N] -> out[N]", scalars={"k": hl.InputScalar(INT)})
    def far(g):
        sines = hl.Func()
        sines[x] = hl.sin(g.a[x % g.a.width()])
        g.out[x] = sines[x + 2 * g.k] * sines[x + 2 * g.k + 1]

    def reference(a):
        return a.sin().roll(-2 * k) * a.sin().roll(-2 * k - 1)

    a = torch.randn(7, dtype=torch.float64)
    for k in (1, 2**31 - 1, -(2**31)):
        assert_close(far(a, k), reference(a))
        assert_close(gradients(lambda a: far(a, k), a), gradients(reference, a))  # noqa: B023


def test_a_read_that_wraps_back_into_the_tensor_is_reported():
    @operator("a[N], like[M] -> out[M]", scalars={"k": hl.InputScalar(INT)})
    def outside(g):
        g.out[x] = g.a[x * g.k]

    with pytest.raises(RuntimeError, match="a is accessed at"):
        outside(torch.ones(8), torch.ones(5), 2**30)


def test_arithmetic_past_64_bits_is_refused():
    @operator("a[N] -> out[N]", scalars={"k": hl.InputScalar(INT)})
    def huge(g):
        g.out[x] = hl.select(x * g.k * g.k * g.k > 5, g.a[x], 0)

    assert huge(torch.ones(3), 2**20).tolist() == [0, 1, 1]
    with pytest.raises(RuntimeError, match=r"would pass 2\*\*63"):
        huge(torch.ones(3), 2**30)


def test_tensors_and_unsigned_types_still_wrap_around():
    @operator("a[N] -> squares[N], hashes[N]", dict.fromkeys(("a", "squares", "hashes"), INT))
    def wrapping(g):
        g.squares[x] = g.a[x] * g.a[x] // 3
        g.hashes[x] = hl.i32(hl.u32(x) * 1_000_000_007) // 3

    a = torch.tensor([70_000, -50_000, 3, 46_341], dtype=torch.int32)
    squares, hashes = wrapping(a)
    assert torch.equal(squares, a * a // 3)
    assert torch.equal(hashes, (torch.arange(4) * 1_000_000_007).int() // 3)


def test_an_unsigned_index_needs_a_bound():
    @operator("a[N], ids[M] -> out[M]", {"ids": hl.UInt(32)})
    def unsigned(g):
        g.out[x] = g.a[hl.i32(g.ids[x])]

    with pytest.raises(ht.BuildError, match="unbounded"):
        unsigned(torch.ones(4), torch.zeros(2, dtype=torch.uint32))


def test_an_int64_id_is_clamped_whole(device):
    @operator("table[V], ids[N] -> out[N]", {"ids": LONG})
    def embed(g):
        g.out[x] = g.table[hl.i32(hl.clamp(g.ids[x], 0, g.table.width() - 1))]

    ids = torch.tensor([2**32 + 1, -(2**32) + 1, 2])
    assert embed(torch.arange(5.0).to(device), ids.to(device)).tolist() == [4, 0, 2]


def test_a_sum_of_bools_is_refused_with_the_cure():
    @operator("a[N] -> out[]")
    def positives(g):
        g.out[()] = hl.cast(g.a.type(), hl.sum(g.a[hl.RDom([(0, g.a.width())]).x] > 0))

    with pytest.raises(ht.BuildError, match=r"cast first, as in hl\.sum\(hl\.i32"):
        positives(torch.ones(2))


def test_formulas_of_no_steps():
    @operator("a[N, T] -> states[N, T], last[N]")
    def scanned(g):
        steps, state = g.a.width(), hl.Func()
        t = hl.RDom([(1, steps - 1)]).x
        state[x, y] = g.a[x, y]
        state[t, y] += state[t - 1, y] * 0.5
        g.states[x, y] = state[x, y]
        g.last[y] = hl.select(steps > 0, state[steps - 1, y], 7)

    a = torch.ones(2, 0, requires_grad=True)
    states, last = scanned(a)
    assert (states.shape, last.tolist()) == ((2, 0), [7, 7])
    assert torch.autograd.grad(last.sum(), a)[0].shape == (2, 0)
