"""Checks and times candidate kernels in a process of their own, which one of them may crash.

It is no fork, since a fork has neither torch's threads nor its CUDA context.
"""

import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._spec.operators import Layout, OperatorSpec
from .execute.call import Call
from .execute.kernels import open_library
from .execute.launch import Launch, Step
from .execute.validation import dtype_of

_SAMPLE_SECONDS, _RACE_SECONDS, _FEWEST_ROUNDS = 0.002, 0.2, 5
_PLAINLY_SLOWER = 1.3


class Trial(NamedTuple):
    spec: OperatorSpec  # Of its own pass.
    dtype: torch.dtype
    device: torch.device
    tensors: Sequence[Tensor]  # On the CPU.
    scalars: Sequence[float]
    outputs: Sequence[Tensor]  # On the meta device.
    layout: Layout

    @staticmethod
    def of(call: Call, layout: Layout) -> "Trial":
        """With random upstream gradients."""
        draw, tensors = torch.Generator().manual_seed(0), []
        for tensor, argument in zip(call.tensors, call.spec.tensors, strict=True):
            tensors.append(tensor.to("cpu", dtype_of(argument, call.dtype), copy=True))
            if argument.name.startswith("grad1_"):
                tensors[-1].normal_(generator=draw)
        form = torch.preserve_format if layout or call.spec.pointwise else torch.contiguous_format
        outputs = [
            torch.empty_like(output, dtype=dtype_of(argument, call.dtype), memory_format=form)
            for output, argument in zip(call.finals(), call.spec.outputs, strict=True)
        ]
        return Trial(
            call.spec, call.dtype, call.results.device, tensors, call.scalars, outputs, layout
        )


class Timing(NamedTuple):
    seconds: float  # The holder's.
    ratio: float  # The challenger's time over that.


class Trials(contextlib.AbstractContextManager["Trials"]):
    def __init__(self, calls: Sequence[Trial]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="halide-torch-")
        self._file = Path(self._folder.name, "calls.pt")
        torch.save((torch.get_num_threads(), list(calls)), self._file)
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()", self._file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def race(self, call: int, holder: Path, challenger: Path, seconds: float) -> Timing | str:
        """Or else what is wrong with the challenger."""
        process = self._process
        assert process.stdin and process.stdout
        watchdog = threading.Timer(seconds, process.kill)
        watchdog.start()
        try:
            pickle.dump((call, holder, challenger), process.stdin)
            process.stdin.flush()
            verdict: Timing | str = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._stop()
            self._process, verdict = self._start(), "it crashed or ran out of time"
        finally:
            watchdog.cancel()
        return verdict

    def _stop(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self._process.kill()

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A formula may print.
    threads, calls = torch.load(sys.argv[1], weights_only=False)
    torch.set_num_threads(threads)
    calls = [c._replace(tensors=[tensor.to(c.device) for tensor in c.tensors]) for c in calls]
    while True:
        number, *libraries = pickle.load(sys.stdin.buffer)
        try:
            verdict = _race(calls[number], *libraries)
        except RuntimeError as error:
            verdict = str(error)
        pickle.dump(verdict, replies)
        replies.flush()


def _run(call: Trial, library: Path, times: int = 1) -> tuple[float, list[Tensor]]:
    (kernel,) = open_library(library).kernels.values()
    steps = [Step(kernel._replace(layout=call.layout), range(len(call.outputs)))]
    launch = Launch(
        call.spec, steps, call.dtype, call.device, call.tensors, call.outputs, lambda _, t: t
    )
    start = time.perf_counter()
    for _ in range(times):
        outputs = launch.native.launch(launch.prepared, call.scalars, ())
    if call.device.type == "cuda":
        torch.cuda.synchronize(call.device)
    return (time.perf_counter() - start) / times, outputs


def _agree(expected: Tensor, actual: Tensor) -> bool:
    """To within what another order of additions explains."""
    expected, actual = expected.cpu(), actual.cpu()
    if not expected.is_floating_point():
        return torch.equal(expected, actual)
    finite = expected[expected.isfinite()].abs()
    slack = torch.finfo(expected.dtype).eps ** 0.5
    typical = finite.mean().item() if finite.numel() else 0
    return torch.allclose(actual, expected, slack, slack * typical, equal_nan=True)


def _race(call: Trial, holder: Path, challenger: Path) -> Timing | str:
    """They take turns, so that drift on the machine hits both alike."""
    results = (_run(call, library)[1] for library in (holder, challenger))
    if not all(map(_agree, *results)):
        return "its values differ"
    times = max(1, round(_SAMPLE_SECONDS / _run(call, holder)[0]))
    rounds: list[Timing] = []
    deadline = time.perf_counter() + _RACE_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        order = -1 if len(rounds) % 2 else 1
        pair = [_run(call, library, times)[0] for library in (holder, challenger)[::order]][::order]
        rounds.append(Timing(pair[0], pair[1] / pair[0]))
        if len(rounds) > 1 and min(each.ratio for each in rounds) > _PLAINLY_SLOWER:
            break
    return Timing(*map(statistics.median, zip(*rounds, strict=True)))
