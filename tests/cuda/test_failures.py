"""A failing, missing or outdated driver raises clearly, leaks nothing, and is tried again."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halide_torch as ht
from halide_torch import _C
from halide_torch._runtime.execute.kernels import LoadedLibrary
from halide_torch._spec.operators import KernelId
from tests.cuda.cases import IMAGING, MULADD, Case, over
from tests.cuda.processes import in_new_process
from tests.simulator import build, control

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]


def add_works(device: str = "cuda") -> bool:
    a, b = torch.randn(2, 100, device=device)
    return torch.equal(ht.add(a, b), a + b)


def allocated_after_collecting() -> int:
    gc.collect()  # Earlier tests leave tensors in the cycles of their tracebacks.
    return torch.cuda.memory_allocated()


def memory_returns_to(baseline: int) -> bool:
    """Autograd's thread lets go of a failed pass a moment after the caller hears of it."""
    deadline = time.monotonic() + 5
    while torch.cuda.memory_allocated() > baseline and time.monotonic() < deadline:
        time.sleep(0.001)
    return torch.cuda.memory_allocated() == baseline


def expect_clean_failure(call: str, message: str, *, after: int = 0) -> None:
    a = torch.randn(100, device="cuda")
    before = allocated_after_collecting(), control.context_depth()
    with control.failing(call, after=after), pytest.raises(RuntimeError, match=message):
        ht.add(a, a)
    assert (torch.cuda.memory_allocated(), control.context_depth()) == before


@pytest.mark.parametrize("call", ["cuCtxPushCurrent_v2", "cuModuleGetFunction", "cuLaunchKernel"])
def test_a_call_that_every_launch_makes(call: str) -> None:
    expect_clean_failure(call, f"add.*CUDA_ERROR_UNKNOWN.*{call.removesuffix('_v2')}")
    assert add_works()


def test_restoring_the_callers_context() -> None:
    def fail_then_recover() -> bool:
        a = torch.randn(100, device="cuda")
        with (
            control.failing("cuCtxPopCurrent_v2"),
            pytest.raises(RuntimeError, match=r"CUDA_ERROR_UNKNOWN.*cuCtxPopCurrent"),
        ):
            ht.add(a, a)
        return add_works()

    with ThreadPoolExecutor(1) as pool:  # The context that stays pushed ends with the thread.
        assert pool.submit(fail_then_recover).result()


def fail_each_call_of_first_use() -> None:
    expect_clean_failure("cuDeviceGet", "CUDA_ERROR_UNKNOWN in cuDeviceGet")
    for after in (0, 1):
        expect_clean_failure("cuDeviceGetAttribute", "in cuDeviceGetAttribute", after=after)
    expect_clean_failure("cuDevicePrimaryCtxRetain", "in cuDevicePrimaryCtxRetain")
    expect_clean_failure("cuModuleLoadDataEx", "cuModuleLoadData.*CUDA_ERROR_UNKNOWN")
    assert add_works()


def test_the_calls_of_first_use() -> None:
    in_new_process(fail_each_call_of_first_use)


@over([MULADD, *IMAGING])
def test_each_launch_of_a_forward_and_backward_pass(case: Case) -> None:
    inputs = case.inputs("cuda")
    before = allocated_after_collecting()
    with control.record() as recording:
        case.run(inputs)
    assert len(recording.launches) > 1
    for after in range(len(recording.launches)):
        with (
            control.failing("cuLaunchKernel", after=after),
            pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"),
        ):
            case.run(inputs)
        assert memory_returns_to(before)
    case.check(inputs)


def test_no_memory_for_the_output() -> None:
    column = torch.ones(1 << 20, 1, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        ht.add(column, column.T)
    assert add_works()


def test_another_failure_to_allocate_is_not_called_out_of_memory() -> None:
    column = torch.ones(1 << 12, 1, device="cuda")
    torch.cuda.empty_cache()
    with control.failing("cudaMalloc"), pytest.raises(RuntimeError, match="add: cannot") as caught:
        ht.add(column, column.T)
    assert not isinstance(caught.value, torch.OutOfMemoryError)
    assert add_works()


def use_an_old_gpu_beside_a_new_one() -> None:
    control.set_compute_capability(1, 6, 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"cuda:1 has compute capability 6\.1.*7\.0"):
            add_works("cuda:1")
    assert add_works("cuda:0")


def test_a_gpu_that_is_too_old() -> None:
    in_new_process(use_an_old_gpu_beside_a_new_one)


def use_a_driver_without(symbol: str) -> None:
    for _ in range(2):  # Halide's own loader crashes the second time.
        with pytest.raises(RuntimeError, match=f"driver lacks {symbol}"):
            add_works()
    assert add_works("cpu")


@pytest.mark.parametrize("symbol", ["cuLaunchKernel", "cuCtxPushCurrent_v2"])
def test_a_driver_that_lacks_a_symbol(symbol: str) -> None:
    environment = build.preloading(build.driver(without=symbol))
    in_new_process(use_a_driver_without, symbol, environment=environment)


def launch_with_no_driver() -> None:
    """Torch then makes no CUDA tensors, so this goes to the launcher directly."""
    kernel = LoadedLibrary(_C.builtin_library()).kernels[KernelId("add", (), "float32", "cuda")]
    view, a = ([8], [1]), torch.zeros(8)

    def fail(cause, message, size):
        raise RuntimeError(message)

    plan = _C.Plan(
        0, True, [(view, 0)] * 2, [], [(view, view, a, 32, [])], [(kernel.native, [0])], fail, None
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"cannot load the CUDA driver \(libcuda.so.1\)"):
            plan.launch([a, a], [], [a])
    assert add_works("cpu")


def test_no_driver(tmp_path: Path) -> None:
    (tmp_path / build.DRIVER_NAME).touch()  # Unloadable, and found before any real one.
    environment = {**build.preloading(None), "LD_LIBRARY_PATH": str(tmp_path)}
    in_new_process(launch_with_no_driver, environment=environment)
