"""Builds the common kernels of some operators, for the extension or for a wheel."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..._spec.operators import (
    CPU_VARIANTS,
    FLOATING_DTYPES,
    DerivativePath,
    KernelId,
    KernelTraits,
    Manifest,
    OperatorSpec,
    ProgramId,
    bits_of,
    mask_of,
    order_of,
    with_gradients,
)
from ..binding import targets
from ..errors import BuildError, Refusal
from ..frontend.declaration import Declaration
from ..frontend.reading import read
from ..ir.serialization import serialized
from .cache import Cache, Entry
from .identity import identified
from .isolation import Job
from .kernels import KernelRequest, build_kernel, build_runtime
from .linking import Library
from .progress import run_all
from .verification import verify

_Pass = tuple[Declaration, DerivativePath]


def _floating(spec: OperatorSpec) -> int:
    return mask_of(tensor.floating for tensor in spec.tensors)


def _paths(spec: OperatorSpec) -> Iterator[DerivativePath]:
    """A kernel for each gradient, so that a call runs just those it needs; and one for its own."""
    yield ()
    if spec.gradient in ("derived", "manual") and any(output.floating for output in spec.outputs):
        for bit in bits_of(_floating(spec)):
            yield (bit,)
            if spec.gradient == "derived" and not spec.partials:
                yield (bit, _floating(spec.derivative((bit,))))


def _joined(spec: OperatorSpec, path: DerivativePath) -> DerivativePath:
    """Two pointwise gradients share their work, and a call that needs one wastes only a write."""
    pair = spec.pointwise and len(bits_of(_floating(spec))) == 2
    derived = spec.gradient == "derived" and not spec.partials
    return (_floating(spec),) if pair and derived and len(path) == 1 else path


def members_of(declarations: Sequence[Declaration]) -> list[Declaration]:
    return identified([member for declaration in declarations for member in declaration.family()])


def build_library(
    members: Sequence[Declaration],
    cache: Cache,
    *,
    variants: Sequence[str] | None = None,
    dtypes: Sequence[str] = FLOATING_DTYPES,
    emit: tuple[str, ...] = (),
    workers: int | None = None,
    host: str = targets.HOST,
) -> Library:
    """Derivatives and CUDA kernels that are refused are left out, with the reason."""
    variants = variants or targets.all_targets(host)
    passes = [(member, path) for member in members for path in _paths(member.spec)]
    runtime_job = ("Halide's runtime", functools.partial(build_runtime, cache, host))
    (runtime,), unverified = _verified(passes, cache, workers, [runtime_job])
    if isinstance(runtime, BuildError):
        raise runtime
    library = Library(Manifest([], {}, {}), [], runtime)
    manifest = library.manifest
    describe(members, manifest, workers, host)

    requests = [
        KernelRequest(member, kernel, emit=emit, answers={}, host=host)
        for member in members
        for path in dict.fromkeys(_joined(member.spec, path) for path in _paths(member.spec))
        for kernel in _kernels(member, path, variants, dtypes)
    ]
    while requests:
        refused = {r.kernel: why for r in requests if (why := _reason(r.kernel, unverified))}
        allowed = [request for request in requests if request.kernel not in refused]
        kernels = (request.kernel for request in allowed)
        outcomes = refused | dict(zip(kernels, compile_all(allowed, cache, workers), strict=True))
        requests = [apart for r in requests for apart in _taken(r, outcomes[r.kernel], library)]
        singles = {(r.kernel.operator, _gradients(r.kernel)): r.declaration for r in requests}
        passes = [(member, path) for (_, path), member in singles.items()]
        unverified |= _verified(passes, cache, workers)[1]
    for operator, reason in dict.fromkeys((k.operator, r) for k, r in manifest.refusals.items()):
        print(f"warning: {operator}: {reason}", file=sys.stderr)
    return library


def _kernels(
    member: Declaration, path: DerivativePath, variants: Sequence[str], dtypes: Sequence[str]
) -> Iterator[KernelId]:
    """What is seldom run goes without the widest vectors."""
    spec = member.spec
    batch = spec.own_batch if member.is_free_form else ()
    typed = all(argument.dtype for argument in spec.tensors)  # Then torch's default dtype decides.
    offered = [dtype for dtype in spec.dtypes if typed or dtype in dtypes]
    computed = dict.fromkeys(map(spec.derivative(path).kernel_dtype, offered))
    if "cuda" in variants and member.is_free_form and not member.sources and len(path) < 2:
        halves = (dtype for dtype in offered if dtype not in computed)
        yield from (KernelId(spec.key, batch + path, dtype, "cuda") for dtype in halves)
    for dtype, target in itertools.product(computed, variants):
        plain = dtype == "float64" or (path and spec.strided and dtype != "float32")
        wider = ("avx2", "avx512") if len(path) > 1 else ("avx512",) if plain else ()
        if target not in wider:
            yield KernelId(spec.key, batch + path, dtype, target)


def _taken(request: KernelRequest, outcome: Any, library: Library) -> list[KernelRequest]:
    """Gives the requests to try instead, where one gradient would spoil the others beside it."""
    kernel = request.kernel
    bits = bits_of(kernel.path[-1]) if order_of(kernel.path) else []
    built = isinstance(outcome, Entry)
    if len(bits) > 1 and (not built or KernelTraits(*outcome.facts["traits"]).atomic):
        paths = (with_gradients(kernel.path, bit) for bit in bits)
        return [replace(request, kernel=kernel._replace(path=path)) for path in paths]
    if built:
        library.add(kernel, outcome)
    elif isinstance(outcome, Refusal | str) or order_of(kernel.path) > 1:
        # A variant that has no kernel of its own shares the refusal of those below it.
        same = (
            CPU_VARIANTS[CPU_VARIANTS.index(kernel.target) :]
            if kernel.target != "cuda"
            else ["cuda"]
        )
        library.manifest.refusals |= {kernel._replace(target=t): str(outcome) for t in same}
    else:
        raise BuildError(f"cannot build {request.describe()}: {outcome}")
    return []


def _gradients(kernel: KernelId) -> DerivativePath:
    return tuple(step for step in kernel.path if step > 0)


def _reason(kernel: KernelId, unverified: dict[tuple[str, DerivativePath], str]) -> str | None:
    path = _gradients(kernel)
    needed = [*((bit,) for step in path[:1] for bit in bits_of(step)), path]
    return next(filter(None, (unverified.get((kernel.operator, each)) for each in needed)), None)


def _verified(
    passes: Sequence[_Pass],
    cache: Cache,
    workers: int | None,
    beside: Sequence[tuple[str, Job]] = (),
) -> tuple[list[Any], dict[tuple[str, DerivativePath], str]]:
    """The outcomes of the jobs `beside`, and what is wrong with any derived pass."""
    derived = [(d, path) for d, path in passes if len(path) > bool(d.backward)]
    jobs = [
        (f"gradient of {d.spec.key}", functools.partial(verify, d, path, cache))
        for d, path in derived
    ]
    outcomes = run_all("checking", [*beside, *jobs], workers)
    verdicts = zip(derived, outcomes[len(beside) :], strict=True)
    return outcomes[: len(beside)], {(d.spec.key, p): str(v) for (d, p), v in verdicts if v}


def compile_all(
    requests: Sequence[KernelRequest], cache: Cache, workers: int | None = None
) -> list[Any]:
    jobs = [(r.describe(), functools.partial(build_kernel, r, cache)) for r in requests]
    return run_all("compiling", jobs, workers)


def describe(
    members: Sequence[Declaration],
    manifest: Manifest,
    workers: int | None,
    host: str = targets.HOST,
) -> None:
    """Adds their specs, and the Programs from which any other kernel can be compiled."""
    manifest.operators += [member.spec for member in members]
    manifest.self_scheduled += [member.spec.key for member in members if not member.is_free_form]
    manifest.docs |= {m.spec.key: doc for m in members if (doc := m.written.__doc__)}
    portable = [member for member in members if not member.sources]
    jobs = [(m.spec.key, functools.partial(_programs, m, host)) for m in portable]
    for member, programs in zip(portable, run_all("reading", jobs, workers), strict=True):
        if isinstance(programs, BuildError):
            raise BuildError(f"cannot build {member.spec.key}: {programs}")
        manifest.programs |= programs


def _programs(member: Declaration, host: str) -> dict[ProgramId, str]:
    spec, variants, programs = member.spec, targets.all_targets(host), dict[ProgramId, str]()
    dtypes = dict.fromkeys(map(spec.kernel_dtype, spec.dtypes))
    for backward, dtype, variant in itertools.product(
        {False, bool(member.backward)}, dtypes, variants
    ):
        target = targets.halide_target(variant, host)
        first = programs.get(ProgramId(spec.key, backward, dtype, variants[0]))
        if first and member.is_function and not backward:  # A function cannot see the target.
            programs[ProgramId(spec.key, backward, dtype, variant)] = first
            continue
        with contextlib.suppress(Refusal):
            program = read(member, backward, dtype, target, 1).program
            if not any(stage.extern for stage in program.stages.values()):
                programs[ProgramId(spec.key, backward, dtype, variant)] = serialized(program)
    return programs
