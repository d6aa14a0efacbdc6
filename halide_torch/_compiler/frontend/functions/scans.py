"""lang.scan, as a stage that holds the state before each step.

The step runs on a stand-in for the state, which gives the recurrence. Then it runs again on that
stage, which gives the outputs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ....lang._arrays import Array, Index
from ....lang._evaluator import Loop, Step
from ....lang._loops import opened
from ...ir.expr import Expr, cast, const, is_float, node, transform
from ...ir.intervals import Span, first
from ...ir.program import Values, at, axes, own
from ...ir.simplify import simplify, substitute
from .scope import CARRIED, ENTANGLED, carries, variable_of
from .values import Value, as_value, common_kind

if TYPE_CHECKING:
    from .tracer import Tracer

_marks = itertools.count()


@dataclass(frozen=True)
class _Recurrence:
    """`values` has each part of the next state, at the step `time` and the point `variables`."""

    time: Expr
    variables: list[Expr]
    initial: Values
    values: Values
    has_outputs: bool
    arrays: dict[int, int]  # Which part each array of the step is, by its place among them.


class Scan:
    def __init__(
        self, tracer: "Tracer", step: Step, initial: Sequence[Array], length: Value, reverse: bool
    ) -> None:
        self._tracer, self._step, self._initial = tracer, step, initial
        self._length, self._reverse, self._mark = length, reverse, next(_marks)
        # The parts of the state share their axes of equal size. The innermost comes first.
        keys = [_axis_keys(part) for part in initial]
        largest_first = sorted(keys, key=len, reverse=True)
        shared = list(dict.fromkeys(key for part in largest_first for key in part[::-1]))
        self._sizes = [Value(size, "int64", weak=True) for size, _ in shared]
        self._axes_of = [[shared.index(key) for key in part] for part in keys]

    def results(self) -> tuple[list[Array], list[Array]]:
        tracer, draws = self._tracer, self._tracer.draws
        recurrence = self._recurrence()
        history = self._history(recurrence)
        last = self._state(history, const(0) if self._reverse else self._length.expr)
        if not recurrence.has_outputs:
            return last, []
        tracer.draws = draws  # The second run draws the same random numbers.
        with opened([(0, self._length)]) as (loop,):
            before, after = (self._state(history, t) for t in self._times(variable_of(loop)))
            # An output that reads the next state finds it stored.
            for place, part in recurrence.arrays.items():
                tracer.known[len(tracer.readers) + place] = after[part].read
            state, outputs = self._step(before, loop.index)
            pairs = ((new[()], kept[()]) for new, kept in zip(state, after, strict=True))
            stored = {new.expr: kept.expr for new, kept in pairs if _is_worth_keeping(new, kept)}
            return last, [self._stacked(loop, output, stored) for output in outputs]

    def _times(self, t: Expr) -> tuple[Expr, Expr]:
        """Where the history has the state before the step t, and after it."""
        return (t + 1, t) if self._reverse else (t, t + 1)

    def _stacked(self, loop: Loop, output: Array, stored: dict[Expr, Expr]) -> Array:
        with opened((0, size) for size in output.shape) as inner:
            element = output[tuple(each.index for each in inner)]
            element = Value(substitute(element.expr, stored), element.kind)
            read = self._tracer.stored([loop, *inner], element)
        return Array("lang.scan", (self._length, *output.shape), read)

    def _state(self, history: Values, time: Expr) -> list[Array]:
        def part(number: int) -> Array:
            def read(index: Index) -> Value:
                point = self._point(number, [i.expr for i in index], [const(0)] * len(self._sizes))
                return Value(at(history[number], (*point, time)))

            return Array("lang.scan", self._initial[number].shape, read)

        return list(map(part, range(len(history))))

    def _point(self, number: int, index: Sequence[Expr], elsewhere: Sequence[Expr]) -> Values:
        own_axes = dict(zip(self._axes_of[number], index, strict=True))
        return tuple(own_axes.get(axis, other) for axis, other in enumerate(elsewhere))

    def _recurrence(self) -> _Recurrence:
        tracer, draws = self._tracer, self._tracer.draws
        with opened([(0, self._length)]) as (loop,):
            kinds, widened = None, list(map(_kind_of, self._initial))
            while kinds != widened:  # A step may widen a dtype, as that of an initial 0.
                kinds, tracer.draws, earlier = widened, draws, len(tracer.readers)
                after, outputs = self._step(list(map(self._stand_in, enumerate(kinds))), loop.index)
                pairs = zip(kinds, map(_kind_of, after), strict=True)
                widened = [common_kind(*(Value(const(0, k)) for k in pair)) for pair in pairs]
            with opened((0, size) for size in self._sizes[::-1]) as inner:
                variables = list(map(variable_of, inner[::-1]))
                initial, values = (self._at(p, variables, widened) for p in (self._initial, after))
            made = tracer.readers[earlier:]
            arrays = {
                made.index(part.read): number
                for number, part in enumerate(after)
                if part.read in made and _kind_of(part) == widened[number]
                if is_float(widened[number])
            }
        return _Recurrence(variable_of(loop), variables, initial, values, bool(outputs), arrays)

    def _history(self, recurrence: _Recurrence) -> Values:
        """Each part, at the shared axes and then at a time."""
        t, variables = recurrence.time, recurrence.variables
        ours = [e for e in carries(recurrence.values) if self._mark in e.detail[0]]
        if any(e.op == ENTANGLED for e in ours):
            raise NotImplementedError(
                "lang.scan: the next state may not come from a reduction, a scatter or a scan "
                "of the state, though the output may. For a constant count, use Python's sum."
            )
        if not recurrence.values:
            return ()
        as_axes = dict(zip(variables, axes(len(variables)), strict=True))
        points = [self._point(e.detail[1], e.args, variables) for e in ours]
        # An axis that is read only at its own index needs no loop of steps.
        loops = [v for d, v in enumerate(variables) if any(point[d] is not v for point in points)]
        moved = {v: axis for v, axis in as_axes.items() if v not in loops}
        moved |= {t: self._length.expr - 1 - t} if self._reverse else {}
        # Where the last state is all that matters, each step overwrites the one before.
        timed = bool(loops) or recurrence.has_outputs
        before, now = ([time] * timed for time in self._times(t))
        times = [Span(const(0), self._length.expr)] * timed

        def from_history(e: Expr) -> Expr:
            if e.op != CARRIED or e.detail[0] != (self._mark,):
                return e
            return own((*self._point(e.detail[1], e.args, variables), *before), e.type, e.detail[1])

        return self._tracer.scope.updated(
            "lang.scan",
            (*(first(size.expr) for size in self._sizes), *times),
            tuple(substitute(value, as_axes) for value in recurrence.initial),
            (*loops, t),
            tuple(substitute(index, moved) for index in (*variables, *now)),
            tuple(substitute(transform(v, from_history), moved) for v in recurrence.values),
        )

    def _stand_in(self, part: tuple[int, str]) -> Array:
        number, kind = part

        def read(index: Index) -> Value:
            return Value(node(CARRIED, kind, tuple(i.expr for i in index), ((self._mark,), number)))

        return Array("lang.scan", self._initial[number].shape, read)

    def _at(self, parts: Sequence[Array], variables: list[Expr], kinds: list[str]) -> Values:
        elements = (
            part[tuple(Value(variables[axis], "int64") for axis in own_axes)]
            for part, own_axes in zip(parts, self._axes_of, strict=True)
        )
        return tuple(simplify(cast(k, e.expr)) for e, k in zip(elements, kinds, strict=True))


def _axis_keys(part: Array) -> list[tuple[Expr, int]]:
    """Each axis's size, and how many later axes have that size too."""
    sizes = [as_value(size).expr for size in part.shape]
    return [(size, sizes[axis + 1 :].count(size)) for axis, size in enumerate(sizes)]


def _kind_of(array: Array) -> str:
    with opened((0, size) for size in array.shape) as loops:
        element: Value = array[tuple(loop.index for loop in loops)]
    return element.kind


def _is_worth_keeping(new: Value | Array, kept: Value | Array) -> bool:
    if isinstance(new, Array) or isinstance(kept, Array):
        return False
    return is_float(new.kind) and new.kind == kept.kind and new.expr.op not in ("const", "load")
