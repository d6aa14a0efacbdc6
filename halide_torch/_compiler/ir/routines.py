"""Programs inside loops, which is what a scan becomes when no one update can hold its step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

from .expr import Expr, walk
from .intervals import first
from .program import Input, Program, Values, at, sources_of

_Step = TypeVar("_Step")


@dataclass(frozen=True)
class Run:
    """A Program with no states. Its inputs are the tensors and buffers around it."""

    program: Program
    places: Values  # Where each output goes, as a load in terms of that output's axes.

    @staticmethod
    def of(program: Program, places: Values) -> "Run":
        """With just the inputs that it reads, and outputs that start at 0."""
        outputs, moved = [], []
        for output, place in zip(program.outputs, places, strict=True):
            point = [axis + span.low for axis, span in zip(output.axes, output.box, strict=True)]
            box = tuple(first(span.extent) for span in output.box)
            outputs.append(replace(output, box=box, values=(at(output.values[0], point),)))
            moved.append(at(place, point))
        read = set(sources_of(program.every_stage()))
        inputs = {name: source for name, source in program.inputs.items() if name in read}
        return Run(replace(program, inputs=inputs, outputs=tuple(outputs)), tuple(moved))


@dataclass(frozen=True)
class Allocate:
    """The buffer lasts to the end of its Routine. Each of its axes starts at 0."""

    name: str
    buffer: Input


@dataclass(frozen=True)
class Loop(Generic[_Step]):
    counter: Expr  # A scalar, which counts from 0.
    count: Expr
    parallel: bool
    leaves: Mapping[Expr, Expr]  # Scalars and sizes that follow from the counter.
    body: Sequence["_Step | Allocate | Loop[_Step]"]


Statement: TypeAlias = Run | Allocate | Loop[Run]
Routine: TypeAlias = Sequence[Statement]


def calls_into_halide(program: Program) -> bool:
    stages = program.every_stage()
    effects = (e.op in ("require", "print") for s in stages for e in walk(s.expressions()))
    return any(stage.extern for stage in stages) or any(effects)


def steps_of(routine: Sequence[_Step | Allocate | Loop[_Step]]) -> Iterator[_Step]:
    for statement in routine:
        if isinstance(statement, Loop):
            inner: Iterator[_Step] = steps_of(statement.body)
            yield from inner
        elif not isinstance(statement, Allocate):
            yield statement


def allocations_of(routine: Sequence[_Step | Allocate | Loop[_Step]]) -> Iterator[Allocate]:
    for statement in routine:
        if isinstance(statement, Loop):
            yield from allocations_of(statement.body)
        elif isinstance(statement, Allocate):
            yield statement


def buffers_of(routine: Routine) -> set[str]:
    """Those that it reads or writes."""
    return {
        name
        for run in steps_of(routine)
        for name in (*run.program.inputs, *(place.detail[0] for place in run.places))
    }
