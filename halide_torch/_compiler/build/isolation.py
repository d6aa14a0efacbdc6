"""Runs build jobs in child processes, since Halide's compiler can abort its own."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..cures import with_cure
from ..errors import BuildError
from .limits import BUILD_MEGABYTES, BUILD_SECONDS, Limit

Job = Callable[[], Any]

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_MEASUREMENTS = 0.1


class TimedOut(BuildError):
    pass


def run_isolated(
    jobs: Sequence[Job],
    *,
    workers: int | None = None,
    time_limit: float | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Generator[tuple[int, Any], None, None]:
    """Yields each job's index with its result, or its BuildError, as they finish.

    A fork sees generators that were defined in a notebook and cannot be imported.
    Windows has no fork, so there the jobs run here, one by one and without limits.
    """
    if not hasattr(os, "fork"):
        yield from ((index, _outcome(job)) for index, job in enumerate(jobs))
        return
    seconds, megabytes = time_limit or BUILD_SECONDS.value(), BUILD_MEGABYTES.value()
    waiting = list(enumerate(jobs))[::-1]
    running: dict[int, _Child] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (workers or available_cores()):
                index, job = waiting.pop()
                running[index] = _Child(job)
            time.sleep(0.002)
            while_waiting()
            for index, child in list(running.items()):
                if child.finished():
                    yield index, running.pop(index).result()
                elif time.monotonic() - child.started > seconds:
                    running.pop(index).kill()
                    cure = "" if time_limit else _cure(BUILD_SECONDS)
                    yield index, TimedOut(f"it took more than {seconds:g} s{cure}")
                elif child.megabytes_taken() > megabytes:
                    running.pop(index).kill()
                    problem = f"it took more than {megabytes:g} MB of memory"
                    yield index, BuildError(problem + _cure(BUILD_MEGABYTES))
    finally:
        for child in running.values():
            child.kill()


def _cure(limit: Limit) -> str:
    return (
        ". Look for a Python loop in generate() that an RDom could replace, or split the "
        f"operator in two; or raise {limit.variable}"
    )


def _resident_megabytes(process: int) -> float:
    """Only Linux tells."""
    with contextlib.suppress(OSError):
        _, resident, of_files, *_ = map(int, Path(f"/proc/{process}/statm").read_text().split())
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return 0


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _outcome(job: Job) -> Any:
    try:
        return job()
    except BuildError as error:
        return error
    except Exception as error:
        ours = str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = "".join(traceback.format_list(theirs))
        return BuildError(
            f"{type(error).__name__}: {with_cure(str(error).strip())}\n{place}".strip()
        )


class _Child:
    def __init__(self, job: Job) -> None:
        # Files, since a pipe stays open in any sibling that another thread forks meanwhile.
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._status = 0
        self.started, self._inherited = time.monotonic(), _resident_megabytes(os.getpid())
        self._measured, self._taken = self.started, 0.0
        with warnings.catch_warnings():
            # The child touches none of the locks that other threads may hold.
            warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            self._run(job)

    def _run(self, job: Job) -> NoReturn:
        try:
            os.setpgid(0, 0)  # So that the C++ compiler can be killed with it.
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # It would wait for threads that a fork does not copy.
            sys.setrecursionlimit(20_000)
            for descriptor in (1, 2):
                os.dup2(self._log.fileno(), descriptor)
            sys.stdout = sys.stderr = self._log
            faulthandler.disable()
            gc.disable()  # It could run the destructors of the parent's CUDA objects.
            warnings.resetwarnings()
            pickle.dump(_outcome(job), self._result)
            self._result.flush()
        finally:
            os._exit(0)

    def finished(self) -> bool:
        try:
            pid, self._status = os.waitpid(self._pid, os.WNOHANG)
        except ChildProcessError:  # The program ignores SIGCHLD.
            return True
        return pid != 0

    def megabytes_taken(self) -> float:
        if time.monotonic() > self._measured + _SECONDS_BETWEEN_MEASUREMENTS:
            self._measured = time.monotonic()
            self._taken = _resident_megabytes(self._pid) - self._inherited
        return self._taken

    def result(self) -> Any:
        with self._result, self._log:
            self._result.seek(0)
            self._log.seek(0)
            if pickled := self._result.read():
                return pickle.loads(pickled)
            code = os.waitstatus_to_exitcode(self._status)
            cause = signal.strsignal(-code) if code < 0 else "it exited"
            return BuildError(f"Halide's compiler crashed ({cause})\n{self._log.read()[-2000:]}")

    def kill(self) -> None:
        with self._result, self._log, contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError, PermissionError):  # No group yet.
                os.killpg(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
