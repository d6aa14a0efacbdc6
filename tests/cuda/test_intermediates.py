"""A pipeline's intermediate buffers come from torch's caching allocator."""

import gc
from collections.abc import Callable
from types import ModuleType

import pytest
import torch

from tests.simulator import control

pytestmark = [pytest.mark.cuda, pytest.mark.compiler]

Operator = Callable[[torch.Tensor, int], torch.Tensor]
SIZE, ROWS, ROW_TOTAL = 1024, 16, 136


@pytest.fixture
def sum_of_multiples(user_operators: ModuleType) -> Operator:
    return user_operators.sum_of_multiples


@pytest.fixture
def values() -> torch.Tensor:
    return torch.randn(SIZE, device="cuda")


@pytest.fixture(autouse=True)
def no_garbage() -> None:
    """Or a collection in mid-test would free the tensors of earlier ones, and upset the counts."""
    gc.collect()


@pytest.mark.parametrize("index", [0, 1])
def test_they_are_counted_on_the_inputs_device_and_given_back(
    sum_of_multiples: Operator, index: int
) -> None:
    if index >= torch.cuda.device_count():
        pytest.skip("needs two CUDA devices")
    values = torch.randn(SIZE, device=f"cuda:{index}")
    before = torch.cuda.memory_allocated(index)
    torch.cuda.reset_peak_memory_stats(index)
    out = sum_of_multiples(values, ROWS)
    assert torch.cuda.max_memory_allocated(index) - before == out.nbytes + ROWS * values.nbytes
    assert torch.cuda.memory_allocated(index) - before == out.nbytes
    torch.testing.assert_close(out, values * ROW_TOTAL)


@pytest.mark.simulator
def test_a_freed_one_is_reused_by_its_own_stream_alone(
    sum_of_multiples: Operator, values: torch.Tensor
) -> None:
    def first_kernels_arguments(stream: torch.cuda.Stream) -> list[int]:
        with torch.cuda.stream(stream), control.record() as recording:
            sum_of_multiples(values, ROWS)
        return recording.launches[0].arguments  # Only the intermediate's address can differ.

    one, other = torch.cuda.Stream(), torch.cuda.Stream()
    assert first_kernels_arguments(one) == first_kernels_arguments(one)
    assert first_kernels_arguments(one) != first_kernels_arguments(other)


def test_an_automatic_schedules_running_sums_need_no_scratch(user_operators: ModuleType) -> None:
    a, b = torch.randn(2, 3, 20, 20, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    out = user_operators.batched_product(a, b)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    torch.testing.assert_close(out.cpu(), a.cpu() @ b.cpu())


def test_an_empty_one(sum_of_multiples: Operator, values: torch.Tensor) -> None:
    assert torch.equal(sum_of_multiples(values, 0), torch.zeros_like(values))


def test_running_out_raises_torchs_error(sum_of_multiples: Operator, values: torch.Tensor) -> None:
    before = torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (64 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="intermediate"):
            sum_of_multiples(values, (1 << 30) // values.nbytes)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == before
    torch.testing.assert_close(sum_of_multiples(values, ROWS), values * ROW_TOTAL)


@pytest.mark.parametrize("elements", [1 << 31, (1 << 32) + SIZE])
def test_one_too_large_to_index_is_refused(
    sum_of_multiples: Operator, values: torch.Tensor, elements: int
) -> None:
    with pytest.raises(RuntimeError, match=r"fewer than 2\*\*31 elements in each intermediate"):
        sum_of_multiples(values, elements // SIZE)
    torch.testing.assert_close(sum_of_multiples(values, ROWS), values * ROW_TOTAL)


def test_a_graph_keeps_its_own(sum_of_multiples: Operator, values: torch.Tensor) -> None:
    sum_of_multiples(values, ROWS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sum_of_multiples(values, ROWS)
    torch.cuda.empty_cache()
    bystander = torch.zeros(ROWS, SIZE, device="cuda")
    values.normal_()
    graph.replay()
    torch.testing.assert_close(out, values * ROW_TOTAL)
    assert not bystander.any()


@pytest.mark.simulator
def test_a_warm_call_asks_the_driver_for_no_memory(
    sum_of_multiples: Operator, values: torch.Tensor
) -> None:
    sum_of_multiples(values, ROWS)
    with control.record() as recording:
        sum_of_multiples(values, ROWS)
    assert len(recording.launches) == 2
    assert not {"cudaMalloc", "cudaFree", "cudaStreamSynchronize"} & set(recording.calls)


@pytest.mark.simulator
@pytest.mark.parametrize("launches_before", [0, 1])
def test_a_failed_launch_gives_them_back(
    sum_of_multiples: Operator, values: torch.Tensor, launches_before: int
) -> None:
    before = torch.cuda.memory_allocated()
    with (
        control.failing("cuLaunchKernel", after=launches_before),
        pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"),
    ):
        sum_of_multiples(values, ROWS)
    assert torch.cuda.memory_allocated() == before
    torch.testing.assert_close(sum_of_multiples(values, ROWS), values * ROW_TOTAL)
