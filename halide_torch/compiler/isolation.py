"""Runs build jobs in child processes, since Halide's compiler can abort its own."""

import contextlib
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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from .errors import BuildError

Job = Callable[[], Any]


class TimedOut(BuildError):
    pass


def run_isolated(
    jobs: Sequence[Job],
    *,
    workers: int | None = None,
    time_limit: float | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[tuple[int, Any]]:
    """Yields each job's index with its result, or its BuildError, as they finish.

    A fork sees generators that were defined in a notebook and cannot be imported. It also leaves
    this process's counters for Halide's automatic names alone, which keeps cache keys stable.
    Windows has no fork, so there the jobs run here, one by one.
    """
    if not hasattr(os, "fork"):
        yield from ((index, _outcome(job)) for index, job in enumerate(jobs))
        return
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
                if time_limit is not None and time.monotonic() - child.started > time_limit:
                    running.pop(index).kill()
                    yield index, TimedOut(f"it took more than {time_limit:g} s")
                elif child.finished():
                    yield index, running.pop(index).result()
    finally:
        for child in running.values():
            child.kill()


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
        ours = os.path.dirname(__file__)
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = "".join(traceback.format_list(theirs))
        return BuildError(f"{type(error).__name__}: {str(error).strip()}\n{place}".strip())


class _Child:
    def __init__(self, job: Job) -> None:
        # Files, since a pipe stays open in any sibling that another thread forks meanwhile.
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._status = 0
        self.started = time.monotonic()
        with warnings.catch_warnings():
            # The child touches none of the locks that other threads may hold.
            warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            self._run(job)

    def _run(self, job: Job) -> NoReturn:
        try:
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
            os.waitpid(self._pid, 0)
