"""Takes one kernel from its generator to a static library. Runs in a child process."""

import functools
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import halide as hl

from ..._spec.operators import (
    KernelId,
    KernelTraits,
    Layout,
    OperatorSpec,
    Saved,
    mask_of,
    order_of,
)
from ..._spec.sizes import ANY, Constants, SizeClass
from ..autodiff.derivatives import derivative
from ..autodiff.saving import with_saved_outputs, worth_saving
from ..autodiff.searches import search_name, with_searches, worth_narrowing
from ..autodiff.shifts import with_shifts_detached
from ..autodiff.ties import with_repeatable_terms
from ..binding import dtypes, targets
from ..binding.interface import Interface
from ..codegen import pipelines
from ..codegen.pointwise import CPU_RANK, GPU_RANK
from ..frontend.declaration import Declaration
from ..frontend.generators.schedules import GivenSchedule
from ..frontend.reading import essence, read
from ..ir.estimates import Estimates
from ..ir.expr import node, size
from ..ir.layouts import rearranged
from ..ir.normalize import with_constants
from ..ir.printer import program_text
from ..ir.program import Program, Stage
from ..ir.routines import calls_into_halide
from ..ir.scans import with_states, with_updates
from ..ir.segments import with_tables_in_segments
from ..rewrites.choices import Choices
from ..rewrites.loops import LONGEST_IN_A_TILE, has_a_large_history
from ..rewrites.pieces import with_short_expressions
from ..rewrites.setting import Setting
from ..schedule.automatic import inline_schedule
from . import nvrtc
from .cache import Cache, Entry, digest
from .kept_schedules import anything_kept, fingerprint, kept_schedules
from .products import Products

_HALIDE_VERSION = metadata.version("halide")
_QUICK_TO_COMPILE = 8  # Stages. Vectors take most of the time.
_SCHEDULE_IGNORED = 'the schedule in generate() is not used; pass schedule="manual" to keep it'


@dataclass(frozen=True)
class KernelRequest:
    declaration: Declaration
    kernel: KernelId
    size_class: SizeClass = ()
    constants: Constants = ()
    wide: bool = False  # Then the schedule is the automatic one; see ir/widths.py.
    deterministic: bool = False  # Then too.
    typical: Constants = ()  # Sizes to choose by.
    tiny: bool = False
    layout: Layout = ()
    emit: tuple[str, ...] = ()  # Of "stmt", "assembly" and "ptx".
    # To the scheduler's questions. None takes those that were tuned, if any were.
    answers: Mapping[str, str] | None = None
    # Sizes for the operator's named autoscheduler. None asks for our own automatic schedule.
    autoschedule_for: Mapping[str, int] | None = None
    host: str = targets.HOST
    saved: tuple[Saved, ...] = ()  # What the forward pass keeps for the gradients.

    def target(self) -> Any:
        return targets.halide_target(self.kernel.target, self.host)

    @property
    def backward(self) -> bool:
        """Whether it starts from a hand-written backward generator."""
        return bool(order_of(self.kernel.path) and self.declaration.backward)

    @property
    def derived(self) -> bool:
        return order_of(self.kernel.path) > self.backward

    def tuned(self) -> "KernelRequest":
        """With the answers from the operator's schedule file, or else from the last search."""
        if self.answers is not None or not (self.declaration.tuned or anything_kept()):
            return self
        declaration, (_, path, dtype, _) = self.declaration, self.kernel
        formula = formula_digest(declaration, dtype)
        for schedule in (*declaration.tuned, *kept_schedules(formula)):
            if schedule.formula == formula and schedule.covers(self.kernel):
                return replace(self, answers=schedule.answers(path, self.size_class))
        return replace(self, answers={})

    def to_schedule(self, written: Program) -> tuple[Program, Setting]:
        """Its own Program, from the generator's; and what the scheduler is to go by."""
        spec, (_, path, dtype, _) = self.declaration.spec.saving(self.saved), self.kernel
        differentiated = len(written.outputs) if self.derived or self.saved else 0
        written = self._narrowed(with_shifts_detached(written)) if differentiated else written
        written = with_constants(with_saved_outputs(written, self.saved), dict(self.constants))
        if not spec.pointwise:
            written = with_short_expressions(with_tables_in_segments(written))
            written = with_repeatable_terms(written, written.outputs[:differentiated])
        estimates = Estimates.of_class(written, self.size_class, dict(self.typical))
        machine = pipelines.machine_of(self.target(), dtype)
        most = {size(symbol): float(high) for symbol, _, high in self.size_class if high < ANY}
        for scalar in (s for s in spec.scalars if s.name in spec.shape_ints):
            if size(scalar.name) in most:
                most[node("scalar", str(scalar.dtype), detail=scalar.name)] = most[
                    size(scalar.name)
                ]
        choices = Choices(
            self.answers or {}, "with saved results: " * bool(self.saved and self.derived)
        )
        setting = Setting(
            estimates, machine, self.derived, choices, most, self.wide, self.deterministic
        )
        if self.autoschedule_for is None and not spec.pointwise and _is_self_contained(written):
            written = with_states(
                written, lambda _, stage: _is_worth_states(stage, written, setting)
            )
        program = derivative(written, spec, path, self.backward, self.size_class, setting.widths())
        stages = program.stages.values()
        if self.tiny and not machine.gpu and len(stages) > _QUICK_TO_COMPILE:
            setting = replace(setting, machine=replace(machine, lanes=1))
        names = [tensor.name for tensor in spec.derivative(path).tensors]
        return rearranged(program, names, self.layout), setting

    def _narrowed(self, written: Program) -> Program:
        """Both passes must agree on the searches whose results are saved."""
        if self.saved:
            kept = {saved.stage for saved in self.saved}
            return with_searches(written, [n for n in written.stages if search_name(n) in kept])
        typical = dict(self.typical)
        known = {symbol for symbol, _, most in self.size_class if most < ANY} | typical.keys()
        estimates = Estimates.of_class(written, self.size_class, typical)
        return with_searches(written, worth_narrowing(written, estimates, known))

    def spec(self) -> OperatorSpec:
        """As the kernel takes its tensors."""
        spec = self.declaration.spec.saving(self.saved).derivative(self.kernel.path)
        moved = {
            a: replace(a, dims=tuple((a.dims or ())[dim] for dim in arrangement.order))
            for a, arrangement in zip((*spec.tensors, *spec.outputs), self.layout, strict=False)
        }
        inputs, outputs = (
            tuple(moved.get(a, a) for a in side) for side in (spec.inputs, spec.outputs)
        )
        return replace(spec, inputs=inputs, outputs=outputs)

    def stored_types(self) -> dict[str, str]:
        spec = self.spec()
        types = {a.name: a.dtype or self.kernel.dtype for a in (*spec.inputs, *spec.outputs)}
        return types | {a.name: dtypes.computed_in(types[a.name]) for a in spec.scalars}

    def describe(self) -> str:
        operator, path, dtype, target = self.kernel
        order = order_of(path)
        what = {0: "forward", 1: "backward"}.get(order, f"derivative of order {order}")
        return f"{operator} ({what}, {dtype}, {target})"


