"""A Program is a list of stages, each an array that is defined once and never changed."""

import collections
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from .expr import (
    BOUNDARIES,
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
from .simplify import linear, simplify, substitute

Box: TypeAlias = tuple[Span, ...]  # Innermost first, as in Halide.
Values: TypeAlias = tuple[Expr, ...]
_Item = TypeVar("_Item")


def axes(rank: int) -> Values:
    return tuple(var(f"x{index}") for index in range(rank))


@functools.cache
def counters(count: int) -> Values:
    return tuple(var(f"r{index}") for index in range(count))


def own(index: Iterable[Expr], type_: str, component: int = 0) -> Expr:
    """What the stage being updated holds at that moment."""
    return node("self", type_, tuple(index), component)


def at(value: Expr, index: Sequence[Expr]) -> Expr:
    """`value` is in terms of the axes."""
    if value.op == "load" and value.args == axes(len(index)):
        return simplify(value.with_args(index))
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
    ordered: bool = False  # Every copy of the sum must round alike.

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

    @functools.cached_property
    def _loads(self) -> list[Expr]:
        return [e for e in walk(self.expressions()) if e.op == "load"]

    def loads(self) -> list[Expr]:
        return list(self._loads)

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
class State:
    """One part of a scan's state, at every time. Stages read it as they read an input.

    It has one more position along `axis` than the scan has steps. The step t reads position t and
    gives t + 1; in `reverse` it reads t + 1 and gives t. So the stages between a state and its
    `next` form a cycle, and each of them has an axis of time too.
    """

    scan: str
    depth: int  # How many scans are around that one.
    axis: int
    reverse: bool
    initial: Stage  # A map of one value, at the first position alone.
    next: Stage  # Likewise, at each step.

    @property
    def type(self) -> str:
        return self.next.values[0].type

    @property
    def steps(self) -> Span:
        return self.next.box[self.axis]

    @property
    def box(self) -> Box:
        return self.along(Span(self.steps.low, simplify(self.steps.high + 1)))

    @property
    def first(self) -> Expr:
        return self.box[self.axis][self.reverse]

    @property
    def last(self) -> Expr:
        return self.box[self.axis][not self.reverse]

    def along(self, times: Span) -> Box:
        return put(self.next.box, self.axis, times)

    def before(self) -> Values:
        """The index that a step reads, in terms of the axes of `next`."""
        return self.when(self.next.axes[self.axis] + self.reverse)

    def after(self) -> Values:
        return self.when(self.next.axes[self.axis] + (not self.reverse))

    def when(self, position: Expr) -> Values:
        return put(self.next.axes, self.axis, simplify(position))

    def loads(self) -> list[Expr]:
        return [*self.initial.loads(), *self.next.loads()]

    def map(self, change: Callable[[Stage], Stage]) -> "State":
        return replace(self, initial=change(self.initial), next=change(self.next))


def put(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


def without(items: tuple[_Item, ...], positions: Container[int]) -> tuple[_Item, ...]:
    return tuple(item for position, item in enumerate(items) if position not in positions)


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Input]
    stages: Mapping[str, Stage]  # Producers first.
    outputs: tuple[Stage, ...]  # Maps of one value, which no stage reads.
    requirements: tuple[Requirement, ...] = ()
    confined: bool = False  # Every access stays in its buffer, even where a condition is false.
    states: Mapping[str, State] = field(default_factory=dict)

    def roots(self) -> list[Stage]:
        """The outputs, and the definitions of the states."""
        return [*self.outputs, *(s for e in self.states.values() for s in (e.initial, e.next))]

    def every_stage(self) -> list[Stage]:
        return [*self.stages.values(), *self.roots()]

    def box_of(self, name: str) -> Box:
        return (self.inputs.get(name) or self.states.get(name) or self.stages[name]).box

    def with_roots(self, change: Callable[[Stage], Stage]) -> "Program":
        states = {name: state.map(change) for name, state in self.states.items()}
        return replace(self, outputs=tuple(map(change, self.outputs)), states=states)

    def map(self, change: Callable[[Stage], Stage]) -> "Program":
        stages = {name: change(stage) for name, stage in self.stages.items()}
        return replace(self.with_roots(change), stages=stages)

    def upstream(self, names: Iterable[str], stop: Container[str] = ()) -> list[str]:
        """These, and every buffer that they depend on short of `stop`."""

        def sources(name: Expr) -> list[Expr]:
            defined = self.stages.get(name.detail) or self.states.get(name.detail)
            reads = defined.loads() if defined and name.detail not in stop else []
            return [var(read.detail[0]) for read in reads]

        return [name.detail for name in walk(map(var, names), sources)]

    def downstream(self, names: Iterable[str], stop: Container[str] = ()) -> set[str]:
        """These, and every buffer short of `stop` that depends on them."""
        readers: dict[str, list[Expr]] = collections.defaultdict(list)
        for name in (*self.stages, *self.states):
            for source in sources_of([self.stages.get(name) or self.states[name]]):
                readers[source] += [] if name in stop else [var(name)]
        return {name.detail for name in walk(map(var, names), lambda name: readers[name.detail])}


def sources_of(readers: Iterable[Stage | State]) -> list[str]:
    return [read.detail[0] for reader in readers for read in reader.loads()]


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
        return not any(index.data or _counts_chunks(index) for index in value.args)
    moved = [arg for arg in value.args if arg.data]
    plain = value.op in ("select", "cast") or (value.op == "mul" and is_const(value.args[1], -1))
    return plain and len(moved) == 1 and moved[0].type != "bool" and _only_moves(moved[0])


def _counts_chunks(index: Expr) -> bool:
    """As `32 * c + i` does. Its gradient should be summed by chunks too."""
    inner = index.args[0] if index.op in BOUNDARIES else index
    factors = sorted(abs(n) for atom, n in linear(inner).terms.items() if atom.op == "var")
    return len(factors) == 2 and factors[0] == 1 and factors[1] >= 8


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

    if any(read.detail[0] in values for read in stage.loads()):
        return stage.transform(relink)
    return stage.map(lambda value: value)


def needed(stages: Mapping[str, Stage], outputs: Iterable[Stage]) -> list[str]:
    """The names of the stages that the outputs depend on, producers first."""

    def producers(stage: Stage) -> list[Expr]:
        return [var(e.detail[0]) for e in stage.loads() if e.detail[0] in stages]

    roots = [name for output in outputs for name in producers(output)]
    return [name.detail for name in walk(roots, lambda name: producers(stages[name.detail]))]


def with_values(program: Program, values: Mapping[str, Values]) -> Program:
    """With these in place of all loads of those buffers, and without what is then unused."""
    return _rebuilt(program.map(lambda stage: relinked(stage, values)), keep)


def _rebuilt(program: Program, change: Rewrite) -> Program:
    if program.states:
        live = program.upstream(sources_of(program.outputs))
        program = replace(program, states={n: s for n, s in program.states.items() if n in live})
    builder = Builder()
    values: dict[str, Values] = {}
    for name in needed(program.stages, program.roots()):
        values[name] = change(builder, name, relinked(program.stages[name], values))
    return replace(program.with_roots(lambda root: relinked(root, values)), stages=builder.stages)
