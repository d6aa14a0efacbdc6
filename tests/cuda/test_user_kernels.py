"""What a user's GPU schedule may reach for: shared memory, atomics and libdevice."""

from types import ModuleType

import pytest
import torch

pytestmark = [pytest.mark.cuda, pytest.mark.compiler, pytest.mark.usefixtures("exact_allocations")]

full_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def test_shared_memory_and_barriers(user_operators: ModuleType) -> None:
    values = torch.randn(200, device="cuda")
    following = torch.cat([values[1:], values[-1:]])
    assert torch.equal(user_operators.neighbour_sum(values), values + following)


@full_precision
def test_atomics(user_operators: ModuleType, dtype: torch.dtype) -> None:
    values, bins = torch.rand(100, dtype=dtype) + 0.5, torch.randint(-(1 << 40), 1 << 40, (100,))
    sums, products = user_operators.scatter(values.cuda(), bins.cuda())
    members = [values[bins % 4 == index] for index in range(4)]
    torch.testing.assert_close(sums.cpu(), torch.stack([each.sum() for each in members]))
    torch.testing.assert_close(products.cpu(), torch.stack([each.prod() for each in members]))


@full_precision
def test_library_functions(user_operators: ModuleType, dtype: torch.dtype) -> None:
    x = torch.logspace(-6, 12, 300, dtype=dtype)  # Far enough for the slow path of sin and cos.
    expected = [(-x).exp(), x ** (1 / (1 + x)), x.log(), x.sin(), x.cos(), x.tanh(), x.sqrt()]
    precision = 32 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        user_operators.library_functions(x.cuda()).cpu(),
        torch.stack(expected),
        rtol=precision,
        atol=torch.finfo(dtype).tiny,
    )
