"""Watches and disturbs the simulated driver that this process has preloaded."""

import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

CUDA_ERROR_UNKNOWN = 999
THREAD_ORDERS = ("forward", "backward", "shuffled")


@dataclass(frozen=True)
class Launch:
    kernel: str
    device: int
    in_primary_context: bool
    stream: int  # As torch.cuda.Stream.cuda_stream gives it.
    thread: int  # As threading.get_native_id gives it.
    grid: list[int]
    block: list[int]
    arguments: list[int]  # Addresses, and the bits of scalars.
    widest_load: int  # Bytes of global memory; zero if the kernel has not run yet.
    widest_store: int
    bytes_loaded: int  # From global memory, by all threads, as if there were no cache.
    bytes_stored: int
    shared_bytes: int  # For each block.
    ptx_address: int
    counts: list[float]  # The fields of Counts, if it was sampled.

    @property
    def ptx(self) -> str:
        return ctypes.string_at(self.ptx_address).decode()


class Counts(NamedTuple):
    """As in csrc/ptx.h."""

    slots: float
    wavefronts: float
    l2_bytes: float
    memory_bytes: float
    atomic_sectors: float
    atomics_at_one_place: float
    slots_in_a_warp: float
    waits_in_a_warp: float


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    peak_bytes: int = 0  # From the driver, beyond those that were allocated before.

    @property
    def bytes_moved(self) -> int:
        return sum(launch.bytes_loaded + launch.bytes_stored for launch in self.launches)


@cache
def library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    process.simulator_report.restype = ctypes.c_char_p
    process.simulator_cancel_failure.restype = ctypes.c_bool
    return process


def calls() -> Counter[str]:
    """How often each driver and runtime function has been called in this process."""
    return Counter(dict(_report()["calls"]))


@contextmanager
def record(sampled: bool = False) -> Iterator[Recording]:
    """Collects the launches and calls of every thread. They can be read after the block.

    A launch that is `sampled` runs only a few blocks, and so gives wrong values.
    """
    recording, before = Recording(), calls()
    library().simulator_set_recording(True, sampled)
    try:
        yield recording
    finally:
        library().simulator_set_recording(False, False)
        recording.launches = [Launch(**fields) for fields in _report()["launches"]]
        recording.calls, recording.peak_bytes = calls() - before, _report()["peak_bytes"]


@contextmanager
def failing(call: str, *, after: int = 0, status: int = CUDA_ERROR_UNKNOWN) -> Iterator[None]:
    """Makes `call` fail once, `after` that many successes. It is an error if it never does."""
    library().simulator_plan_failure(call.encode(), after, status)
    try:
        yield
    finally:
        never_failed = library().simulator_cancel_failure()
    assert not never_failed, f"{call} was not called {after + 1} time(s)"


@contextmanager
def thread_order(order: str) -> Iterator[None]:
    """How the threads of each block that is launched take their turns between two barriers."""
    library().simulator_set_thread_order(THREAD_ORDERS.index(order))
    try:
        yield
    finally:
        library().simulator_set_thread_order(0)


def set_compute_capability(device: int, major: int, minor: int) -> None:
    library().simulator_set_compute_capability(device, major, minor)


def context_depth() -> int:
    """How many contexts this thread has on its stack."""
    return int(library().simulator_context_depth())


def _report() -> Any:
    return json.loads(library().simulator_report())
