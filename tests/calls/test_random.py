"""Random numbers follow torch's generator, and differ along a batch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import halide_torch as ht

from ..compiler.formulas import hl, operator

pytestmark = pytest.mark.compiler

x = hl.Var("x")


@operator("a[..., D] -> out[..., D]")
def noisy(g):
    g.out[x] = g.a[x] * hl.random_float()


@operator("a[...] -> out[...]")
def pointwise(g):
    g.out[hl._] = g.a[hl._] * hl.random_float()


@operator("a[..., D] -> out[..., D]", schedule="manual")
def by_hand(g):
    g.out[x] = g.a[x] * hl.random_float()
    if g.target().has_gpu_feature():
        g.out.gpu_tile(x, hl.Var(), hl.Var(), 32, hl.TailStrategy.GuardWithIf)


def all_differ(rows):
    return len(rows.cpu().unique(dim=0)) == len(rows)


@pytest.mark.parametrize("op", [noisy, pointwise, by_hand], ids=lambda op: op.__name__)
def test_each_call_and_row_draws_anew_and_backward_draws_the_same(op, device):
    a = torch.ones(6, 50).to(device).requires_grad_()
    torch.manual_seed(1)
    first, second = op(a), op.op(a)
    assert all_differ(torch.cat([first, second]))
    assert torch.equal(torch.autograd.grad(first.sum(), a)[0], first)
    torch.manual_seed(1)
    assert torch.equal(op(a), first)


@pytest.mark.parametrize("op", [noisy, pointwise], ids=lambda op: op.__name__)
def test_the_numbers_are_uniform_and_unrelated(op):
    numbers = op(torch.ones(64, 250))
    assert numbers.min() >= 0 and numbers.max() < 1
    assert (numbers.histc(10, 0, 1) - 1600).abs().max() < 200
    for rows in (numbers, numbers.T):
        assert (rows.corrcoef() - torch.eye(len(rows))).square().mean() < 1.2 / rows.shape[1]


@pytest.mark.parametrize("seed", [lambda g: g.seed, lambda g: 7], ids=["argument", "constant"])
def test_a_seed_repeats_its_numbers_but_not_along_the_batch(seed):
    def seeded(g):
        g.out[x] = g.a[x] * hl.random_float(seed(g))

    scalars = {"seed": hl.InputScalar(hl.Int(32))}
    batched, alone = (
        operator(s, scalars=scalars)(seeded) for s in ("a[..., D] -> out[..., D]", "a[D] -> out[D]")
    )
    state, rows = torch.get_rng_state(), batched(torch.ones(2, 3, 20), 5)
    assert all_differ(rows.flatten(0, 1))
    assert torch.equal(rows, batched(torch.ones(2, 3, 20), 5))
    assert torch.equal(rows[0, 0], alone(torch.ones(20), 5))
    assert torch.equal(state, torch.get_rng_state())


class Subclassed(noisy.function):
    @staticmethod
    def backward(ctx, upstream):
        return noisy.function.backward(ctx, upstream)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: lambda a: checkpoint(noisy, a, use_reentrant=False),
        lambda: lambda a: checkpoint(noisy, a, use_reentrant=True),
        lambda: torch.compile(lambda a: noisy(a), backend="aot_eager", fullgraph=True),
        lambda: torch.compile(lambda a: noisy.op(a), fullgraph=True),
        lambda: Subclassed.apply,
    ],
    ids=["checkpoint", "reentrant", "aot_eager", "inductor", "function"],
)
def test_the_gradient_is_that_of_the_numbers_drawn(wrap):
    function, a = wrap(), torch.ones(3, 20, requires_grad=True)
    out = function(a)
    out.sum().backward()
    assert torch.equal(a.grad, out)
    assert all_differ(torch.cat([out, function(a)]))


def test_two_calls_in_one_graph_are_not_merged():
    twice = torch.compile(lambda a: noisy(a) - noisy(a), backend="aot_eager", fullgraph=True)
    assert twice(torch.ones(20, requires_grad=True)).all()


def test_vmaps_randomness():
    a = torch.ones(4, 20)
    assert all_differ(torch.vmap(noisy, randomness="different")(a))
    assert len(torch.vmap(noisy, randomness="same")(a).unique(dim=0)) == 1
    with pytest.raises(RuntimeError, match="randomness error mode"):
        torch.vmap(noisy)(a)


def test_an_operator_with_no_input_and_ht_check():
    @operator("-> out[n]", scalars={"n": hl.InputScalar(hl.Int(32))})
    def noise(g):
        g.out[x] = hl.cast(g.out.type(), hl.random_float())

    assert all_differ(torch.stack([noise(9), noise(9)]))
    ht.check(noisy, torch.rand(2, 9))


@pytest.mark.cuda
@pytest.mark.hardware
def test_each_replay_of_a_cuda_graph_draws_anew():
    a, graph = torch.ones(20, device="cuda"), torch.cuda.CUDAGraph()
    noisy(a)
    with torch.cuda.graph(graph):
        out = noisy(a)
    assert all_differ(torch.stack([graph.replay() or out.clone() for _ in range(3)]))
