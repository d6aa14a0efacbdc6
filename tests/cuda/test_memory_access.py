"""Alignment, access width, bounds and the limits of a grid."""

from dataclasses import replace

import pytest
import torch

import halide_torch as ht
from tests.cuda.cases import IMAGING, Case, every_case, every_dtype, over
from tests.simulator import control

pytestmark = pytest.mark.cuda

PAST_GRID_Y = 65536 + 3


def whole_numbers(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small enough that a * b + c is exact in every dtype, fused or not."""
    return torch.randint(-15, 16, shape).to(dtype).cuda()


@every_case
@every_dtype
@pytest.mark.usefixtures("exact_allocations")
def test_values_and_gradients_within_exact_bounds(case: Case, dtype: torch.dtype) -> None:
    case.check(case.inputs("cuda", dtype))


@over(IMAGING)
@pytest.mark.usefixtures("exact_allocations")
@pytest.mark.parametrize("plane", [(1, 1), (33, 70), (70, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_whole_and_partial_tiles_within_exact_bounds(
    case: Case, plane: tuple[int, int], dtype: torch.dtype
) -> None:
    case = case.resized(*plane)
    case.check(case.inputs("cuda", dtype))


@every_dtype
@pytest.mark.usefixtures("exact_allocations")
@pytest.mark.parametrize("size", [1, 3, 4, 5, 255, 1023, 1024, 1025, 2051])
def test_tails_of_vectors_and_blocks(size: int, dtype: torch.dtype) -> None:
    a, b, c = (whole_numbers(size, dtype=dtype) for _ in range(3))
    assert torch.equal(ht.muladd(a, b, c), a * b + c)


@every_dtype
@pytest.mark.usefixtures("exact_allocations")
@pytest.mark.parametrize("shape", [(7, 5), (9, 255), (3, 256), (2, 3, 517), (67, 257)], ids=str)
def test_tails_of_a_threads_strided_elements(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    *outer, width = shape
    a, row, column = (whole_numbers(*each, dtype=dtype) for each in (shape, [width], [*outer, 1]))
    expected = a * row + column
    assert torch.equal(ht.muladd(a, row, column), expected)
    assert torch.equal(ht.muladd(a, row, column, out=a), expected)


@every_dtype
@pytest.mark.parametrize("shifted", ["a", "b", "c", "out"])
def test_each_operand_at_each_alignment(shifted: str, dtype: torch.dtype) -> None:
    for offset in range(1, 16 // dtype.itemsize + 1):
        a, b, c, out = (
            whole_numbers(1100, dtype=dtype)[offset * (name == shifted) :][:1030]
            for name in ("a", "b", "c", "out")
        )
        assert torch.equal(ht.muladd(a, b, c, out=out), a * b + c), f"offset {offset}"


def test_aligned_rows_with_a_misaligned_pitch() -> None:
    a, b = whole_numbers(5, 1027)[:, :1024], whole_numbers(5, 1024)
    assert torch.equal(ht.add(a, b), a + b)


@pytest.mark.simulator
@pytest.mark.parametrize(("offset", "widest"), [(0, 16), (1, 4), (2, 4), (4, 16)])
@pytest.mark.parametrize("operands", ["tensors", "number"])
def test_aligned_float32_moves_128_bits_at_a_time(operands: str, offset: int, widest: int) -> None:
    a, b = whole_numbers(4100)[offset:][:4096].view(64, 64), whole_numbers(64, 64)
    with control.record() as recording:
        ht.muladd(a, b, b if operands == "tensors" else 2.0)
        torch.cuda.synchronize()
    (launch,) = recording.launches
    assert (launch.widest_load, launch.widest_store) == (widest, widest)


@pytest.mark.parametrize("long_dimension", range(4))
def test_any_dimension_may_be_longer_than_a_grids_y_and_z(long_dimension: int) -> None:
    shape = [PAST_GRID_Y if dimension == long_dimension else 2 for dimension in range(4)]
    # The opposite order of strides keeps the dimensions from being merged.
    a, b = whole_numbers(*shape), whole_numbers(*reversed(shape)).permute(3, 2, 1, 0)
    assert torch.equal(ht.add(a, b), a + b)


def capture_both_passes(case: Case, inputs: list[torch.Tensor]) -> None:
    """Capturing checks the launches and makes the allocations, but runs nothing."""
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        output = case.function(*inputs)
        torch.autograd.grad(output, inputs, output.detach())


@over(IMAGING)
@pytest.mark.simulator
@pytest.mark.parametrize("dimension", ["batch", "height"])
def test_imaging_launches_stay_within_a_grids_limits(case: Case, dimension: str) -> None:
    if dimension == "batch":
        case = replace(case, shapes=[(PAST_GRID_Y, *shape[1:]) for shape in case.shapes])
    else:
        case = case.resized(32 * PAST_GRID_Y, 6)  # Past the limit even in tiles.
    with control.record() as recording:
        capture_both_passes(case, case.uninitialized_inputs())
    assert len(recording.launches) > 1


@over(IMAGING)
@pytest.mark.simulator
def test_imaging_scratch_memory_is_in_proportion_to_the_inputs(case: Case) -> None:
    """Halide moves a thread's own buffers to global memory if it cannot bound their size."""
    inputs = case.resized(4096, 256).uninitialized_inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    capture_both_passes(case, inputs)
    assert torch.cuda.max_memory_allocated() - before < 4 * sum(each.nbytes for each in inputs)


@pytest.mark.usefixtures("exact_allocations")
@pytest.mark.parametrize("size", [1, 5, 7, 9])
def test_each_filter_size_within_exact_bounds(size: int) -> None:
    case = Case("pixel_conv", ht.imaging.pixel_conv, [(2, 4, 9, 34), (2, size**2, 9, 34)])
    case.check(case.inputs("cuda"))


def test_more_dimensions_than_the_kernel_has() -> None:
    a, b = whole_numbers(2, 3, 2, 3, 2, 3), whole_numbers(3, 2, 3, 2, 3, 2)
    b = b.permute(5, 4, 3, 2, 1, 0)
    assert torch.equal(ht.add(a, b), a + b)


def test_offsets_past_32_bits() -> None:
    memory = torch.empty((1 << 31) + 8, dtype=torch.float16, device="cuda")
    a = memory.as_strided((3, 8), (1 << 30, 1)).copy_(whole_numbers(3, 8))
    b = whole_numbers(3, 8, dtype=torch.float16)
    expected = a + b
    assert torch.equal(ht.add(a, b, out=a), expected)
    del memory, a
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)], ids=str)
def test_an_empty_tensor_is_not_an_empty_grid(shape: tuple[int, int]) -> None:
    a = torch.empty(shape, device="cuda", requires_grad=True)
    out = ht.muladd(a, a, a)
    out.sum().backward()
    assert out.shape == a.grad.shape == shape
