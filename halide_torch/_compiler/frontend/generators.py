"""Runs a generator, and reads what it defined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import halide as hl

from ..._spec.operators import DRAWN_KEYS, Argument, OperatorSpec, mask_of
from ..codegen import targets
from ..errors import BuildError, Refusal
from ..ir.batching import batched
from ..ir.expr import Expr, walk
from ..ir.intervals import Analysis
from ..ir.normalize import normalize, with_zeros_for, without_float16
from ..ir.program import Program, Requirement, Stage, at, axes
from ..ir.serialization import deserialized
from ..ir.simplify import simplify
from . import dtypes, hooks, idioms, randomness
from .declaration import Declaration, backward_members
from .flatbuffer import Table
from .interface import Interface
from .literals import Promotion
from .math import ABSENT
from .reader import PipelineReader

_READS = ("load", "self")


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


def read(declaration: Declaration, backward: bool, dtype: str, target: Any, rank: int) -> Formula:
    if declaration.programs:
        return Formula(_carried(declaration, backward, dtype, target), scheduled=False)
    formula = as_written(declaration, backward, dtype, target, rank)
    if not formula.keys <= formula.program.inputs.keys():
        raise BuildError("it draws random numbers for some dtypes or devices, and not for others")
    program, spec = formula.program, declaration.with_every_input
    if any(argument.dtype == "float16" for argument in (*spec.tensors, *spec.outputs)):
        program = without_float16(program)
    program = normalize(program)
    if declaration.spec.strided:
        _check_pointwise(program)
    return replace(formula, program=program)


def as_written(
    declaration: Declaration, backward: bool, dtype: str, target: Any, rank: int
) -> Formula:
    """Before it is normalized."""
    spec = written_spec(declaration.spec, backward)
    interface = Interface(spec, dtypes.computed_in(dtype), rank)
    if declaration.is_function and not backward:
        return _of_trace(declaration.traces[interface.dtype], interface)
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


def _of_trace(program: Program, interface: Interface) -> Formula:
    for dimension in interface.dims(interface.spec.outputs[0])[::-1] * interface.spec.pointwise:
        program = batched(program, dimension, program.inputs)
    return Formula(program, scheduled=False, keys=frozenset(program.inputs.keys() & {DRAWN_KEYS}))


def _carried(declaration: Declaration, backward: bool, dtype: str, target: Any) -> Program:
    """What the generator gave for this target, when its package was built."""
    texts = {k.target: t for k, t in declaration.programs.items() if k[1:3] == (backward, dtype)}
    if (text := texts.get(targets.variant_of(target))) is None:
        raise Refusal(f"its package holds no formula for {dtype} on {targets.variant_of(target)}")
    return deserialized(text)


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
                misused = (
                    e in spanning or e.op == "size" or (reads_input and bool(spanning & {*e.args}))
                )
            if misused:
                raise BuildError(
                    f"'{stage.label}' uses coordinates, but an operator with a [...] signature "
                    "must index its buffers with hl._ alone; name the dimensions instead"
                )