def _is_self_contained(program: Program) -> bool:
    """Only such a Program can become part of a Routine."""
    tables = any(source.contents is not None for source in program.inputs.values())
    return not (tables or calls_into_halide(program))


def _is_worth_states(stage: Stage, program: Program, setting: Setting) -> bool:
    """On the CPU, one update is faster, unless it keeps too much."""
    large = has_a_large_history(stage.box, program, setting.estimates)
    long = stage.update and setting.estimates.points(stage.update.loops) >= LONGEST_IN_A_TILE
    return not stage.is_pointwise and (setting.machine.gpu or bool(large and long))


@functools.cache
def compiler_version() -> str:
    """Changes with any edit to the compiler."""
    package = Path(__file__).parents[2]
    sources = sorted(
        file for part in ("_compiler", "_spec") for file in (package / part).rglob("*.py")
    )
    return digest(_HALIDE_VERSION, *(file.read_bytes() for file in (*sources, *nvrtc.HEADERS)))


def runtime_name(host: str = targets.HOST) -> str:
    return f"runtime_{digest(_HALIDE_VERSION, host)}"


def build_runtime(cache: Cache, host: str = targets.HOST) -> Entry:
    """Halide's runtime, which serves all of a library's kernels."""
    name = runtime_name(host)

    def build(folder: Path) -> None:
        archive = {
            hl.OutputFileType.static_library: str(folder / (name + targets.archive_suffix(host)))
        }
        hl.compile_standalone_runtime(archive, hl.Target(host + targets.FEATURES["cuda"]))

    return cache.get(name, build)


def formula_digest(declaration: Declaration, dtype: str) -> str:
    """Tuned schedules are kept under it."""
    try:
        formula = read(declaration, False, dtype, hl.get_host_target(), 1)
    except Exception:  # It may be written for a GPU alone; the build reports any other failure.
        return ""
    return fingerprint(essence(declaration, formula.program))


