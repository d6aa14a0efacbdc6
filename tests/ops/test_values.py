"""ht.ops against our own references."""

import doctest
import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from . import references
from .calls import LARGE, OTHERS, USUAL, assert_agrees, attention, moved, on_a_grid

pytestmark = pytest.mark.compiler


def each(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name)


@each(USUAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_usual_calls(call, dtype, device):
    assert_agrees(call, call.ours, call.reference, device, dtype)


@each(OTHERS + LARGE)
def test_other_arguments(call):
    assert_agrees(call, call.ours, call.reference, dtype=torch.float32)


@pytest.mark.parametrize("name", ht.ops.__all__)
def test_the_docstrings_example(name):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    (example,) = finder.find(getattr(ht.ops, name), globs={"ht": ht, "torch": torch})
    failed, attempted = runner.run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_from_an_initial_state(reverse):
    def of(function):
        return lambda a, b, start: function(a, b, dim=0, initial=start, reverse=reverse)

    call = USUAL[0]._replace(shapes=[[4, 2, 3], [4, 2, 3], [3]], options={})
    assert_agrees(call, of(call.ours), of(call.reference), dtype=torch.float32)


def test_a_long_scan_of_a_half_type_keeps_its_state_in_float32():
    ones = torch.ones(1, 1, 16384, dtype=torch.bfloat16)
    assert ht.ops.linear_recurrence(ones, ones)[0, 0, -1] == 16384
    out, state = ht.ops.selective_scan(
        ones, ones, ones[0, :, :1] * 0, ones, ones, return_last_state=True
    )
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert (out[0, 0, -1], state.item()) == (16384, 16384)


def test_softplus_is_accurate_at_both_ends():
    delta = torch.tensor([-30.0, -12, -7, 0, 15, 25, 200]).view(1, -1, 1)
    ones, results = torch.ones_like(delta), []
    for function in (ht.ops.selective_scan, references.selective_scan):
        leaf = delta.clone().requires_grad_()
        out = function(ones, leaf, -ones[0], ones[:, :1], ones[:, :1], delta_softplus=True)
        results.append([out, *torch.autograd.grad(out.sum(), leaf)])
    assert_close(*results, rtol=1e-5, atol=0)


@pytest.mark.parametrize("place", [3e9, -3e9, 1e30, math.inf, -math.inf, math.nan])
def test_wild_locations_touch_only_their_own_query(place, device):
    value, shapes, starts, places, weights = moved(attention().arguments(), dtype=torch.float32)
    expected = references.ms_deform_attn(value, shapes, starts, places, weights)
    places[:, 0] = place
    given = moved([value, shapes, starts, places, weights], device)
    out = ht.ops.ms_deform_attn(given[0].requires_grad_(), *given[1:])
    out[:, 1:].sum().backward()
    assert_close(out[:, 1:].cpu(), expected[:, 1:])
    assert out[:, 0].isnan().all() if math.isnan(place) else not out[:, 0].any()
    assert given[0].grad.isfinite().all()


@pytest.mark.parametrize("shapes", [[[3, 4], [2, 9]], [[2**40, 2**40], [2, 1]], [[-3, -4], [2, 1]]])
def test_levels_that_cannot_be_checked_give_nan(shapes, device):
    value, _, *rest = moved(attention().arguments(), device, torch.float32)
    out = torch.ops.halide_torch.ms_deform_attn(value, torch.tensor(shapes).to(device), *rest)
    assert out.isnan().all()


def test_attention_has_the_dtype_of_its_values():
    value, *rest = moved(attention().arguments(), dtype=torch.float32)
    assert ht.ops.ms_deform_attn(value.bfloat16(), *rest).dtype == torch.bfloat16


def test_a_scan_of_no_steps():
    u, B = torch.rand(2, 4, 0, requires_grad=True), torch.rand(2, 3, 0)
    out, last = ht.ops.selective_scan(u, u, -torch.rand(4, 3), B, B, return_last_state=True)
    assert out.shape == (2, 4, 0) and torch.equal(last, torch.zeros(2, 4, 3))
    assert torch.autograd.grad(out.sum() + last.sum(), u)[0].shape == u.shape


def test_the_matrix_scans_and_the_convolution_of_no_steps():
    x, each, state = torch.rand(2, 0, 2, 3), torch.rand(2, 0, 2), torch.rand(2, 2, 3, 3)
    out, last = ht.ops.gated_delta_rule(x, x, x, each, each, None, state, True)
    assert out.shape == x.shape and torch.equal(last, state)
    options = {"initial_states": state, "return_final_states": True}
    out, last = ht.ops.mamba2_scan(x, each, -torch.rand(2), x, x, **options)
    assert out.shape == x.shape and torch.equal(last, state)
    options["initial_states"] = state[:, 0]
    out, last = ht.ops.causal_conv1d(torch.rand(2, 3, 0), torch.rand(3, 4), **options)
    assert out.shape == (2, 3, 0) and torch.equal(last, state[:, 0])


@pytest.mark.parametrize("shape", [(2, 30, 3), (3, 5001, 2)], ids=str)
def test_farthest_points(shape, device):
    points = on_a_grid(*shape)().float()
    picks = ht.ops.farthest_points(points.to(device), 9)
    assert torch.equal(picks.cpu(), references.farthest_points(points, 9))


def test_a_nan_point_is_the_last_neighbour():
    y = torch.tensor([[[math.nan], [2.0], [1.0]]])
    squares, indices = ht.ops.knn(torch.zeros(1, 1, 1), y, 3)
    assert indices.tolist() == [[[2, 1, 0]]] and squares[0, 0, 2].isnan()


def test_a_nan_point_is_not_passed_over():
    x, y = torch.rand(1, 3, 2), torch.rand(1, 4, 2)
    y[0, 2, 0] = math.nan
    assert_close(ht.ops.chamfer_distance(x, y), references.chamfer_distance(x, y), equal_nan=True)


def test_equally_near_points_share_the_gradient():
    y = torch.tensor([[[1.0], [-1.0], [5.0]]], requires_grad=True)
    ht.ops.chamfer_distance(torch.zeros(1, 1, 1), y)[0].sum().backward()
    assert y.grad.flatten().tolist() == [1, -1, 0]


def test_a_window_wider_than_the_image():
    image = torch.tensor([[[[1.0, 3.0]]]])
    blurred = ht.ops.bilateral_blur(image.to(torch.uint8), 7, 1e6, 1e6)
    assert_close(blurred, torch.tensor([[[[15 / 7, 13 / 7]]]]))


@each(USUAL)
def test_an_empty_batch(call):
    arguments = call.arguments()
    batch = len(arguments[0])
    empty = [
        a[:0].float() if torch.is_tensor(a) and a.dim() > 2 and len(a) == batch else a
        for a in moved(arguments, dtype=torch.float32)
    ]
    out = call.ours(*empty, **call.options)
    assert len(out[0] if isinstance(out, tuple) else out) == 0
