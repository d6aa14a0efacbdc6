"""Importing does not start CUDA, first use is safe from many threads, and exit is quiet."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halide_torch as ht
from tests.cuda.cases import IMAGING, MULADD, POINTWISE
from tests.cuda.processes import in_new_process
from tests.simulator import control

pytestmark = pytest.mark.cuda


def use_only_the_cpu() -> None:
    with torch.no_grad():  # Autograd's engine counts the devices, whatever it differentiates.
        for case in (*POINTWISE, *IMAGING):
            case.function(*case.inputs("cpu"))
    assert not torch.cuda.is_initialized()
    assert not control.calls()


@pytest.mark.simulator
def test_importing_and_cpu_calls_never_reach_cuda() -> None:
    in_new_process(use_only_the_cpu)


def race_to_the_first_call() -> None:
    inputs = torch.randn(8, 2, 1000, device="cuda")
    start = threading.Barrier(len(inputs))

    def add(pair: torch.Tensor) -> torch.Tensor:
        start.wait()
        return ht.add(*pair)

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert torch.equal(torch.stack(list(pool.map(add, inputs))), inputs.sum(1))


def test_first_use_from_many_threads_at_once() -> None:
    in_new_process(race_to_the_first_call)


def exit_with_work_queued() -> None:
    for index in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(index)):
            for case in (MULADD, *IMAGING):
                case.run(case.inputs(f"cuda:{index}"))
    # Torch's autograd thread takes the GIL to let go of the last graph, and aborts if Python is
    # finalizing by then, with or without our operators.
    time.sleep(0.5)


def test_exit_is_clean() -> None:
    child = in_new_process(exit_with_work_queued)
    assert child.stdout + child.stderr == ""