def find_saved(
    declaration: Declaration, kernel: KernelId, mask: int, sizes: Mapping[str, int]
) -> tuple[Saved, ...]:
    target = targets.halide_target(kernel.target, targets.HOST)
    program = read(declaration, False, kernel.dtype, target, 1).program
    return (
        () if calls_into_halide(program) else worth_saving(program, declaration.spec, mask, sizes)
    )


def build_kernel(request: KernelRequest, cache: Cache) -> Entry:
    """The entry is named as its C function.

    Its facts are `traits`, `tables`, `warnings`, `stages` for its extern functions, and the
    scheduler's `questions`.
    """
    declaration, path, request = request.declaration, request.kernel.path, request.tuned()
    try:
        return _build(request, cache, all_gradients=False)
    except hl.HalideError:
        everything = mask_of(tensor.floating for tensor in declaration.spec.tensors)
        if not declaration.backward or len(path) != 1 or path == (everything,):
            raise
    # Its schedule ties one gradient to another.
    whole = replace(request, kernel=request.kernel._replace(path=(everything,)))
    return _build(whole, cache, all_gradients=True)


def _build(request: KernelRequest, cache: Cache, all_gradients: bool) -> Entry:
    declaration, (_, path, dtype, variant) = request.declaration, request.kernel
    target = request.target()
    spec, on_gpu = request.spec(), variant == "cuda"
    backward = request.backward
    rank = (GPU_RANK if on_gpu else CPU_RANK) if spec.strided else 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        formula = read(declaration, backward, dtype, target, rank)
    # Halide warns of literals rounded to float32, which matters in float64 alone.
    messages = [str(warning.message) for warning in caught if dtype == "float64"]
    strided, tables = spec.strided, any(i.contents for i in formula.program.inputs.values())
    if strided and ((on_gpu and tables) or with_updates(formula.program).states):
        strided, rank = False, 1  # The pointwise launcher has no room for a table, or for loops.
        formula = read(declaration, backward, dtype, target, rank)

    interface, by_hand = Interface(spec, dtype, rank), None
    if declaration.schedules_itself(path) and not request.derived:
        if not (request.wide or request.deterministic):
            by_hand = pipelines.by_hand(declaration, backward, formula.program, interface, target)
    elif formula.scheduled:
        messages.append(_SCHEDULE_IGNORED)
    autoscheduler = (
        declaration.autoscheduler(variant) if request.autoschedule_for is not None else None
    )

    # A pointwise kernel is known by its result, whether that was written or derived.
    source = with_constants(formula.program, dict(request.constants))
    source = inline_schedule(*request.to_schedule(source)).program if strided else source
    key = digest(
        compiler_version(),
        program_text(source),
        GivenSchedule(by_hand.outputs).text() if by_hand else request.size_class,
        None if by_hand else sorted((request.answers or {}).items()),
        (spec.inputs, spec.outputs, str(target), strided, backward and not strided),
        (autoscheduler, all_gradients, request.emit, request.layout, request.typical, path),
        (request.wide, request.deterministic, request.tiny, request.saved),
    )
    # Named after the class that defines the algorithm, so that operators can share a kernel.
    generate = getattr(declaration.author(() if strided else path), "generate", None)
    author = generate.__qualname__.removesuffix(".generate") if generate else spec.name
    label = re.sub(r"\W", "", author.rpartition(".")[2], flags=re.ASCII).strip("_").lower()
    name = "_".join(
        [
            label or "kernel",
            *(f"{'d' if step > 0 else 'b'}{abs(step)}" for step in path),
            dtype,
            variant,
            key,
        ]
    )

    def compile_into(folder: Path) -> dict[str, Any]:
        flat = spec.strided and not strided
        traits = KernelTraits(not strided, False, False, all_gradients, flat=flat)
        products = Products(folder / name, request.host, request.emit, target, traits)
        if by_hand:
            return products.of_pipeline(by_hand, declaration.spec) | {"warnings": messages}
        program, setting = request.to_schedule(formula.program)
        ints = {name: value for name, value in request.constants if name in spec.shape_ints}
        fresh = Interface(spec, dtype, rank, setting.estimates.exact | ints)
        if autoscheduler:
            sizes = request.autoschedule_for or {}
            pipeline = pipelines.autoscheduled(program, fresh, autoscheduler, sizes, target)
            facts = products.of_pipeline(pipeline, declaration.spec)
        elif strided:
            facts = products.of_pipeline(pipelines.strided(program, fresh, setting, target), spec)
        else:
            facts = products.automatic(
                program, fresh, declaration.spec, request.stored_types(), setting
            )
        return facts | {"warnings": messages, "questions": setting.choices.asked}

    return cache.get(name, compile_into)
