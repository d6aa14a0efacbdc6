"""Runs a generator, and reads what it defined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import halide as hl

from ...._spec.operators import Argument, OperatorSpec, mask_of
from ...binding import dtypes, hooks
from ...binding.flatbuffer import Table
from ...binding.interface import Interface
from ...binding.math import ABSENT
from ...errors import BuildError
from ...ir.intervals import Analysis
from ...ir.normalize import with_zeros_for
from ...ir.program import Program, Requirement, Stage, at, axes
from ...ir.simplify import simplify
from ..declaration import Declaration
from . import idioms, randomness
from .declaration import backward_members
from .literals import Promotion
from .reader import PipelineReader


@dataclass(frozen=True)
class Run:
    """One run of generate()."""

    interface: Interface
    instance: Any
    outputs: dict[str, Any]  # By their names in the spec.
    aliases: dict[str, str]  # The Program's name for each input.


@dataclass(frozen=True)
class Formula:
    program: Program
    scheduled: bool  # Whether generate() gave a schedule, which the Program leaves out.
    keys: frozenset[str] = frozenset()  # The hidden inputs that it reads.


def written_spec(spec: OperatorSpec, backward: bool) -> OperatorSpec:
    """What the forward generator computes, or else the backward one."""
    return (
        spec.derivative((mask_of(tensor.floating for tensor in spec.tensors),))
        if backward
        else spec
    )


def prepare_to_read() -> None:
    """Does once what each child process that reads a formula would otherwise do for itself."""
    idioms.patterns()
    hooks.holders_of(Promotion(32).functions() | randomness.functions())


def run(
    declaration: Declaration, backward: bool, interface: Interface, target: Any, own: bool = False
) -> Run:
    """`interface` has the tensors of `written_spec`. With `own`, the Funcs will be compiled."""
    spec = declaration.with_every_input
    inputs = {argument.name: argument for argument in spec.inputs}
    outputs: Mapping[str, Argument] = {argument.name: argument for argument in spec.outputs}
    if backward:
        inputs, outputs = backward_members(spec)
    generator, absent = (
        declaration.backward if backward else declaration.generator,
        declaration.spec.absent,
    )
    # A pipeline from C++ takes nothing but buffers, under the names that it declared.
    in_cpp, tensors = (
        hasattr(generator, "_in_cpp"),
        (t for t in interface.spec.tensors if not t.hidden),
    )
    members, aliases = {}, {t.name: t.name for t in interface.spec.tensors if t.hidden}
    for name, argument in inputs.items():
        if name in absent:
            aliases[label := name if in_cpp else ABSENT + name] = ABSENT + name
            members[name] = _stand_in(
                label, argument, interface, own or (spec.strided and not in_cpp)
            )
        elif argument.dims is None:
            members[name] = interface.scalars[name]
        else:
            aliases[name] = (tensor := next(tensors)).name
            buffer = (
                interface.declare(tensor, name) if name != tensor.name else interface.buffers[name]
            )
            # A pointwise formula has no sizes to ask for.
            members[name] = hl.Func(buffer) if spec.strided and not in_cpp else buffer
    funcs = {
        name: hl.Func([_declared_type(a, interface)], len(interface.dims(a)), name)
        for name, a in outputs.items()
    }
    promotion = Promotion(interface.float_bits)
    wrappers = promotion.functions() | randomness.functions()
    if not own:
        wrappers["min"] = hooks.marked_minimum(wrappers["min"])
    with promotion.in_methods(), hooks.functions_wrapped(wrappers):
        instance = hooks.run_generator(generator, target, members | funcs, dict(spec.parameters))
    unwanted = [f"d_{name}" for name in absent if backward]
    funcs = {name: getattr(instance, name) for name in funcs if name not in unwanted}
    for name, func in funcs.items():
        if not func.defined():
            raise BuildError(f"generate() does not define the output '{name}'")
    names = [output.name for output in written_spec(declaration.spec, backward).outputs]
    return Run(interface, instance, dict(zip(names, funcs.values(), strict=True)), aliases)


def _declared_type(argument: Argument, interface: Interface) -> Any:
    return dtypes.halide_type(argument.dtype or interface.type_of(argument))


def _stand_in(name: str, argument: Argument, interface: Interface, as_func: bool) -> Any:
    """For an absent input. The Program gets zeros in place of a buffer's elements."""
    type_, rank = _declared_type(argument, interface), len(interface.dims(argument))
    if not as_func:
        return hl.ImageParam(type_, rank, name)
    zeros = hl.Func(name)
    zeros[tuple(hl.Var() for _ in range(rank))] = hl.cast(type_, 0)
    return zeros


