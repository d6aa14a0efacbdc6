"""A large call keeps its reductions for backward, and behaves as if it did not."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import halide_torch as ht
from halide_torch import lang

from .comparing import agrees_with_eager, doubles, passes

pytestmark = pytest.mark.compiler


@ht.operator("x[..., D], w[D] -> out[..., D], total[...]")
def weighted(x, w):
    """It has a statistic of each row, a winner, a sum that the batch shares, and a result."""
    total, best = (
        lang.sum(x[d].exp() for d in lang.range(x.shape[0])),
        lang.argmax(x[d].sin() for d in lang.range(x.shape[0])),
    )
    norm = lang.sum(w[d].cos() ** 2 for d in lang.range(w.shape[0]))
    return lambda d: x[d] * w[d] * x[best] / (total * norm), total


@pytest.fixture
def large():
    return doubles((2, 300, 450), (450,))


def test_values(large, device):
    agrees_with_eager(weighted, large, device)


def saved_shapes(arguments):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        weighted(*arguments)
    return shapes


def test_hooks_see_what_is_saved(large):
    x, w = (t.requires_grad_() for t in large)
    shapes = saved_shapes([x, w])
    assert shapes[:2] == [x.shape, w.shape] and set(shapes[2:]) == {x.shape[:2]}
    assert saved_shapes([x[:1, :2, :5], w[:5]]) == [(1, 2, 5), (5,)]
    with torch.no_grad():
        assert saved_shapes([x, w]) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(large, reentrant):
    x, w = (t.requires_grad_() for t in large)
    expected = torch.autograd.grad(weighted.eager(x, w)[0].sum(), (x, w))
    checkpoint(weighted, x, w, use_reentrant=reentrant)[0].sum().backward()
    assert_close((x.grad, w.grad), expected)


def test_a_result_may_be_edited_in_place(large):
    def edited(function):
        return lambda *tensors: [result.mul_(2) for result in function(*tensors)]

    def doubled(*tensors):
        return [2 * result for result in weighted.eager(*tensors)]

    assert_close(passes(edited(weighted), large, "cpu"), passes(doubled, large, "cpu"))


def test_a_second_derivative_goes_through_what_was_saved(large):
    def penalty(function):
        x, w = (t.detach().requires_grad_() for t in large)
        (slope,) = torch.autograd.grad(function(x, w)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    assert_close(penalty(weighted), penalty(weighted.eager))
