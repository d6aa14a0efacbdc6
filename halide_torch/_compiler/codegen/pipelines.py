"""The ways from a Program, or from a generator's own Funcs, to a scheduled Halide pipeline."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import halide as hl
import numpy as np

from ..._spec.operators import HALF_DTYPES, Origins, Table
from ..._spec.signature import evaluate
from ..binding import dtypes, hooks
from ..binding.interface import Interface
from ..cpu.directives import apply_cpu_schedule
from ..frontend.declaration import Declaration
from ..frontend.generators.running import run
from ..gpu.directives import apply_plain_schedule
from ..ir.estimates import Estimates
from ..ir.expr import bits
from ..ir.magnitudes import UNKNOWN, Magnitudes
from ..ir.placement import Placement, Schedule
from ..ir.program import Input, Program
from ..ir.stages import output_name
from ..ir.widths import Widths
from ..rewrites.running_sums import with_running_sums_widened
from ..rewrites.setting import Machine, Setting
from ..schedule.automatic import cpu_schedule, inline_schedule, simple_schedule
from .expressions import Translator, hidden
from .funcs import GUARD_PREFIX, Funcs
from .fusing import Fuser, gains_from_fusing
from .own_funcs import OwnFuncs
from .pointwise import schedule_pointwise

_ESTIMATED_EXTENT = 256
_WARP = 32

_Readers = dict[str, Callable[[tuple[Any, ...]], Any]]


@dataclass
class Pipeline:
    program: Program  # For its requirements.
    interface: Interface
    outputs: list[Any]
    parameters: list[Any]  # Those before the scalars.
    widths: Widths
    given: bool = False  # Whether someone else made its schedule.
    tables: list[Table] = field(default_factory=list)  # Passed after the tensors.
    origins: Origins = ()
    fuses: bool = False  # Then it is lowered for a target that is not strict.
    owner: Any = None  # Keeps the memory of embedded Buffers alive.

    def halide(self) -> Any:
        pipeline = hl.Pipeline(self.outputs)
        requirements = (*self.widths.requirements(), *self.program.requirements)
        wide = Widths(wide=True).wide_nodes(
            (r.condition for r in requirements), Magnitudes(lambda _: UNKNOWN)
        )
        translate = Translator({}, lambda _, leaf: self.interface.value_of(leaf), wide).value
        for requirement in requirements:
            parts = (p if isinstance(p, str) else translate(p) for p in requirement.message)
            pipeline.add_requirement(hl.strict_float(translate(requirement.condition)), *parts)
        return pipeline

    def lower(self, name: str, target: Any) -> Any:
        target = target.without_feature(hl.TargetFeature.StrictFloat) if self.fuses else target
        return self.halide().compile_to_module(self.arguments(), name, target)

    def arguments(self) -> list[Any]:
        return self.interface.arguments(self.parameters)


def machine_of(target: Any, dtype: str) -> Machine:
    if target.has_gpu_feature():
        return Machine(True, _WARP)
    lanes = target.natural_vector_size(dtypes.halide_type(dtypes.computed_in(dtype)))
    few = target.arch == hl.TargetArch.X86 and not target.has_feature(hl.TargetFeature.AVX512)
    return Machine(False, lanes, 16 if few else 32)


def automatic(
    program: Program, interface: Interface, setting: Setting, target: Any, fresh: bool = True
) -> Pipeline:
    """For the CPU. Results that are `fresh` are always packed."""
    schedule = cpu_schedule(program, setting)
    fuser = Fuser() if gains_from_fusing(schedule.program, target) else None
    pipeline, funcs = _defined(schedule, interface, target, setting.widths(), fuser=fuser)
    packed = [interface.buffers[name] for name, each in program.inputs.items() if each.packed]
    for buffer in (*packed, *(output.output_buffer() for output in pipeline.outputs if fresh)):
        if buffer.dimensions() > 1:
            buffer.dim(1).set_stride(hl.max(buffer.dim(0).extent(), 1))
    apply_cpu_schedule(schedule, funcs)
    return pipeline


def point_by_point(
    program: Program, interface: Interface, setting: Setting, target: Any
) -> Pipeline:
    """For a GPU, where the Program calls into Halide."""
    schedule = simple_schedule(program, setting)
    pipeline, funcs = _defined(schedule, interface, target, setting.widths())
    apply_plain_schedule(schedule.program, funcs)
    return replace(pipeline, given=True)


def plain(program: Program, interface: Interface, target: Any) -> Pipeline:
    """Every stage in turn, point by point."""
    pipeline, funcs = _defined(Schedule(program, {}), interface, target, Widths(wide=True))
    for name, stage in program.stages.items():
        if all(span.bounded for span in stage.box):
            funcs.stages[name].func.compute_root()
    return pipeline


def autoscheduled(
    program: Program, interface: Interface, name: str, sizes: Mapping[str, int], target: Any
) -> Pipeline:
    program = with_running_sums_widened(program, Estimates({}))
    pipeline, _ = _defined(Schedule(program, {}), interface, target, Widths())
    sizes = {symbol: sizes.get(symbol, _ESTIMATED_EXTENT) for symbol in interface.extents}
    spec, items = interface.spec, (*interface.buffers.values(), *pipeline.outputs)
    for item, argument in zip(items, (*spec.tensors, *spec.outputs), strict=True):
        extents = [max(evaluate(dim, sizes), 1) for dim in reversed(interface.dims(argument))]
        item.set_estimates([hl.Range(0, extent) for extent in extents])
    for scalar in interface.scalars.values():
        scalar.set_estimate(1)
    hooks.load_autoscheduler(name)
    hl.Pipeline(pipeline.outputs).apply_autoscheduler(target, hl.AutoschedulerParams(name))
    return replace(pipeline, given=True)


def strided(program: Program, interface: Interface, setting: Setting, target: Any) -> Pipeline:
    """Each input comes with a flag and a value, by which a Python number can stand in for it."""
    readers, parameters = _Readers(), []
    for tensor in interface.spec.tensors:
        buffer, dtype = interface.buffers[tensor.name], tensor.dtype or interface.dtype
        is_number = hl.Param(hl.Bool(), f"{tensor.name}_is_number")
        number = hl.Param(dtypes.halide_type(dtypes.computed_in(dtype)), f"{tensor.name}_number")
        value = hl.Func(f"{tensor.name}_value")
        value[hl._] = hl.select(is_number, number, dtypes.load(buffer[hl._], dtype))
        readers[tensor.name] = value.__getitem__
        parameters += [buffer, is_number, number]
    schedule = inline_schedule(program, setting)
    pipeline, _ = _defined(schedule, interface, target, setting.widths(), readers)
    aligned = hl.Param(hl.Bool(), "all_aligned")
    output = schedule_pointwise(pipeline.outputs, schedule.program, interface, aligned, target)
    return replace(pipeline, outputs=[output], parameters=[*parameters, aligned])


def by_hand(
    declaration: Declaration, backward: bool, program: Program, interface: Interface, target: Any
) -> Pipeline | None:
    """The generator's own Funcs, as it scheduled them; or None if it declines this target."""
    with hooks.tuples_updated_together(), hooks.externs_renamed(GUARD_PREFIX.__add__):
        done = run(declaration, backward, interface, target, own=True)
    if declaration.schedule != "manual" and done.instance.schedule() is NotImplemented:
        return None
    outputs = [done.outputs[output.name] for output in interface.spec.outputs]
    origins, widths = () if backward else declaration.origins, Widths()
    outputs = OwnFuncs(outputs, done, origins, widths, target.has_gpu_feature()).mended()
    _constrain(outputs, interface, origins)
    pipeline = Pipeline(program, interface, outputs, list(interface.buffers.values()), widths)
    return replace(pipeline, given=True, origins=origins, owner=done.instance)


