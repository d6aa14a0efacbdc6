"""A product is fused into its sum, and NaN and infinities come out as they do in torch."""

import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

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
