"""Long sums stay accurate, and regrouping them loses no term."""

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

from ...zoo import n, over, unary, x
from ..formulas import gradients, hl, operator
from ..functions.comparing import agrees_with_eager, doubles

pytestmark = pytest.mark.compiler


def row_sums(a, out):
    out[n] = hl.sum(a[over(a), n])


def column_sums(a, out):
    out[x] = hl.sum(a[x, over(a, 1)])


SUMS = {0: (column_sums, "a[N, C] -> out[C]"), 1: (row_sums, "a[N, C] -> out[N]")}


@pytest.mark.parametrize(
    ("shape", "dim"), [((2**23, 3), 0), ((2, 2**24), 1), ((2**12, 2**12), 0)], ids=str
)
def test_a_long_sum_does_not_stall(shape, dim):
    a = torch.full(shape, 0.1)
    assert_close(unary(*SUMS[dim])(a).double(), a.double().sum(dim), rtol=1e-5, atol=0)


def test_the_gradient_of_a_bias_on_a_tall_tensor():
    @operator("a[N, C], b[C] -> out[N, C]")
    def biased(g):
        g.out[x, n] = g.a[x, n] + g.b[x]

    a = torch.zeros(3_000_000, 3)
    (gradient,) = gradients(lambda b: biased(a, b).mean(), torch.zeros(3))
    assert_close(gradient, torch.full((3,), 1 / 3), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dim", [0, 1])
def test_no_term_is_lost_or_repeated(dim):
    """Some of the shapes are large enough for kernels of their own."""
    op = unary(*SUMS[dim])
    for shape in [(1, 1), (5, 15), (129, 17), (3, 1000), (4099, 65), (4099, 255), (17, 16385)]:
        a = torch.randint(-9, 10, shape).float()
        assert torch.equal(op(a), a.sum(dim))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_kernel_for_all_sizes_takes_an_empty_sum(dim, device, monkeypatch):
    """As a wheel's must."""
    monkeypatch.setattr("halide_torch._spec.sizes.SizeClasses.of", lambda self, sizes: ())
    a = torch.ones([(0, 3), (3, 0)][dim], device=device)
    assert unary(*SUMS[dim])(a).tolist() == [0, 0, 0]


def test_a_sum_does_not_depend_on_the_threads():
    op, a, threads = unary(*SUMS[0]), torch.randn(100_000, 5), torch.get_num_threads()
    try:
        sums = [torch.set_num_threads(count) or op(a) for count in (1, 2, 3)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, sums[0]) for each in sums)


@pytest.mark.parametrize("bins", [4, 2**20])
def test_a_scatter_of_many_terms_into_one_bin(bins):
    @operator("table[B], index[N] -> out[N]", {"index": hl.Int(32)})
    def looked_up(g):
        g.out[x] = g.table[hl.clamp(g.index[x], 0, g.table.width() - 1)] * 0.1

    index = torch.ones(2**24, dtype=torch.int32)
    (gradient,) = gradients(looked_up, torch.zeros(bins), index)
    assert_close(gradient[:3], torch.tensor([0, 0.1 * 2**24, 0]), rtol=1e-5, atol=0)


def test_a_scatter_in_parts_does_not_depend_on_the_threads():
    def histogram(a, out):
        r = over(a)
        out[x] = hl.cast(a.type(), 0)
        out[hl.clamp(hl.i32(a[r] * 8), 0, 7)] += a[r]

    op, threads = unary(histogram, "a[N] -> out[8]"), torch.get_num_threads()
    a = torch.rand(100_003, dtype=torch.float64)
    assert "in parallel tiles" in ht.explain(op, a).splitlines()[1]
    try:
        sums = [torch.set_num_threads(count) or op(a) for count in (1, 2, 3)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, sums[0]) for each in sums)
    assert_close(sums[0], torch.bincount((a * 8).long(), a))


def test_a_sum_that_backward_computes_again_keeps_the_sign_of_its_zero():
    @ht.operator("a[H, W] -> out[H]")
    def angle(a):
        return lambda i: torch.atan2(lang.sum(-a[i, k] for k in lang.range(7)), a[i, 9] - 5) ** 2

    agrees_with_eager(angle, [torch.zeros(131, 150)], "cpu")


def test_a_program_of_many_stages_is_compiled_in_pieces(monkeypatch):
    monkeypatch.setattr("halide_torch._compiler.rewrites.pieces._STAGES_IN_A_PIECE", 3)

    @ht.operator("a[H, W] -> out[H, W]")
    def smoothed(a):
        for _ in range(5):
            p = lang.pad(a, "replicate")
            a = lang.array(a.shape, lambda y, x, p=p: (p[y - 1, x] - p[y, x + 1] * p[y, x]).tanh())
        return a

    agrees_with_eager(smoothed, doubles((131, 150)), "cpu")
    assert ht.explain(smoothed, torch.empty(131, 150)).count("a result") > 3
