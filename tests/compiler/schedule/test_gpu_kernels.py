"""Each shape of automatic CUDA kernel, at sizes that reach it. Counts say nothing of time."""

import contextlib

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

from ...cuda.test_ptxas import ARCHITECTURES, spills
from ...simulator import control
from ...zoo import over, unary, x, y
from ..formulas import hl, operator
from ..functions.comparing import passes

pytestmark = [pytest.mark.compiler, pytest.mark.cuda]


@operator("image[H, W] -> out[H, W]")
def five_blurs(g):
    blurred = hl.BoundaryConditions.repeat_edge(g.image)
    for _ in range(5):
        f, blurred = blurred, hl.Func()
        blurred[x, y] = (f[x - 1, y] + f[x + 1, y] + f[x, y - 1] + f[x, y + 1]) / 4
    g.out[x, y] = blurred[x, y]


def torch_blurs(image):
    f = functional.pad(image[None], [5] * 4, mode="replicate")[0]
    for _ in range(5):
        f = (f[1:-1, :-2] + f[1:-1, 2:] + f[:-2, 1:-1] + f[2:, 1:-1]) / 4
    return f


@operator("a[I, K], b[J, K] -> out[I, J]")
def distances(g):
    gap = g.a[(k := over(g.a)), y] - g.b[k, x]
    g.out[x, y] = hl.sqrt(hl.sum(gap * gap))


def torch_distances(a, b):
    return (a[:, None] - b).square().sum(-1).sqrt()


def normalization(g):
    length, k = hl.Func("length"), over(g.a)
    length[y] = hl.sqrt(hl.sum(g.a[k, y] * g.a[k, y]))
    g.out[x, y] = g.a[x, y] / length[y] * g.gain[x]


ROWS = "a[N, D], gain[D] -> out[N, D]"
normalized = operator(ROWS)(normalization)
CASES = {
    "stencils": (five_blurs, torch_blurs, [(250, 260)]),
    "pairs": (distances, torch_distances, [(500, 3), (600, 3)]),
    "rows": (
        normalized,
        lambda a, gain: a / a.norm(dim=1, keepdim=True) * gain,
        [(70, 300), (300,)],
    ),
}


def checked_step(name, watching):
    """Returns what was watched."""
    op, reference, shapes = CASES[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    upstream = torch.randn_like(result := reference(*inputs))
    expected = [result, *torch.autograd.grad(result, inputs, upstream)]
    *leaves, given = (t.detach().cuda().requires_grad_() for t in (*inputs, upstream))
    with watching as watched:
        actual = [result := op(*leaves), *torch.autograd.grad(result, leaves, given)]
        torch.cuda.synchronize()
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-3)
    return watched


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    checked_step(name, contextlib.nullcontext())


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["stencils", "pairs"])
def test_no_intermediate_goes_through_memory(name):
    """Loads say little, since a block reads its inputs again and again through the L1 cache."""
    _, reference, shapes = CASES[name]
    inputs, recording = list(map(torch.ones, shapes)), checked_step(name, control.record())
    results = sum(tensor.nbytes for tensor in (reference(*inputs), *inputs))
    assert results <= sum(launch.bytes_stored for launch in recording.launches) < 1.3 * results


@pytest.mark.simulator
@pytest.mark.parametrize("order", control.THREAD_ORDERS[1:])
@pytest.mark.parametrize("name", CASES)
def test_any_order_of_threads(name, order):
    checked_step(name, control.thread_order(order))


@pytest.mark.simulator
@pytest.mark.parametrize("name", CASES)
def test_the_assembler_takes_it_without_spills(name):
    recording = checked_step(name, control.record())
    modules = list({launch.ptx for launch in recording.launches})
    assert [spills(modules, architecture) for architecture in ARCHITECTURES] == [{}] * 3


@pytest.mark.simulator
def test_a_team_shares_a_rows_sum_and_reads_the_row_once():
    a, gain = torch.randn(70, 512).cuda(), torch.randn(512).cuda()
    op = operator(ROWS)(normalization)  # A new one, so that its kernel is for these sizes.
    with control.record() as recording:
        op(a, gain).cpu()
    (launch,) = recording.launches
    assert "shfl.sync" in launch.ptx and launch.bytes_loaded < 2.1 * a.nbytes
    assert "ht::across<" in ht.explain(op, a, gain, source=True)


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_read_and_written_as_they_are(dtype):
    a, gain = torch.randn(700, 304).to(dtype), torch.randn(304).to(dtype)
    moved = a.cuda(), gain.cuda()
    with control.record() as recording:
        result = normalized(*moved)
        torch.cuda.synchronize()
    (launch,) = recording.launches
    assert {moved[0].data_ptr(), result.data_ptr()} <= set(launch.arguments)
    assert_close(result.cpu(), CASES["rows"][1](a.float(), gain.float()).to(dtype))


