"""Builds one kernel when it is first called, as a shared library in the user's cache."""

import functools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._spec import KernelId, KernelTraits, Manifest
from .cache import Cache, Entry, digest, user_cache_folder
from .declaration import Declaration
from .errors import BuildError
from .extern import ExternCode
from .extern_stages import build_kernel, verify
from .isolation import Job, TimedOut, run_isolated
from .kernel import KernelRequest, build_runtime
from .linking import SHARED_SUFFIX, Library
from .verification import Example, derived_steps

AUTOSCHEDULER_SECONDS = 60.0
_QUIET_SECONDS = 3.0


def build_shared_library(declaration: Declaration, kernel: KernelId, example: Example) -> Path:
    """Raises BuildError."""
    cache = open_cache()
    request = KernelRequest(declaration, kernel)
    checks: list[Job] = [
        functools.partial(verify, declaration, path, cache, example)
        for path in derived_steps(declaration, kernel.path)
    ]
    return _build(request, cache, checks)


def build_autoscheduled_library(
    declaration: Declaration, kernel: KernelId, example: Example, automatic: Path
) -> Path | None:
    """None, with a warning, if the autoscheduler fails or runs out of time."""
    cache = open_cache()
    marker = f"too_slow_{digest(automatic.name, declaration.schedule, AUTOSCHEDULER_SECONDS)}"
    request = KernelRequest(declaration, kernel, estimates=example.sizes)
    try:
        if earlier := cache.find(marker):
            raise BuildError(earlier.facts)
        return _build(request, cache, [], AUTOSCHEDULER_SECONDS)
    except BuildError as error:
        problem = str(error)
        if isinstance(error, TimedOut):
            cache.get(marker, lambda _: problem)
    message = f"{declaration.schedule} gave no schedule, so the automatic one is used: {problem}"
    warnings.warn(message, stacklevel=2)
    return None


def _build(
    request: KernelRequest, cache: Cache, checks: Sequence[Job], time_limit: float | None = None
) -> Path:
    jobs: list[Job] = [*checks, functools.partial(build_kernel, request, cache)]
    jobs.append(functools.partial(build_runtime, cache))
    *_, kernel, runtime = _run(request, jobs, time_limit)
    if kernel.built and not request.kernel.path:
        for message in kernel.facts["warnings"]:
            warnings.warn(f"{request.describe()}: {message}", RuntimeWarning, stacklevel=2)

    manifest = Manifest([], {request.kernel: (0, KernelTraits(*kernel.facts["traits"]))}, {})
    library = Library(manifest, [kernel], runtime)
    if kernel.facts["stages"]:  # As a job, which announces itself: torch's headers are slow.
        (entry,) = _run(request, [functools.partial(_link_extern, request, library, cache)], None)
        return entry.file(SHARED_SUFFIX)
    try:
        return _link(library, cache, library.link).file(SHARED_SUFFIX)
    except BuildError as error:
        raise BuildError(f"cannot build {request.describe()}: {error}") from None


def _link(library: Library, cache: Cache, link: Callable[[Path], None], *key: str) -> Entry:
    name = f"library_{digest(library.wrapper_source(), library.runtime.name, *key)}"
    return cache.get(name, lambda folder: link(folder / (name + SHARED_SUFFIX)))


def _link_extern(request: KernelRequest, library: Library, cache: Cache) -> Entry:
    code = ExternCode(request.declaration, request.kernel.target == "cuda")
    link = functools.partial(code.link, library, cache=cache, relocatable=False)
    return _link(library, cache, link, code.fingerprint())


def _run(request: KernelRequest, jobs: Sequence[Job], time_limit: float | None) -> list[Entry]:
    deadline = time.monotonic() + _QUIET_SECONDS

    def announce() -> None:
        nonlocal deadline
        if time.monotonic() > deadline:
            deadline = float("inf")
            print(
                f"halide-torch: compiling {request.describe()}; cached after this", file=sys.stderr
            )

    outcomes: dict[int, Any] = {}
    for index, outcome in run_isolated(jobs, time_limit=time_limit, while_waiting=announce):
        if isinstance(outcome, BuildError):
            raise type(outcome)(f"cannot build {request.describe()}: {outcome}")
        outcomes[index] = outcome
    return [outcomes[index] for index in range(len(jobs))]


def open_cache() -> Cache:
    folder = user_cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache {folder} ({error.strerror}), so new kernels are "
            "not kept; set HALIDE_TORCH_CACHE to move it",
            stacklevel=2,
        )
        return Cache(Path(_temporary_folder().name), read_only=folder)
    return Cache(folder)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="halide-torch-", ignore_cleanup_errors=True)