def _defined(
    schedule: Schedule[Placement],
    interface: Interface,
    target: Any,
    widths: Widths,
    readers: _Readers | None = None,
    fuser: Fuser | None = None,
) -> tuple[Pipeline, Funcs]:
    program, whole, on_gpu = schedule.program, readers is None, target.has_gpu_feature()
    readers = readers or {name: _reader(interface, name, fuser) for name in interface.buffers}
    pipeline = Pipeline(program, interface, [], list(interface.buffers.values()), widths, owner=[])
    for name, source in program.inputs.items():
        if source.contents is not None:
            readers[name] = _table_reader(name, source, pipeline, on_gpu)
    funcs, pipeline.fuses = Funcs(program, interface, readers, widths, on_gpu, fuser), bool(fuser)

    def store(value: Any, dtype: str) -> Any:
        """Rounding tests for NaN, which makes all that comes before it strict."""
        stored = dtypes.store(value, dtype, target)
        return hl.strict_float(stored) if fuser and dtype in HALF_DTYPES else stored

    stores = {
        output_name(i): functools.partial(store, dtype=o.dtype or interface.dtype)
        for i, o in enumerate(interface.spec.outputs)
    }
    funcs.define_stages(stores if whole else {}, schedule.placements)
    pipeline.outputs = [funcs.stages[output_name(i)].func for i in range(len(program.outputs))]
    if whole:
        _constrain(pipeline.outputs, interface)
    return pipeline, funcs


def _reader(
    interface: Interface, name: str, fuser: Fuser | None
) -> Callable[[tuple[Any, ...]], Any]:
    dtype = next(t.dtype for t in interface.spec.tensors if t.name == name) or interface.dtype

    def read(index: tuple[Any, ...]) -> Any:
        value = dtypes.load(interface.buffers[name][index], dtype)
        return hidden(value, fuser.zero) if fuser and dtype == "float16" else value

    return read


def _table_reader(
    name: str, source: Input, pipeline: Pipeline, on_gpu: bool
) -> Callable[[tuple[Any, ...]], Any]:
    """A CPU kernel holds its tables. A GPU's are tensors, which the run time puts on its device."""
    assert source.contents is not None
    shape = tuple(span.extent.detail for span in reversed(source.box))
    element, label = dtypes.halide_type(source.type), name.removeprefix("%")
    if on_gpu:
        holder = hl.ImageParam(element, len(shape), f"halide_torch_{label}")
        pipeline.parameters.append(holder)
        pipeline.tables.append(Table.of(source.type, shape, source.contents))
    else:
        stored = {1: "bool", 64: "float64"}.get(bits(source.type), f"uint{bits(source.type)}")
        pipeline.owner.append(np.frombuffer(source.contents, stored).reshape(shape).copy())
        holder = hl.Buffer(pipeline.owner[-1], f"halide_torch_{label}")
    lows = [span.low.detail for span in source.box]

    def read(index: tuple[Any, ...]) -> Any:
        place = [i - low for i, low in zip(index, lows, strict=True)]
        return hl.reinterpret(element, holder[tuple(place)])

    return read


def _constrain(outputs: list[Any], interface: Interface, origins: Origins = ()) -> None:
    for output, argument, origin in zip_longest(outputs, interface.spec.outputs, origins):
        interface.constrain(output.output_buffer(), argument, origin)
