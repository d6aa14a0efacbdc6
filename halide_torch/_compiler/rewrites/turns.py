"""Cuts a Program in three around one loop: what comes before it, one turn, and what comes after."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..ir.expr import Expr, apply, cast, const, load, select
from ..ir.intervals import Analysis, Span, first
from ..ir.program import (
    Box,
    Input,
    Program,
    Stage,
    State,
    Update,
    Values,
    at,
    axes,
    counters,
    identity,
    put,
    sources_of,
    with_values,
    without,
)
from ..ir.routines import Allocate, Loop, Routine, Run
from ..ir.scans import read_back, scans_of
from ..ir.simplify import simplify, substitute
from ..ir.stages import output_name, stages_of
from .alignment import Alignment, Place
from .restriction import Restriction
from .sums import widened

_Slots = Literal["two", "chunks", "steps"]  # How many of a scan's states a buffer holds.


@dataclass(frozen=True)
class Turns:
    counter: Expr
    count: Expr
    parallel: bool
    leaves: Mapping[Expr, Expr]
    number: Expr  # Of the turn's piece, counting from the start of the axis.
    start: Expr
    length: Expr

    def piece(self, shift: int = 0) -> Span:
        return Span(simplify(self.start - shift), simplify(self.start - shift + self.length - 1))

    def around(self, body: Routine) -> Loop[Run]:
        return Loop(self.counter, self.count, self.parallel, self.leaves, body)


class Cut:
    """The loop goes along `span`. If those are the steps of a `scan`, it carries its state."""

    def __init__(self, program: Program, span: Span, turns: Turns, scan: str | None = None) -> None:
        self.program, self.turns, self._span = program, turns, span
        self._parts = scans_of(program)[scan] if scan else {}
        self._scan, self.allocations = scan, list[Allocate]()
        self._inputs = dict(program.inputs)
        self._stages, self._states = dict(program.stages), dict(program.states)  # For a turn.
        self._early: dict[Expr, Stage] = {}  # By their places.
        self._written: dict[Expr, Stage] = {}

    @property
    def has_results(self) -> bool:
        return bool(self._written)

    def _buffer(self, type_: str, box: Box, *slots: Expr) -> str:
        name = f"{self.turns.counter.detail}_{len(self.allocations)}"
        extents = (*(span.extent for span in box), *slots)
        # A clamp may land on the first element of an empty buffer.
        shape = tuple(first(e if e.op == "size" else apply("max", e, 1)) for e in extents)
        self._inputs[name] = Input(type_, shape)
        self.allocations.append(Allocate(name, self._inputs[name]))
        return name

    def _at(self, name: str, box: Box, *slots: Expr) -> Expr:
        index = (simplify(axis - span.low) for axis, span in zip(axes(len(box)), box, strict=True))
        return load(name, (*index, *map(simplify, slots)), self._inputs[name].type)

    def _slot(self, name: str, state: State, slot: Expr) -> Expr:
        """Time is the buffer's outermost axis."""
        index = without(self._at(name, state.box).args, [state.axis])
        return load(name, (*index, simplify(slot)), state.type)

    def follow(
        self,
        alignment: Alignment | None,
        places: Values,
        affords: Callable[[Box], bool],
        never_kept: Container[str] = (),
    ) -> tuple[Program, Values]:
        """Moves into the loop all that can go there, and returns what is left for afterwards."""
        program, lined = self.program, alignment.axes if alignment else {}
        stages = stages_of(program)
        sums = {
            n: p for n, p in (alignment.sums if alignment else {}).items() if affords(stages[n].box)
        }
        outputs = {}
        for position, (output, place) in enumerate(zip(program.outputs, places, strict=True)):
            if (name := output_name(position)) in lined:
                self._write(place, output, *lined[name])
            else:
                outputs[place] = output
        ready = {*sums, *self._parts, *(n for n in lined if n in stages or not self._parts)}
        ready = {name for name in ready if name not in never_kept}
        later = dict(program.stages)
        for name, values in read_back(program, self._scan).items() if self._scan else ():
            later[name] = later[name] if name in ready else replace(later[name], values=values)
        after = replace(program, stages=later, outputs=tuple(outputs.values()))
        found: dict[str, Values] = {}
        readers: list[Stage | State] = [*after.outputs]
        for name in after.upstream(sources_of(after.outputs), ready):
            if name in sums and name in ready:
                later[name] = self._summed(name, sums[name])
            elif name in ready - self._parts.keys():
                found[name] = self._stored(name, *lined[name])
            elif name not in ready and name not in program.inputs:
                readers.append(later.get(name) or program.states[name])
        if self._parts:
            reads = ((e, self._parts.get(e.detail[0])) for each in readers for e in each.loads())
            timed = any(state and e.args[state.axis] is not state.last for e, state in reads)
            for name, buffer in self.carry("steps" if timed else "two").items():
                state = self._parts[name]
                time = state.next.axes[state.axis] - state.steps.low
                slot = time if timed else apply("max", self.turns.count, 0) % 2
                found[name] = (self._slot(buffer.name, state, slot),)
        return with_values(replace(after, inputs=dict(self._inputs)), found), tuple(outputs)

    def _write(self, place: Expr, stage: Stage, axis: int, shift: int) -> None:
        self._written[place] = replace(stage, box=put(stage.box, axis, self.turns.piece(shift)))

    def _stored(self, name: str, axis: int, shift: int) -> Values:
        box, copies = self.program.box_of(name), self._copies(name)
        places = tuple(self._at(self._buffer(copy.values[0].type, box), box) for copy in copies)
        for place, copy in zip(places, copies, strict=True):
            self._write(place, copy, axis, shift)
        return places

    def _copies(self, name: str) -> list[Stage]:
        state, box = self.program.states.get(name), self.program.box_of(name)
        stage = state.next if state else self.program.stages[name]
        reads = (load(name, stage.axes, v.type, i) for i, v in enumerate(stage.values))
        return [Stage(box, (read,), label=stage.label) for read in reads]

    def _summed(self, name: str, place: Place) -> Stage:
        """Each turn adds up its own terms. Returns the stage as it is after the loop."""
        stage, turns = self.program.stages[name], self.turns
        update, box = stage.update, stage.box
        assert update and update.combine
        (start,), loop = stage.values, update.counters.index(place.variable)
        moved = {place.variable: place.variable + turns.start - place.shift}
        part = replace(stage, values=(identity(update.combine, start.type),))
        part = part.map(lambda value: substitute(value, moved))
        assert part.update
        loops = put(update.loops, loop, first(turns.length))
        self._stages[f"{name} in a turn"] = replace(part, update=replace(part.update, loops=loops))
        own = load(f"{name} in a turn", stage.axes, start.type)
        if turns.parallel:
            buffer = self._buffer(start.type, box, turns.count)
            self._written[self._at(buffer, box, turns.counter)] = Stage(
                box, (own,), label=stage.label
            )
            term = self._at(buffer, box, *counters(1))
            total = Update((first(turns.count),), stage.axes, (term,), combine=update.combine)
            return replace(stage, update=total)
        own = widened(own) if update.combine == "add" else own
        buffer = self._buffer(own.type, box, const(2))
        self._early[self._at(buffer, box, const(0))] = Stage(
            box, (identity(update.combine, own.type),), label=stage.label
        )
        new = apply(update.combine, self._at(buffer, box, turns.counter % 2), own)
        self._written[self._at(buffer, box, (turns.counter + 1) % 2)] = Stage(
            box, (new,), label=stage.label
        )
        last = cast(start.type, self._at(buffer, box, apply("max", turns.count, 0) % 2))
        return Stage(box, (simplify(apply(update.combine, start, last)),), label=stage.label)

    def carry(self, slots: _Slots) -> dict[str, Allocate]:
        """Gives each part of the state a buffer, which one turn writes and the next one reads."""
        turns, buffers = self.turns, {}
        for name, state in self._parts.items():
            low, reverse, time = state.steps.low, state.reverse, state.next.axes[state.axis]
            piece = Span(turns.start, simplify(turns.start + turns.length))
            count, begins, reads, writes = {
                "two": (const(2), const(0), turns.counter % 2, (turns.counter + 1) % 2),
                "chunks": (
                    turns.count + 1,
                    turns.count * reverse,
                    turns.number + reverse,
                    turns.number + (not reverse),
                ),
                "steps": (
                    state.steps.extent + 1,
                    state.first - low,
                    piece[reverse] - low,
                    time - low,
                ),
            }[slots]
            buffer = self._buffer(state.type, without(state.box, [state.axis]), simplify(count))
            self._early[self._slot(buffer, state, begins)] = state.initial
            times = (
                turns.piece(-(not reverse)) if slots == "steps" else Span(*[piece[not reverse]] * 2)
            )
            (copy,) = self._copies(name)
            self._written[self._slot(buffer, state, writes)] = replace(copy, box=state.along(times))
            self._restart(name, self._slot(buffer, state, reads))
            buffers[name] = self.allocations[-1]
        return buffers

    def restarted(self, scans: Sequence[str]) -> list[str]:
        """Those of them that a turn reads."""
        states = {n: replace(s, initial=s.next) for n, s in self._states.items()}
        turn = replace(self.program, stages=self._stages, states=states)
        read = turn.upstream(sources_of(self._written.values()))
        return [s for s in scans if not scans_of(self.program)[s].keys().isdisjoint(read)]

    def resume(self, scan: str, buffers: Mapping[str, Allocate]) -> None:
        """Each turn takes that scan's steps again, from the state that was kept for its chunk."""
        for name, state in scans_of(self.program)[scan].items():
            buffer = buffers[name]
            self._inputs[buffer.name] = buffer.buffer
            self._restart(name, self._slot(buffer.name, state, self.turns.number + state.reverse))

    def _restart(self, name: str, held: Expr) -> None:
        state = self.program.states[name]
        state = replace(state, next=replace(state.next, box=state.along(self.turns.piece())))
        start = Stage(state.along(Span(state.first, state.first)), (held,), label=state.next.label)
        self._states[name] = replace(state, initial=start)

    def body(self, alignment: Alignment) -> tuple[Program, Values]:
        outputs, turns = tuple(self._written.values()), self.turns
        program = Program(
            self._inputs, self._stages, outputs, (), self.program.confined, self._states
        )
        partial = self._stages.keys() - self.program.stages.keys()
        restriction = Restriction(program, turns.start, turns.length, alignment.apart, partial)
        hoisted = {
            name: self._hoisted(name, need, restriction)
            for name, need in restriction.needs.items()
            if name not in restriction.inside and name not in self._inputs
        }
        program, places = restriction.localized(program, tuple(self._written))
        program = with_values(replace(program, inputs=dict(self._inputs)), hoisted)
        for name, state in self._states.items():
            if state is not self.program.states[name] and turns.length is const(1):
                program = _with_one_step(program, name)
        return with_values(program, {}), places

    def _hoisted(self, name: str, need: Box, restriction: Restriction) -> Values:
        box = tuple(
            span
            if span.low is span.high and span.bounded and not restriction.moves(span)
            else whole
            for span, whole in zip(need, self.program.box_of(name), strict=True)
        )
        places = []
        for copy in self._copies(name):
            places.append(self._at(self._buffer(copy.values[0].type, box), box))
            self._early[places[-1]] = replace(copy, box=box)
        return tuple(places)

    def before(self) -> tuple[Program, Values]:
        program = replace(self.program, outputs=tuple(self._early.values()))
        return with_values(program, {}), tuple(self._early)


def _with_one_step(program: Program, name: str) -> Program:
    """A scan of one step is no scan."""
    if (state := program.states.get(name)) is None:
        return program

    def at_the_start(stage: Stage) -> Stage:
        """The time may be a variable of one value, as the counter of a sum over the steps is."""
        analysis, start = Analysis(stage.ranges), Span(state.first, state.first)
        return stage.transform(
            lambda e: (
                at(state.initial.values[0], e.args)
                if is_read(e) and analysis.span(e.args[state.axis]) == start
                else e
            )
        )

    def at_either_end(e: Expr) -> Expr:
        if not is_read(e):
            return e
        ends = (at(value, e.args) for value in (*state.initial.values, *step.values))
        return simplify(select(e.args[state.axis].equals(state.first), *ends))

    def is_read(e: Expr) -> bool:
        return e.op == "load" and e.detail[0] == name

    program = program.map(at_the_start)
    step = program.states[name].next
    return program.map(lambda stage: stage.transform(at_either_end))
