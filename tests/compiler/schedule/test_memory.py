"""A buffer is never much larger than the tensors."""

import re

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import over, x, y
from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler


@operator("points[N, K] -> out[N]")
def density(g):
    squared, k = hl.Func(), over(g.points)
    squared[x, y] = hl.sum((g.points[k, x] - g.points[k, y]) ** 2)
    g.out[x] = hl.sum(ht.math.exp(-squared[x, over(g.points, 1)]))


@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "cuda"])
@pytest.mark.parametrize("size_class", [(), (("N", 4**7, 4**8), ("K", 2, 4))], ids=["any", "large"])
def test_no_table_of_all_pairs_is_stored(size_class, gpu):
    from halide_torch._compiler.build.explanation import explain_kernels
    from halide_torch._compiler.build.kernels import KernelRequest
    from halide_torch._spec.operators import KernelId

    kernel = KernelId("density", (1,), "float32", "cuda" if gpu else "avx2")
    request = KernelRequest(density._declaration, kernel, size_class)
    text = explain_kernels([request], {"N": 40_000, "K": 3}, 2, source=False)
    ((amount, unit),) = re.findall(r"at most ([\d.]+) (\w+)", text)
    assert float(amount) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit) < 40_000**2 / 2


def test_partial_sums_do_not_grow_as_all_pairs_do():
    from generators.ops.chamfer_distance import chamfer_distance

    text = ht.explain(chamfer_distance, *torch.empty(2, 4, 20480, 3))
    whole = re.findall(r"stored whole, ([\d.]+) MiB", text)
    assert "stored whole" in text and sum(map(float, whole)) < 16


@operator("u[T, D], decay[D, S], gain[T, S] -> out[T, D]")
def scan(g):
    s, state, later = hl.Var(), hl.Func("state"), hl.RDom([(1, g.u.height() - 1)]).x
    state[s, x, y] = g.u[x, y] * g.gain[s, y]
    state[s, x, later] += g.decay[s, x] * state[s, x, later - 1]
    g.out[x, y] = hl.sum(state[over(g.decay), x, y])


def test_a_scans_backward_keeps_only_the_states_in_flight():
    text = ht.explain(scan, torch.empty(1000, 512), torch.empty(512, 16), torch.empty(1000, 16))
    scans = [line for line in text.splitlines() if "step by step" in line]
    assert len(scans) == 3 and all("computed for each tile" in line for line in scans)


def test_results_that_share_tiles_are_right():
    def reference(u, decay, gain):
        states = [u[0, :, None] * gain[0]]
        for row, factors in zip(u[1:], gain[1:], strict=True):
            states.append(row[:, None] * factors + decay * states[-1])
        return torch.stack(states).sum(-1)

    tensors = [
        torch.rand(shape, dtype=torch.float64) for shape in [(1000, 509), (509, 16), (1000, 16)]
    ]
    assert "shared with other results" in ht.explain(scan, *tensors)
    assert_close(gradients(scan, *tensors), gradients(reference, *tensors))


def test_explain_counts_each_threads_tiles():
    def kibibytes(pattern):
        found = re.findall(pattern.format(r"([\d.]+) (bytes|KiB|MiB)"), forward)
        return sum(float(n) * {"bytes": 2**-10, "KiB": 1, "MiB": 2**10}[unit] for n, unit in found)

    tensors = torch.empty(4096, 64), torch.empty(64, 16), torch.empty(4096, 16)
    forward = ht.explain(scan, *tensors).partition("(backward")[0]
    tiles, whole = kibibytes("; {} for each thread"), kibibytes("stored whole, {}")
    assert tiles > 0
    assert kibibytes("at most {}") == pytest.approx(whole + tiles * torch.get_num_threads(), 1e-2)
