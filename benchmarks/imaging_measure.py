"""Takes the imaging benchmark's measurements, each kind in a process of its own.

Huge pages and malloc's thresholds are read from the environment at start-up, hence the processes.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch
from torch import Tensor

from .imaging_cases import CASES, Case, Function
from .race import race

Call = Callable[[], object]
Size = tuple[int, int]
T = TypeVar("T")

SQUARE, FULL_HD, TEN_TIMES = (1024, 1024), (1080, 1920), (3240, 3240)


@dataclass(frozen=True)
class Entry:
    name: str
    amount: float  # Seconds or bytes.


@dataclass(frozen=True)
class Result:
    """Our figure, beside the best eager baseline's and the best compiled one's."""

    case: str
    backward: bool
    ours: float
    eager: Entry
    compiled: Entry

    @property
    def best(self) -> float:
        return min(self.eager.amount, self.compiled.amount)


@dataclass(frozen=True)
class Machine:
    """What torch's own kernels reach, per second."""

    bytes_read: float
    bytes_written: float
    operations: float


def in_fresh_process(environment: Mapping[str, str], job: Callable[..., T], *args: object) -> T:
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, spawn, torch.set_num_threads, (torch.get_num_threads(),))
    with mock.patch.dict(os.environ, environment), pool:
        return pool.submit(job, *args).result()


def _call(function: Function, inputs: Sequence[Tensor], backward: bool) -> Call:
    if not backward:
        detached = [tensor.detach() for tensor in inputs]
        return lambda: function(*detached)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    upstream = torch.rand_like(function(*inputs))

    def forward_and_backward() -> object:
        out = function(*inputs)
        return out, torch.autograd.grad(out, leaves, upstream)

    return forward_and_backward


def _baselines(
    case: Case, inputs: Sequence[Tensor], backward: bool, compiled: bool
) -> Iterator[tuple[str, Call]]:
    for baseline in case.baselines:
        function = baseline.function
        if compiled:
            function = torch.compile(function, dynamic=False)
        yield baseline.name, _call(function, baseline.prepare(inputs), backward)


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _race_case(case: Case, size: Size, backward: bool) -> Result:
    torch.compiler.reset()
    inputs = case.inputs(*size)
    # Some baselines take ten times as long as others, so a short heat picks the finalists.
    (eager_name, eager), (compiled_name, compiled) = (
        min(
            _baselines(case, inputs, backward, compiled),
            key=lambda entrant: min(_seconds(entrant[1]) for _ in range(3)),
        )
        for compiled in (False, True)
    )
    ours = _call(case.ours, inputs, backward)
    times = race({"ours": ours, "eager": eager, "compiled": compiled}, seconds=1.5)
    entries = Entry(eager_name, times["eager"]), Entry(compiled_name, times["compiled"])
    return Result(case.name, backward, times["ours"], *entries)


def race_baselines(size: Size) -> list[Result]:
    return [_race_case(case, size, backward) for case in CASES for backward in (False, True)]


def race_sizes() -> list[tuple[float, float]]:
    """Each case's time with backward, at the usual size and at ten times the pixels."""
    results = []
    for case in CASES:
        calls = {str(s): _call(case.ours, case.inputs(*s), True) for s in (SQUARE, TEN_TIMES)}
        small, large = race(calls).values()
        results.append((small, large))
    return results


def measure_machine() -> Machine:
    beyond_the_caches, matrix = torch.rand(2**27), torch.rand(2048, 2048)
    calls = (beyond_the_caches.sum, lambda: beyond_the_caches.fill_(1), lambda: matrix @ matrix)
    read, write, multiply = (min(_seconds(call) for _ in range(8)) for call in calls)
    size = beyond_the_caches.nbytes
    return Machine(size / read, size / write, 2 * len(matrix) ** 3 / multiply)


# With this, glibc returns every large block when it is freed, so resident memory is live memory.
EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def peak_bytes(call: Call) -> int:
    """The growth in resident memory, which also sees buffers that torch does not allocate."""

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    call()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the mark.
    before = high_water()
    call()
    return high_water() - before


def measure_memory() -> list[tuple[Result, int]]:
    """Each case's peak with backward, and our peak at ten times the pixels. Needs Linux."""
    results = []
    for case in CASES:
        torch.compiler.reset()
        inputs = case.inputs(*SQUARE)
        eager, compiled = (
            min(
                (Entry(name, peak_bytes(call)) for name, call in _baselines(case, inputs, True, c)),
                key=lambda entry: entry.amount,
            )
            for c in (False, True)
        )
        ours = peak_bytes(_call(case.ours, inputs, True))
        large = peak_bytes(_call(case.ours, case.inputs(*TEN_TIMES), True))
        results.append((Result(case.name, True, ours, eager, compiled), large))
    return results
