"""A product is fused into its sum, and NaN and infinities come out as they do in torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

pytestmark = pytest.mark.compiler


@ht.operator("a[N], b[N], c[N], d[N] -> total[N], checked[N], rectified[N]")
def multiply_add(a, b, c, d):
    def total(n):
        return a[n] * b[n] + c[n] * d[n]

    return (
        total,
        lambda n: torch.where(total(n).isnan(), 7, torch.where(total(n).isinf(), 8, total(n))),
        lambda n: total(n).relu(),
    )


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
def test_a_product_is_rounded_with_its_sum():
    a, b = torch.randn(2, 20_000)
    residue = (a.double() * b - a * b).float()
    assert residue.any() and torch.equal(multiply_add(a, b, -a, b)[0].abs(), residue.abs())


def test_special_values_survive(device):
    special = torch.tensor([0, 1, -2, math.inf, -math.inf, math.nan])
    arguments = torch.cartesian_prod(*[special] * 4).repeat(20, 1).T.contiguous()
    ours = multiply_add(*arguments.to(device))
    assert_close([t.cpu() for t in ours], multiply_add.eager(*arguments), equal_nan=True)


@ht.operator(
    "a[N], b[N], c[N] -> shared[N], mixed[N], power[N], ratio[N], roots[N], masked[N], blend[N]"
)
def nested(a, b, c):
    def mixed(n):
        return (a[n] * b[n] + c[n]) * 2 * b[n].exp() - (a[n] * 3 + 1) * 0.5 + c[n] * a[n]

    return (
        lambda n: a[n] * b[n] + a[n] * c[n] - b[n] * c[n],
        lambda n: torch.where(mixed(n).isnan(), 7, mixed(n).clamp(-9, 9)),
        lambda n: (a[n] * b[n] + c[n]).abs() ** c[n] + a[n].sin() * b[n],
        lambda n: a[n] / b[n] * b[n] + c[n],
        lambda n: a[n].sqrt() * b[n].sqrt() + c[n],
        lambda n: (a[n] > 0) * b[n] + torch.where(b[n] > 0, a[n], 0) * c[n],
        lambda n: a[n] * (1 - c[n]) + b[n] * c[n],
    )


def test_special_values_survive_sums_within_products(device):
    special = torch.tensor([0, 1, -2, math.inf, -math.inf, math.nan])
    arguments = torch.cartesian_prod(*[special] * 3).repeat(100, 1).T.contiguous()
    ours = nested(*arguments.to(device))
    assert_close([t.cpu() for t in ours], nested.eager(*arguments), equal_nan=True)


@ht.operator("scores[N, D] -> out[N, D]")
def tempered_softmax(scores, scale: float):
    def element(n, d):
        steps = lang.range(scores.shape[1])
        top = lang.amax(scores[n, k] * scale for k in steps).detach()
        total = lang.sum((scores[n, k] * scale - top).exp() for k in steps)
        return (scores[n, d] * scale - top).exp() / total

    return element


def test_a_product_less_its_maximum_leaves_nothing_for_exp(device):
    scores = torch.randn(200, 100) * 1e20
    assert_close(tempered_softmax(scores.to(device), 0.3).cpu(), (scores * 0.3).softmax(1))


@ht.operator("u[N], v[N], table[T] -> out[N, 4]")
def looked_up(u, v, table):
    def element(n, k):
        place = u[n] * 0.1 + v[n] * 0.3
        cell = place.floor().long().clamp(0, table.shape[0] - 5)
        return table[cell + k] + (place - place.floor())

    return element


def test_a_cell_agrees_with_the_fraction_of_it(device):
    u, v = torch.cartesian_prod(*[torch.arange(150.0)] * 2).T.contiguous()
    table = torch.arange(70.0)
    ours = looked_up(u.to(device), v.to(device), table.to(device))
    assert_close(ours.cpu(), looked_up.eager(u, v, table))


MASKS = {
    "added": lambda x, y: x * 0.125 + torch.where(y > 0, 0.0, -math.inf),
    "scaled": lambda x, y: torch.where(y > 0, 1.0, math.inf) * 3 + x,
    "a logarithm": lambda x, y: x * y + (y > 0).float().log(),
    "a reciprocal": lambda x, y: x * y + 1 / torch.where(y > 0, 0.0, x),
    "an overflow": lambda x, y: x * y + torch.where(y > 0, 3e38, x) * 9 * 2,
}


@pytest.mark.parametrize("name", MASKS)
def test_an_infinity_that_a_choice_gives_is_kept(name):
    @ht.operator("x[N], y[N] -> out[N]")
    def masked(x, y):
        return lambda n: MASKS[name](x[n], y[n])

    x, y = torch.randn(2, 20_003)
    assert_close(masked(x, y), MASKS[name](x, y))


def test_a_factor_that_all_terms_share_is_not_taken_out():
    @ht.operator("u[B, T], s[B] -> out[B, T - 4]")
    def scaled(u, s):
        return lambda b, t: lang.sum(u[b, t + k] * s[b] for k in lang.range(5))

    u, s = torch.randn(131, 150), torch.full((131,), math.inf)
    assert_close(scaled(u, s), scaled.eager(u, s), equal_nan=True)


def test_a_range_whose_length_comes_from_floats():
    @ht.operator("a[N] -> out[N]")
    def windows(a, scale: float):
        count = ((1 - scale) * torch.exp(scale) * 4).ceil().long().clamp(0, 9)
        return lambda n: lang.sum(lang.pad(a)[n + k] * a[n] for k in lang.range(count))

    a = torch.randn(20_000)
    assert_close(windows(a, 0.5), sum(F.pad(a, (0, k))[k:] * a for k in range(4)))
