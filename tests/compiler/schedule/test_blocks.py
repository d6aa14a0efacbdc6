"""The GPU's schedule, by the simulator's counts. These say nothing of time."""

import contextlib

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from ...simulator import control
from ...zoo import over, unary, x, y
from ..formulas import hl, operator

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


@operator("a[N, D], gain[D] -> out[N, D]")
def normalized(g):
    length, k = hl.Func("length"), over(g.a)
    length[y] = hl.sqrt(hl.sum(g.a[k, y] * g.a[k, y]))
    g.out[x, y] = g.a[x, y] / length[y] * g.gain[x]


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
    """Returns what was watched, and the bytes that the two passes take and give."""
    op, reference, shapes = CASES[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    upstream = torch.randn_like(result := reference(*inputs))
    expected = [result, *torch.autograd.grad(result, inputs, upstream)]
    *leaves, given = (t.detach().cuda().requires_grad_() for t in (*inputs, upstream))
    with watching as watched:
        actual = [result := op(*leaves), *torch.autograd.grad(result, leaves, given)]
        torch.cuda.synchronize()
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-3)
    return watched, sum(t.nbytes for t in (*inputs, *inputs, upstream, *expected))


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    checked_step(name, contextlib.nullcontext())


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["stencils", "pairs"])
def test_traffic_is_at_most_twice_the_tensors(name):
    recording, tensors = checked_step(name, control.record())
    assert 0 < recording.bytes_moved <= 2 * tensors


@pytest.mark.simulator
@pytest.mark.parametrize("order", control.THREAD_ORDERS[1:])
@pytest.mark.parametrize("name", CASES)
def test_any_order_of_threads(name, order):
    checked_step(name, control.thread_order(order))


@pytest.mark.simulator
def test_a_block_shares_a_rows_sum():
    recording, _ = checked_step("rows", control.record())
    assert recording.launches[0].shared_bytes > 0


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
