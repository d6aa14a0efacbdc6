"""Narrows a Program to what one turn of a loop needs of it."""

from collections.abc import Container, Mapping
from dataclasses import replace

from ..ir.expr import Expr, const, walk
from ..ir.expr import replace as replaced
from ..ir.intervals import ANYWHERE, Analysis, Span
from ..ir.program import Box, Program, Stage, State, Values, axes, put, without
from ..ir.simplify import constant_of, simplify

_MOST_WIDENINGS = 8


class Restriction:
    """The boxes of the outputs, and the steps of some scans, start from `start`.

    A stage is `inside` the loop if what is needed of it moves with that, and has one size, give or
    take `count`. Those that are `apart` stay outside in any case, and the `pinned` ones inside.
    """

    def __init__(
        self,
        program: Program,
        start: Expr,
        count: Expr,
        apart: Container[str],
        pinned: Container[str],
    ) -> None:
        self._program, self._start, self._count, self._pinned = program, start, count, pinned
        self.needs: dict[str, Box] = {}
        self.inside: dict[str, Box] = {}
        for output in program.outputs:
            self._visit(output)
        for turn in range(2 * _MOST_WIDENINGS):
            before = dict(self.needs)
            for name in (*program.states, *reversed(list(program.stages))):
                if name in self.needs and name not in apart:
                    self._narrow(name)
            if grown := [n for n in program.states if self.needs.get(n) != before.get(n)]:
                # A step that reads its neighbours needs ever more of them.
                for name in grown if turn >= _MOST_WIDENINGS else ():
                    self.needs[name] = (ANYWHERE,) * len(self.needs[name])
            elif self.needs == before:
                break

    def moves(self, span: Span) -> bool:
        return self._start in walk(span)

    def _visit(self, stage: Stage) -> None:
        analysis, plain = Analysis(stage.ranges), Analysis({})
        for read in stage.loads():
            box = tuple(map(analysis.span, read.args))
            self.needs[read.detail[0]] = tuple(
                map(plain.union, self.needs.get(read.detail[0], box), box)
            )

    def _narrow(self, name: str) -> None:
        program, state = self._program, self._program.states.get(name)
        update = None if state else program.stages[name].update
        box = program.box_of(name)
        for d, span in enumerate(self.needs[name]):
            free = d != state.axis if state else not update or d in update.pure
            sizes = (constant_of(span.extent - each) for each in (const(0), self._count))
            if free and span.bounded and self.moves(span) and any(s is not None for s in sizes):
                box = put(box, d, span)
        self.inside.pop(name, None)
        if name in self._pinned or any(map(self.moves, box)):
            self.inside[name] = box
            for stage in (
                _definitions(state, box) if state else [replace(program.stages[name], box=box)]
            ):
                self._visit(stage)

    def localized(self, program: Program, places: Values) -> tuple[Program, Values]:
        """Of what is inside. Each box that moved now starts at 0, less its axes of one point."""
        frames = {
            name: self._frame(box, state.axis if (state := program.states.get(name)) else None)
            for name, box in self.inside.items()
        }

        def local(stage: Stage, box: Box, frame: _Frame) -> Stage:
            return frame.restated(replace(stage, box=box), frames)

        stages = {
            name: local(stage, self.inside[name], frames[name])
            for name, stage in program.stages.items()
            if name in frames
        }
        states = {}
        for name in (name for name in program.states if name in frames):
            state, frame = program.states[name], frames[name]
            initial, step = (local(s, s.box, frame) for s in _definitions(state, self.inside[name]))
            axis = state.axis - sum(d < state.axis for d in frame.dropped)
            states[name] = replace(state, axis=axis, initial=initial, next=step)
        both = [
            local(
                replace(output, values=(*output.values, place)), output.box, self._frame(output.box)
            )
            for output, place in zip(program.outputs, places, strict=True)
        ]
        outputs = tuple(replace(each, values=each.values[:1]) for each in both)
        program = replace(program, stages=stages, states=states, outputs=outputs)
        return program, tuple(each.values[1] for each in both)

    def _frame(self, box: Box, kept: int | None = None) -> "_Frame":
        origins = {d: span.low for d, span in enumerate(box) if self.moves(span)}
        return _Frame(origins, [d for d in origins if box[d].low is box[d].high and d != kept])


def _definitions(state: State, box: Box) -> list[Stage]:
    stages = state.initial, state.next
    return [replace(stage, box=put(box, state.axis, stage.box[state.axis])) for stage in stages]


class _Frame:
    def __init__(self, origins: Mapping[int, Expr], dropped: list[int]) -> None:
        self.origins, self.dropped = origins, dropped

    def index(self, given: Values) -> Values:
        moved = (simplify(i - self.origins.get(d, 0)) for d, i in enumerate(given))
        return without(tuple(moved), self.dropped)

    def restated(self, stage: Stage, frames: Mapping[str, "_Frame"]) -> Stage:
        new = iter(axes(len(stage.box)))
        point, box = {}, []
        for d, (axis, span) in enumerate(zip(stage.axes, stage.box, strict=True)):
            point[axis] = span.low if d in self.dropped else next(new) + self.origins.get(d, 0)
            if d in self.origins:
                point[axis] = span.low if span.low is span.high else point[axis]
                span = Span(*(simplify(end - self.origins[d]) for end in span))
            box.append(span)

        def access(e: Expr) -> Expr:
            frame = self if e.op == "self" else frames.get(e.detail[0]) if e.op == "load" else None
            return e.with_args(frame.index(e.args)) if frame else e

        stage = stage.map(lambda value: replaced(value, point)).transform(access)
        update = stage.update and replace(stage.update, place=self.index(stage.update.place))
        return replace(stage, box=without(tuple(box), self.dropped), update=update)
