"""Padding a stencil's source changes no value, and takes no memory out of proportion."""

import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

from ..functions.comparing import agrees_with_eager

pytestmark = pytest.mark.compiler


def test_an_infinite_weight_spoils_only_what_it_reaches():
    @ht.operator("u[B, T], taps[B, K] -> out[B, T - K + 1]")
    def correlate(u, taps):
        return lambda b, t: lang.sum(u[b, t + k] * taps[b, k] for k in lang.range(taps.shape[1]))

    u, taps = torch.randn(131, 150), torch.randn(131, 9)
    taps[0, 3] = math.inf
    agrees_with_eager(correlate, [u, taps], "cpu", equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["constant", "circular"])
def test_an_int_may_move_a_read_far_away(mode):
    @ht.operator("image[H, W] -> out[H, W]")
    def far_apart(image, d: int):
        wide = lang.pad(lang.array(image.shape, lambda y, x: image[y, x].tanh()), mode)
        steps = (-1, 0, 1)
        return lambda y, x: sum(wide[y + j * d, x + i * d] for j in steps for i in steps)

    image = torch.randn(131, 150)
    for distance in (100, 10**7):
        assert_close(far_apart(image, distance), far_apart.eager(image, distance))


def test_a_tile_does_not_hold_all_of_a_mirrored_image():
    @ht.operator("image[H, W] -> out[H, W]")
    def box(image):
        wide, steps = lang.pad(image, "reflect"), lang.range(-2, 3)
        return lambda y, x: lang.sum(wide[y + j, x + i] for j in steps for i in lang.range(-2, 3))

    image = torch.randn(300, 400)
    assert_close(box(image), box.eager(image))
    assert "[304, 404]" in ht.explain(box, image)
