"""A Program is a list of stages, each an array that is defined once and never changed."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from .expr import (
    TRUE,
    Expr,
    apply,
    const,
    is_const,
    is_float,
    limits,
    load,
    node,
    transform,
    var,
    walk,
)
from .intervals import Ranges, Span
from .simplify import simplify, substitute

Box: TypeAlias = tuple[Span, ...]  # Innermost first, as in Halide.
Values: TypeAlias = tuple[Expr, ...]


def axes(rank: int) -> Values:
    return tuple(var(f"x{index}") for index in range(rank))


def counters(count: int) -> Values:
    return tuple(var(f"r{index}") for index in range(count))


def own(index: Iterable[Expr], type_: str, component: int = 0) -> Expr:
    """What the stage being updated holds at that moment."""
    return node("self", type_, tuple(index), component)


def at(value: Expr, index: Sequence[Expr]) -> Expr:
    """`value` is in terms of the axes."""
    return substitute(value, dict(zip(axes(len(index)), index, strict=True)))


def identity(combine: str, type_: str) -> Expr:
    if combine == "add":
        return const(0, type_)
    ends = (-math.inf, math.inf) if is_float(type_) else limits(type_)
    return const(ends[combine.endswith("min")], type_)


@dataclass(frozen=True)
class Update:
    """For each step of the loops, the first innermost: if `where`, write `values` at `place`.

    With `combine`, each value is a term that is added to what is there (or `min`, `max`,
    `torch_min`, `torch_max`), so the steps may run in any order. Without, it may read `own`.
    """

    loops: Box
    place: Values
    values: Values
    where: Expr = TRUE
    combine: str | None = None

    @property
    def counters(self) -> Values:
        return counters(len(self.loops))

    @property
    def pure(self) -> list[int]:
        """The axes along which every position is updated on its own."""
        return [d for d, axis in enumerate(axes(len(self.place))) if self.place[d] is axis]

    def assigned(self) -> Values:
        if self.combine is None:
            return self.values
        terms = enumerate(self.values)
        return tuple(apply(self.combine, own(self.place, t.type, i), t) for i, t in terms)


@dataclass(frozen=True)
class Extern:
    function: str
    arguments: Values  # Scalars, and `buffer` nodes that hold a load of each component.
    device: int  # Halide's DeviceAPI.
    mangling: int


@dataclass(frozen=True)
class Stage:
    """`values` at each point of `box`, and then the update. Outside the box it may be anything."""

    box: Box
    values: Values
    update: Update | None = None
    extern: Extern | None = None  # Then `values` give only the types.
    pinned: bool = False  # An extern stage reads it, so it must stay a buffer of this form.
    label: str = field(default="", compare=False)  # The Func that it came from.

    @property
    def axes(self) -> Values:
        return axes(len(self.box))

    @property
    def is_map(self) -> bool:
        return not (self.update or self.extern or self.pinned)

    @property
    def is_pointwise(self) -> bool:
        """Whether any one point can be computed without the others."""
        update = self.update
        return not (self.extern or self.pinned) and (not update or update.place == self.axes)

    @property
    def ranges(self) -> dict[Expr, Span]:
        loops = self.update.loops if self.update else ()
        return dict(zip((*self.axes, *counters(len(loops))), (*self.box, *loops), strict=True))

    def expressions(self) -> Iterator[Expr]:
        yield from self.values
        if self.update:
            yield from (*self.update.place, self.update.where, *self.update.values)
        if self.extern:
            yield from self.extern.arguments

    def loads(self) -> list[Expr]:
        return [e for e in walk(self.expressions()) if e.op == "load"]

    def own_reads(self) -> list[Expr]:
        return [e for e in walk(self.expressions()) if e.op == "self"]

    def map(self, change: Callable[[Expr], Expr]) -> "Stage":
        """Applies `change` to each of `expressions`."""

        def each(values: Values) -> Values:
            return tuple(simplify(change(value)) for value in values)

        update, extern = self.update, self.extern
        if update:
            (where,) = each((update.where,))
            update = replace(
                update, place=each(update.place), values=each(update.values), where=where
            )
        if extern:
            extern = replace(extern, arguments=each(extern.arguments))
        return replace(self, values=each(self.values), update=update, extern=extern)

    def transform(self, change: Callable[[Expr], Expr]) -> "Stage":
        """Applies `change` to every node."""
        return self.map(lambda value: transform(value, change))


@dataclass(frozen=True)
class Input:
    type: str
    box: Box
    contents: bytes | None = None  # Of a table that the generator made; dense, as the box is.
    packed: bool = False  # Its rows follow one another with no gap.


@dataclass(frozen=True)
class Requirement:
    condition: Expr
    message: tuple[str | Expr, ...]


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Input]
    stages: Mapping[str, Stage]  # Producers first.
    outputs: tuple[Stage, ...]  # Maps of one value, which no stage reads.
    requirements: tuple[Requirement, ...] = ()
    confined: bool = False  # Every access stays in its buffer, even where a condition is false.

    def every_stage(self) -> list[Stage]:
        return [*self.stages.values(), *self.outputs]

    def box_of(self, name: str) -> Box:
        return self.inputs[name].box if name in self.inputs else self.stages[name].box


class Builder:
    """Collects stages, and names equal ones once."""

    def __init__(self, stages: Mapping[str, Stage] | None = None) -> None:
        self.stages = dict(stages or {})
        self._names = {stage: name for name, stage in self.stages.items()}

    def define(self, stage: Stage) -> Values:
        """Returns its values, as loads at the axes."""
        stage = stage.map(lambda value: value)
        name = self._names.setdefault(stage, f"%{len(self.stages)}")
        self.stages.setdefault(name, stage)
        return tuple(load(name, stage.axes, v.type, i) for i, v in enumerate(stage.values))

    def map(self, value: Expr, ranges: Ranges, label: str = "") -> Expr:
        """The same value, through a stage over its variables unless that would only copy."""
        value = simplify(value)
        if _only_moves(value):
            return value
        variables = [variable for variable in ranges if variable in value.variables]
        inside = substitute(value, dict(zip(variables, axes(len(variables)), strict=True)))
        box = tuple(ranges[variable] for variable in variables)
        return at(self.define(Stage(box, (inside,), label=label))[0], variables)

    def finish(self, program: Program, outputs: Iterable[Stage]) -> Program:
        """Keeps the stages that the outputs need, numbered in the order of first use."""
        return _rebuilt(replace(program, stages=self.stages, outputs=tuple(outputs)), keep)


def _only_moves(value: Expr) -> bool:
    """Whether it is a constant, an index, or one load, perhaps negated or padded."""
    if not value.data:
        return not (is_float(value.type) and value.variables)
    if value.op == "load":
        return not any(index.data for index in value.args)
    moved = [arg for arg in value.args if arg.data]
    plain = value.op in ("select", "cast") or (value.op == "mul" and is_const(value.args[1], -1))
    return plain and len(moved) == 1 and moved[0].type != "bool" and _only_moves(moved[0])


Rewrite: TypeAlias = Callable[[Builder, str, Stage], Values]


def keep(builder: Builder, name: str, stage: Stage) -> Values:
    return builder.define(stage)


def rewrite(program: Program, change: Rewrite) -> Program:
    """`change` gets each stage, producers first, and returns its values in terms of the axes."""
    return _rebuilt(_rebuilt(program, change), keep)


def relinked(stage: Stage, values: Mapping[str, Values]) -> Stage:
    """With these values, in terms of the axes, in place of the loads of those stages."""

    def relink(e: Expr) -> Expr:
        if e.op == "load" and e.detail[0] in values:
            return at(values[e.detail[0]][e.detail[1]], e.args)
        return e

    return stage.transform(relink)


def needed(stages: Mapping[str, Stage], outputs: Iterable[Stage]) -> list[str]:
    """The names of the stages that the outputs depend on, producers first."""

    def producers(stage: Stage) -> list[Expr]:
        return [var(e.detail[0]) for e in stage.loads() if e.detail[0] in stages]

    roots = [name for output in outputs for name in producers(output)]
    return [name.detail for name in walk(roots, lambda name: producers(stages[name.detail]))]


def _rebuilt(program: Program, change: Rewrite) -> Program:
    builder = Builder()
    values: dict[str, Values] = {}
    for name in needed(program.stages, program.outputs):
        values[name] = change(builder, name, relinked(program.stages[name], values))
    outputs = tuple(relinked(output, values) for output in program.outputs)
    return replace(program, stages=builder.stages, outputs=outputs)
