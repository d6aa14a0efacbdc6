"""Gradients against finite differences, in each place where a broken handoff would corrupt them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tests.cuda.cases import POINTWISE, Case, every_case, over

pytestmark = pytest.mark.cuda

FLOAT32_SETTINGS = {"eps": 1e-3, "atol": 5e-3, "rtol": 2e-2}


def passes_gradcheck(
    case: Case, device: torch.device | str, *, seed: int = 0, fast: bool = True
) -> bool:
    """The default nondet_tol of zero also demands the same bits from a second backward pass."""
    return gradcheck(case.function, case.inputs(device, torch.float64, seed), fast_mode=fast)


@every_case
def test_float64(case: Case) -> None:
    assert passes_gradcheck(case, "cuda", fast=False)


@every_case
@pytest.mark.filterwarnings("ignore:Input #.* is not a double precision")
def test_float32(case: Case) -> None:
    assert gradcheck(case.function, case.inputs("cuda", torch.float32), **FLOAT32_SETTINGS)


@over(POINTWISE)
def test_second_order_and_forward_mode(case: Case) -> None:
    inputs = case.inputs("cuda", torch.float64)
    assert gradgradcheck(case.function, inputs, fast_mode=True)
    assert gradcheck(case.function, inputs, fast_mode=True, check_forward_ad=True)


@every_case
def test_on_a_side_stream(case: Case) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        assert passes_gradcheck(case, "cuda")


@every_case
def test_on_a_device_that_is_not_current(case: Case, second_device: torch.device) -> None:
    assert passes_gradcheck(case, second_device)
    assert torch.cuda.current_device() == 0


@every_case
def test_from_several_threads_with_a_stream_each(case: Case) -> None:
    def check(seed: int) -> bool:
        device = torch.device("cuda", seed % torch.cuda.device_count())
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return passes_gradcheck(case, device, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(4)))
