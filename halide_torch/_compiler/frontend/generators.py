"""Runs a generator, and reads what it defined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import halide as hl

from ..._spec.operators import Argument, OperatorSpec, mask_of
from ..errors import BuildError
from ..ir.expr import Expr, walk
from ..ir.intervals import Analysis
from ..ir.normalize import normalize
from ..ir.program import Program, Requirement, Stage
from . import dtypes, hooks
from .declaration import Declaration, backward_members
from .flatbuffer import Table
from .interface import Interface
from .reader import PipelineReader

_READS = ("load", "self")


@dataclass(frozen=True)
class Run:
    """One run of generate()."""

    interface: Interface
    instance: Any
    outputs: dict[str, Any]  # By their names in the spec.


@dataclass(frozen=True)
class Formula:
    program: Program
    scheduled: bool  # Whether generate() gave a schedule, which the Program leaves out.


def written_spec(spec: OperatorSpec, backward: bool) -> OperatorSpec:
    """What the forward generator computes, or else the backward one."""
    return (
        spec.derivative((mask_of(tensor.floating for tensor in spec.tensors),))
        if backward
        else spec
    )


def run(declaration: Declaration, backward: bool, interface: Interface, target: Any) -> Run:
    """`interface` has the tensors of `written_spec`."""
    spec = declaration.spec
    inputs = {argument.name: argument for argument in spec.inputs}
    outputs: Mapping[str, Argument] = {argument.name: argument for argument in spec.outputs}
    if backward:
        inputs, outputs = backward_members(spec)
    buffers = iter(interface.buffers.values())
    members = {}
    for name, argument in inputs.items():
        members[name] = interface.scalars[name] if argument.dims is None else next(buffers)
        if spec.strided and argument.dims is not None:
            members[name] = hl.Func(members[name])  # A pointwise formula has no sizes to ask for.
    funcs = {
        name: hl.Func([dtypes.halide_type(interface.type_of(a))], len(interface.dims(a)), name)
        for name, a in outputs.items()
    }
    generator = declaration.backward if backward else declaration.generator
    instance = hooks.run_generator(generator, target, members | funcs)
    for name, func in funcs.items():
        if not func.defined():
            raise BuildError(f"generate() does not define the output '{name}'")
    names = [output.name for output in written_spec(spec, backward).outputs]
    return Run(interface, instance, dict(zip(names, funcs.values(), strict=True)))


def read(declaration: Declaration, backward: bool, dtype: str, target: Any, rank: int) -> Formula:
    spec = written_spec(declaration.spec, backward)
    interface = Interface(spec, dtypes.computed_in(dtype), rank)
    with hooks.minima_marked():
        done = run(declaration, backward, interface, target)

    # A Func that holds a requirement's expressions takes them into the serialized pipeline.
    demands = [*hooks.requirements(done.instance), *_constraints(done)]
    holders = [hl.Func() for _ in demands]
    for holder, (condition, message) in zip(holders, demands, strict=True):
        holder[()] = (condition, *(part for part in message if not isinstance(part, str)))
    pipeline = Table.pipeline(
        hl.serialize_pipeline(hl.Pipeline([*done.outputs.values(), *holders]))
    )

    reader = PipelineReader(pipeline, {t.name: interface.input(t) for t in spec.tensors})
    outputs = tuple(
        Stage(interface.box(argument), reader.values(func.name()), label=argument.name)
        for func, argument in zip(done.outputs.values(), spec.outputs, strict=True)
    )
    requirements = []
    for holder, (_, message) in zip(holders, demands, strict=True):
        condition, *values = reader.expressions(holder.name())
        if not Analysis({}).proves(condition):
            parts = tuple(part if isinstance(part, str) else values.pop(0) for part in message)
            requirements.append(Requirement(condition, parts))
    program = normalize(Program(reader.inputs, reader.stages, outputs, tuple(requirements)))
    if declaration.spec.strided:
        _check_pointwise(program)
    return Formula(program, any(map(_is_scheduled, pipeline.funcs)))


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


def _check_pointwise(program: Program) -> None:
    """The launcher reorders, merges and splits dimensions, so coordinates mean nothing."""
    whole = program.outputs[0].box
    for stage in program.every_stage():
        spanning = {axis for axis, span in zip(stage.axes, stage.box, strict=True) if span in whole}
        uses: list[Expr] = list(stage.expressions())
        if stage.update:
            uses = [use for use in uses if use not in stage.update.place]
        for e in walk(uses, lambda e: [a for a in e.args if a.op != "var" or e.op not in _READS]):
            reads_input = e.op == "load" and e.detail[0] in program.inputs
            if reads_input and program.inputs[e.detail[0]].contents is None:
                misused = [stage.ranges.get(i) for i in e.args] != list(whole)
            else:
                misused = e in spanning or (reads_input and bool(spanning & {*e.args}))
            if misused:
                raise BuildError(
                    f"'{stage.label}' uses coordinates, but an operator with a [...] signature "
                    "must index its buffers with hl._ alone; name the dimensions instead"
                )
