"""Builds every kernel of some operators, for the extension or for a wheel."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ..._spec.operators import DerivativePath, KernelId, Manifest, OperatorSpec, order_of
from ..._spec.sizes import SHORT, SizeClass, widened
from ..codegen import targets
from ..errors import BuildError, Refusal
from ..frontend.declaration import Declaration
from .cache import Cache, Entry
from .first_use import current_schedules
from .isolation import Job, run_isolated
from .kernels import KernelRequest, build_kernel, build_runtime
from .linking import Library
from .verification import verify


def derivative_paths(spec: OperatorSpec) -> Iterator[DerivativePath]:
    """One gradient per kernel, so that a call can run just those that it needs."""

    def steps_from(path: DerivativePath) -> list[DerivativePath]:
        tensors = spec.derivative(path).tensors
        return [(*path, 1 << index) for index, tensor in enumerate(tensors) if tensor.floating]

    yield ()
    if spec.gradient in ("derived", "manual") and any(output.floating for output in spec.outputs):
        for path in steps_from(()):
            yield path
            if spec.gradient == "derived" and not spec.partials:
                yield from steps_from(path)


def build_library(
    declarations: Sequence[Declaration],
    cache: Cache,
    *,
    variants: Sequence[str] | None = None,
    emit: tuple[str, ...] = (),
    workers: int | None = None,
    host: str = targets.HOST,
) -> Library:
    """Derivatives and CUDA kernels that are refused are left out, with the reason."""
    declarations = [member for declaration in declarations for member in declaration.family()]
    paths = [(d, path) for d in declarations for path in derivative_paths(d.spec)]
    derived = [(d, path) for d, path in paths if len(path) > bool(d.backward)]
    jobs: list[Job] = [functools.partial(verify, d, path, cache) for d, path in derived]
    labels = [f"gradient of {d.spec.key}" for d, _ in derived]
    jobs.append(functools.partial(build_runtime, cache, host))
    *verdicts, runtime = _run("checking", jobs, [*labels, "Halide's runtime"], workers)
    if isinstance(runtime, BuildError):
        raise runtime
    unverified = {
        (d.spec.key, path): str(verdict)
        for (d, path), verdict in zip(derived, verdicts, strict=True)
        if verdict is not None
    }

    manifest = Manifest([declaration.spec for declaration in declarations], {}, {})
    manifest.self_scheduled = [d.spec.key for d in declarations if not d.is_free_form]
    manifest.docs = {d.spec.key: doc for d in declarations if (doc := d.generator.__base__.__doc__)}
    requests = []
    for declaration, path in paths:
        spec = declaration.spec
        batch = spec.own_batch if declaration.is_free_form else ()
        reason = unverified.get((spec.key, path[:1])) or unverified.get((spec.key, path))
        for dtype in dict.fromkeys(map(spec.derivative(path).kernel_dtype, spec.dtypes)):
            for target in variants or targets.all_targets(host):
                kernel = KernelId(spec.key, batch + path, dtype, target)
                if reason:
                    manifest.refusals[kernel] = reason
                else:
                    requests.append(
                        KernelRequest(
                            declaration, kernel, emit, answers={}, host=host, for_package=True
                        )
                    )

    jobs = [functools.partial(build_kernel, request, cache) for request in requests]
    outcomes = _run("compiling", jobs, [request.describe() for request in requests], workers)
    library = Library(manifest, [], runtime)
    for request, outcome in zip(requests, outcomes, strict=True):
        if isinstance(outcome, Entry):
            library.add(request.kernel, outcome)
        elif isinstance(outcome, Refusal) or order_of(request.kernel.path) > 1:
            manifest.refusals[request.kernel] = str(outcome)
        else:
            raise BuildError(f"cannot build {request.describe()}: {outcome}")
    for operator, reason in dict.fromkeys((k.operator, r) for k, r in manifest.refusals.items()):
        print(f"warning: {operator}: {reason}", file=sys.stderr)
    return library


def build_tuned(declaration: Declaration, cache: Cache) -> list[tuple[SizeClass, Library]]:
    """Kernels for the sizes in its schedule file, and for those nearby."""
    requests = []
    batches = {dims[0] for output in declaration.spec.outputs if (dims := output.dims)}
    for schedule in current_schedules(declaration) if not declaration.sources else ():
        fixed = {s for s, _, size in schedule.size_class if size <= SHORT and s not in batches}
        classes = dict.fromkeys([schedule.size_class, widened(schedule.size_class, fixed)])
        for size_class, (path, answers), target in itertools.product(
            classes, schedule.passes.items(), targets.all_targets()
        ):
            if schedule.covers(
                kernel := KernelId(declaration.spec.key, path, schedule.dtype, target)
            ):
                requests.append(KernelRequest(declaration, kernel, (), size_class, answers))
    jobs = [functools.partial(build_kernel, request, cache) for request in requests]
    outcomes = _run("compiling tuned", jobs, [request.describe() for request in requests], None)
    libraries: dict[SizeClass, Library] = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        if not isinstance(outcome, Entry):
            raise BuildError(f"cannot build {request.describe()} as it was tuned: {outcome}")
        empty = Library(Manifest([], {}, {}), [], build_runtime(cache))
        libraries.setdefault(request.size_class, empty).add(request.kernel, outcome)
    return list(libraries.items())


def _run(verb: str, jobs: Sequence[Job], labels: Sequence[str], workers: int | None) -> list[Any]:
    outcomes: list[Any] = [None] * len(jobs)
    terminal = sys.stderr.isatty()
    for done, (index, outcome) in enumerate(run_isolated(jobs, workers=workers), start=1):
        outcomes[index] = outcome
        line = f"[{done}/{len(jobs)}] {verb} {labels[index]}"
        if terminal:
            print(f"\r{line}\033[K", end="\n" * (done == len(jobs)), file=sys.stderr, flush=True)
        elif isinstance(outcome, Entry) and outcome.built:
            print(line, file=sys.stderr, flush=True)
    return outcomes