@pytest.mark.parametrize("shape", [(6000, 3), (2, 40_001)], ids=str)
def test_rows_of_any_length_at_any_offset(shape):
    a, gain = torch.randn(shape), torch.randn(shape[1])

    def unaligned(a, gain):
        return normalized(torch.cat([a.new_zeros(1), a.flatten()])[1:].view(shape), gain)

    found = passes(unaligned, [a, gain], "cuda")
    assert_close(found, passes(CASES["rows"][1], [a, gain], "cpu"), rtol=1e-4, atol=1e-3)


@ht.operator("a[N], bins[N]:int64 -> out[4]")
def binned(a, bins):
    return lang.scatter(4, ((bins[n].clamp(0, 3), a[n]) for n in lang.range(a.shape[0])))


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_deterministic_scatter_gives_the_same_bits_in_any_order(dtype):
    a, bins = (
        torch.randn(3000, dtype=dtype) * torch.logspace(-9, 9, 3000),
        torch.randint(2, (3000,)),
    )
    a[:4], bins[:4] = (
        torch.tensor([torch.inf, 1, torch.inf, -torch.inf]),
        torch.tensor([2, 2, 3, 3]),
    )
    usual, results = binned(a.cuda(), bins.cuda()).cpu(), []
    torch.use_deterministic_algorithms(True)
    try:
        for order in control.THREAD_ORDERS:
            with control.thread_order(order):
                results.append(binned(a.cuda(), bins.cuda()).cpu())
    finally:
        torch.use_deterministic_algorithms(False)
    expected = torch.zeros(4, dtype=torch.float64).index_add(0, bins, a.double()).to(dtype)
    tolerance = 4 * torch.finfo(dtype).eps * a[4:].abs().max().item()
    assert_close([usual, results[0]], [expected] * 2, equal_nan=True, rtol=0, atol=10 * tolerance)
    assert_close(results[1:], results[:1] * 2, equal_nan=True, rtol=0, atol=0)


@pytest.mark.simulator
def test_dense_rows_are_read_as_vectors():
    @operator("a[N, D], gain[D] -> out[N, D]")
    def scaled(g):
        g.out[x, y] = g.a[x, y] * g.gain[x] + g.a[0, y]

    a, gain = torch.randn(2048, 65)[:, 1:], torch.randn(64)
    moved = a.cuda(), gain.cuda()
    with control.record() as recording:
        result = scaled(*moved).cpu()
    assert_close(result, a * gain + a[:, :1])
    assert [(each.widest_load, each.widest_store) for each in recording.launches] == [(16, 16)]


def bin_maxima(a, out):
    r = over(a)
    out[x] = hl.cast(a.type(), -9)
    place = hl.clamp(hl.i32(a[r] * 3), 0, 2)
    out[place] = hl.max(out[place], a[r])


@pytest.mark.simulator
def test_a_scatter_of_maxima_has_many_threads_and_is_deterministic():
    op, a = unary(bin_maxima, "a[N] -> out[3]"), torch.rand(1000)
    moved = a.cuda()
    torch.use_deterministic_algorithms(True)
    try:
        with control.record() as recording:
            result = op(moved).cpu()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result, torch.zeros(3).scatter_reduce(0, (a * 3).long(), a, "amax"))
    assert max(each.grid[0] * each.block[0] for each in recording.launches) >= 1000


def test_a_scatter_for_any_size_is_precise_where_its_terms_crowd():
    @ht.operator("ids[N]:int64, weight[N], start[M] -> out[M]")
    def binned(ids, weight, start):
        (M,), entries = start.shape, lang.range(ids.shape[0])
        sums = lang.scatter((M,), ((ids[n].clamp(0, M - 1), weight[n]) for n in entries))
        return lambda m: start[m] + sums[m]

    for count, bins in ((900, 701), (1100, 903), (100_000, 2), (50, 1), (10, 300)):
        ids, weight, start = (
            torch.randint(bins, (count,)),
            torch.full((count,), 0.1),
            torch.ones(bins),
        )
        expected = start.double().index_add(0, ids, weight.double()).float()
        assert_close(binned(ids.cuda(), weight.cuda(), start.cuda()).cpu(), expected)
