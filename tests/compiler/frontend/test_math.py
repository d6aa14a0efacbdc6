"""ht.math matches torch in value and gradient, at the awkward points too."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import hl, n, over, results, unary

pytestmark = pytest.mark.compiler
POINTS = [0.0, -0.0, 1.0, -1.0, 0.3, 1e-30, 20.0, -20.0, 88.5, 100.0, -80.0, -200.0, 800.0]
POINTS += [math.inf, -math.inf, math.nan]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@DTYPES
@pytest.mark.parametrize("name", ["abs", "relu", "sigmoid", "exp", "log"])
def test_unary(name, dtype, device):
    def body(a, out):
        out[hl._] = getattr(ht.math, name)(a[hl._])

    a = torch.tensor(POINTS, dtype=dtype, device=device)
    op = unary(body, "a[...] -> out[...]")
    assert_close(results(op, [a]), results(getattr(torch, name), [a]), equal_nan=True)


def test_subnormals():
    def body(a, out):
        out[hl._] = ht.math.exp(ht.math.log(a[hl._]))

    a = torch.tensor([1e-39, 1e-42])
    assert_close(unary(body, "a[...] -> out[...]")(a), a, atol=0, rtol=1e-3)


@DTYPES
@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_binary(name, dtype, device):
    @ht.operator("a[...], b[...] -> out[...]")
    @hl.generator(name=name)
    class op:
        a = hl.InputBuffer(None, None)
        b = hl.InputBuffer(None, None)
        out = hl.OutputBuffer(None, None)

        def generate(self):
            self.out[hl._] = getattr(ht.math, name)(self.a[hl._], self.b[hl._])

    pairs = list(
        torch.tensor(list(itertools.product(POINTS, POINTS)), dtype=dtype, device=device).t()
    )
    assert_close(results(op, pairs), results(getattr(torch, name), pairs), equal_nan=True)


@DTYPES
def test_amax(dtype, device):
    def body(a, out):
        out[n] = ht.math.amax(a[over(a), n])

    op = unary(body, "a[N, C] -> out[N]")
    rows = [[1, 3, 2], [0.1, 0.1, 0.1], [-2, -1, -1], [0.0, -0.0, -1], [math.inf, 0, math.inf]]
    a = torch.tensor([*rows, [-math.inf] * 3, [1, math.nan, math.inf]], dtype=dtype, device=device)
    assert_close(results(op, [a]), results(lambda a: a.amax(1), [a]), equal_nan=True)


def test_constants_are_exact_in_float64():
    def exact(a, out):
        out[hl._] = a[hl._] * ht.math.constant(0.1, a)

    def bare(a, out):
        out[hl._] = a[hl._] * 0.1

    one = torch.ones(1, dtype=torch.float64)
    assert unary(exact, "a[...] -> out[...]")(one).item() == 0.1
    assert unary(bare, "a[...] -> out[...]")(one).item() == 0.1