def formula_of(
    declaration: Declaration, backward: bool, interface: Interface, target: Any
) -> Formula:
    spec, rank = interface.spec, interface.rank
    done = run(declaration, backward, interface, target)

    # A Func that holds a requirement's expressions takes them into the serialized pipeline.
    demands = [*hooks.requirements(done.instance), *_constraints(done)]
    holders = [hl.Func(f"halide_torch_demand{number}") for number in range(len(demands))]
    for holder, (condition, message) in zip(holders, demands, strict=True):
        holder[()] = (condition, *(part for part in message if not isinstance(part, str)))
    pipeline = Table.pipeline(
        hl.serialize_pipeline(hl.Pipeline([*done.outputs.values(), *holders]))
    )

    every = declaration.with_every_input.tensors
    absent = {ABSENT + t.name: interface.input(t) for t in every if t.name in spec.absent}
    keys, given = randomness.Keys(spec, rank), {t.name: interface.input(t) for t in spec.tensors}
    reader = PipelineReader(pipeline, given | absent, done.aliases, keys)
    values = [reader.values(func.name()) for func in done.outputs.values()]
    for position, origin in enumerate(() if backward else declaration.origins):
        point = [axis + low for axis, low in zip(axes(len(origin)), origin[::-1], strict=True)]
        values[position] = tuple(simplify(at(value, point)) for value in values[position])
    outputs = tuple(
        Stage(interface.box(argument), each, label=argument.name)
        for each, argument in zip(values, spec.outputs, strict=True)
    )
    requirements = []
    for holder, (_, message) in zip(holders, demands, strict=True):
        condition, *shown = reader.expressions(holder.name())
        if not Analysis({}).proves(condition):
            parts = tuple(part if isinstance(part, str) else shown.pop(0) for part in message)
            requirements.append(Requirement(condition, parts))
    inputs = {name: source for name, source in reader.inputs.items() if name not in absent}
    program = Program(inputs, reader.stages, outputs, tuple(requirements))
    if absent:
        program = with_zeros_for(program, absent)
    return Formula(program, any(map(_is_scheduled, pipeline.funcs)), frozenset(keys.used))


def _constraints(done: Run) -> Iterator[tuple[Any, list[Any]]]:
    """What generate() demanded of its inputs through `set_extent`, `set_range` and the like."""
    for name, buffer in done.interface.buffers.items():
        for axis in range(buffer.dimensions()):
            parameter, dim = buffer.parameter(), buffer.dim(axis)
            number = buffer.dimensions() - 1 - axis
            for verb, actual, wanted in (
                ("start at", dim.min(), parameter.min_constraint(axis)),
                ("have size", dim.extent(), parameter.extent_constraint(axis)),
            ):
                if wanted.defined():
                    yield actual == wanted, [f"dimension {number} of '{name}' must {verb}", wanted]
    for name, scalar in done.interface.scalars.items():
        if scalar.min_value().defined():
            yield scalar >= scalar.min_value(), [f"'{name}' must be at least", scalar.min_value()]
        if scalar.max_value().defined():
            yield scalar <= scalar.max_value(), [f"'{name}' must be at most", scalar.max_value()]


def _is_scheduled(func: Table) -> bool:
    stages = [d.schedule for d in (func.pure, *func.updates) if d is not None]
    placed = not func.extern and func.schedule.compute.var
    return bool(placed or any(s.splits or any(d.for_type for d in s.dims) for s in stages))
