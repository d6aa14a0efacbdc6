"""The rounding that docs/cuda.md describes."""

from types import ModuleType

import pytest
import torch

import halide_torch as ht

pytestmark = pytest.mark.cuda


def test_arithmetic_keeps_subnormals() -> None:
    subnormal = torch.arange(1.0, 9.0) * 2.0**-140
    a, two = subnormal.cuda(), torch.full((8,), 2.0, device="cuda")
    assert torch.equal(ht.add(a, a).cpu(), 2 * subnormal)
    assert torch.equal(ht.mul(a, two).cpu(), 2 * subnormal)
    assert torch.equal(ht.muladd(a, two, a).cpu(), 3 * subnormal)


def test_muladd_rounds_once() -> None:
    a = torch.full((8,), 1 + 2.0**-13, device="cuda")
    rounded_square = a * a
    assert ht.muladd(a, a, -rounded_square).tolist() == [2.0**-26] * 8


@pytest.mark.compiler
def test_exp_gives_subnormals(user_operators: ModuleType) -> None:
    x = torch.tensor([95.0])
    assert (-x).exp() > 0
    assert user_operators.library_functions(x.cuda())[0].item() == pytest.approx(5.521e-42, 1e-3, 0)
