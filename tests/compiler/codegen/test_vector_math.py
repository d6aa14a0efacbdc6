"""These functions in float32 are as good as the C library's, over every magnitude."""

import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ..formulas import hl, operator

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "exp", "sigmoid"])
def test_values(name):
    @operator("a[...] -> out[...]")
    def applied(g):
        g.out[hl._] = getattr(ht.math if name == "sigmoid" else hl, name)(g.a[hl._])

    anything = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 3.4e38])
    ordinary = torch.randn(100_000), torch.linspace(-110, 110, 100_000)
    a = torch.cat([anything, special, *ordinary, torch.arange(1000) * (math.pi / 2)])
    actual, expected = applied(a), getattr(torch, name)(a.double()).float()
    subnormal = 2e-45 * (name in ("exp", "sigmoid"))
    assert_close(actual.double(), expected.double(), rtol=5e-7, atol=subnormal, equal_nan=True)
    assert torch.equal(actual.signbit()[a == 0], expected.signbit()[a == 0])
