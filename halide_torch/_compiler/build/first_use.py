"""Builds one kernel when it is first called, as a shared library in the user's cache."""

import contextlib
import functools
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ..._spec.operators import KernelId, Manifest, Saved, order_of
from ..._spec.schedule_files import TunedSchedule
from ..errors import BuildError
from ..frontend.declaration import Declaration
from ..frontend.generators.running import prepare_to_read
from ..rewrites.choices import Question
from .cache import Cache, Entry, digest, open_cache
from .extern import ExternCode
from .identity import identity_of
from .isolation import Job, TimedOut, run_isolated
from .kernels import (
    KernelRequest,
    build_kernel,
    build_runtime,
    compiler_version,
    find_saved,
    formula_digest,
    runtime_name,
)
from .linking import SHARED_SUFFIX, Library

Candidate: TypeAlias = tuple[Path, dict[str, Question]]

AUTOSCHEDULER_SECONDS = 60.0
_QUIET_SECONDS = 3.0


def build_shared_library(request: KernelRequest) -> Path:
    """Raises BuildError."""
    cache, declaration = open_cache(), request.declaration
    compiler_version()  # Once, for every child.
    prepare_to_read()

    def build() -> Entry:
        kernel = build_kernel(request, cache)
        # generate() runs anew for each kernel, and all must be of the formula that names the op.
        if declaration.identity and identity_of(declaration)[0] != declaration.identity:
            raise BuildError(
                "what generate() computes has changed since the operator's first use; define the "
                "operator again"
            )
        return kernel

    return _linked(request, *_with_runtime(request, build, cache), cache)


def build_autoscheduled_library(request: KernelRequest, automatic: Path) -> Path | None:
    """None, with a warning, if the autoscheduler fails or runs out of time."""
    cache, name = open_cache(), request.declaration.schedule
    marker = f"too_slow_{digest(automatic.name, name, AUTOSCHEDULER_SECONDS)}"
    try:
        if earlier := cache.find(marker):
            raise BuildError(earlier.facts)
        kernel, runtime = _with_runtime(request, _job(request, cache), cache, AUTOSCHEDULER_SECONDS)
        return _linked(request, kernel, runtime, cache)
    except BuildError as error:
        problem = str(error)
        if isinstance(error, TimedOut):
            cache.get(marker, lambda _: problem)
    warnings.warn(f"{name} gave no schedule, so the automatic one is used: {problem}", stacklevel=2)
    return None


def build_candidate(request: KernelRequest) -> Candidate:
    cache = open_cache()
    kernel, runtime = _with_runtime(request, _job(request, cache), cache)
    questions = {name: Question(*question) for name, question in kernel.facts["questions"].items()}
    return _linked(request, kernel, runtime, cache), questions


def build_candidates(requests: Sequence[KernelRequest], seconds: float) -> list[Candidate | None]:
    """None for each that fails, or is not built in time."""
    jobs = [functools.partial(build_kernel, request, open_cache()) for request in requests]
    outcomes = dict(run_isolated(jobs, time_limit=max(seconds, 1e-3)))
    built = (isinstance(outcomes[index], Entry) for index in range(len(requests)))
    return [build_candidate(r) if ok else None for r, ok in zip(requests, built, strict=True)]


def formula_of(declaration: Declaration, dtype: str) -> str:
    ((_, formula),) = run_isolated([functools.partial(formula_digest, declaration, dtype)])
    return formula if isinstance(formula, str) else ""


def saved_by(
    declaration: Declaration, kernel: KernelId, mask: int, sizes: Mapping[str, int]
) -> tuple[Saved, ...]:
    """Nothing, if that cannot be found; building the kernels reports why."""
    prepare_to_read()
    ((_, saved),) = run_isolated([functools.partial(find_saved, declaration, kernel, mask, sizes)])
    return saved if isinstance(saved, tuple) else ()


def current_schedules(declaration: Declaration) -> list[TunedSchedule]:
    """Those in its schedule file that were made for its formula. Warns if its family has none."""
    current = [s for s in declaration.tuned if s.formula == formula_of(declaration, s.dtype)]
    if declaration.tuned and not any(
        s.formula == formula_of(member, s.dtype)
        for member in (declaration, *declaration.family())
        for s in declaration.tuned
    ):
        warnings.warn(
            f"{declaration.spec.name}: its schedule file was made for another formula, and is "
            "ignored; run ht.tune again",
            stacklevel=2,
        )
    return current


def _job(request: KernelRequest, cache: Cache) -> Job:
    return functools.partial(build_kernel, request, cache)


def _with_runtime(
    request: KernelRequest, job: Job, cache: Cache, time_limit: float | None = None
) -> tuple[Entry, Entry]:
    """The job's kernel, and Halide's runtime."""
    if runtime := cache.find(runtime_name()):  # That saves a process.
        return _run(request, [job], cache, time_limit)[0], runtime
    jobs: list[Job] = [job, functools.partial(build_runtime, cache)]
    kernel, runtime = _run(request, jobs, cache, time_limit)
    assert runtime
    return kernel, runtime


def _linked(request: KernelRequest, kernel: Entry, runtime: Entry, cache: Cache) -> Path:
    if kernel.built and not order_of(request.kernel.path):
        for message in kernel.facts["warnings"]:
            warnings.warn(f"{request.describe()}: {message}", RuntimeWarning, stacklevel=2)

    library = Library(Manifest([], {}, {}), [], runtime)
    library.add(request.kernel, kernel)
    if kernel.facts["stages"]:  # As a job, which announces itself: torch's headers are slow.
        (entry,) = _run(request, [functools.partial(_link_extern, request, library, cache)], cache)
        return Path(entry.file(SHARED_SUFFIX))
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


def _run(
    request: KernelRequest, jobs: Sequence[Job], cache: Cache, time_limit: float | None = None
) -> list[Any]:
    deadline = time.monotonic() + _QUIET_SECONDS

    def announce() -> None:
        nonlocal deadline
        if time.monotonic() > deadline:
            deadline = float("inf")
            print(
                f"halide-torch: compiling {request.describe()}; cached after this", file=sys.stderr
            )

    outcomes: dict[int, Any] = {}
    running = run_isolated(jobs, time_limit=time_limit, while_waiting=announce)
    try:
        with contextlib.closing(running):
            for index, outcome in running:
                if isinstance(outcome, BuildError):
                    raise type(outcome)(f"cannot build {request.describe()}: {outcome}")
                outcomes[index] = outcome
    finally:
        if len(outcomes) < len(jobs) or any(getattr(o, "built", False) for o in outcomes.values()):
            cache.tidy()
    return [outcomes[index] for index in range(len(jobs))]
