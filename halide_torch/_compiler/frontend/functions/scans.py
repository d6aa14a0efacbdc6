"""lang.scan, as a stage that holds the state before each step.

The step runs on a stand-in for the state, which gives the recurrence. Then it runs on that stage,
which gives the outputs.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....lang._arrays import Array, Index
from ....lang._evaluator import Loop, Step
from ....lang._loops import opened
from ...ir.expr import Expr, cast, const, node, transform, var
from ...ir.intervals import Span, first
from ...ir.program import Values, at, axes, own
from ...ir.simplify import simplify, substitute
from .scope import CARRIED, ENTANGLED, carries
from .values import Value, as_value, common_kind

if TYPE_CHECKING:
    from .tracer import Tracer


class Scan:
    def __init__(
        self, tracer: "Tracer", step: Step, initial: Sequence[Array], length: Value, reverse: bool
    ) -> None:
        self._tracer, self._step, self._initial = tracer, step, initial
        self._length, self._reverse = length, reverse
        # The parts of the state share their axes of equal size. The innermost comes first.
        keys = [_axis_keys(part) for part in initial]
        shared = list(
            dict.fromkeys(key for part in sorted(keys, key=len)[::-1] for key in part[::-1])
        )
        self._sizes = [Value(size, "int64", weak=True) for size, _ in shared]
        self._axes_of = [[shared.index(key) for key in part] for part in keys]

    def results(self) -> tuple[list[Array], list[Array]]:
        tracer, length = self._tracer, self._length.expr
        draws = tracer.draws
        history, kinds = self._recurrence()
        tracer.draws = draws  # The second run draws the same random numbers.

        def state_at(time: Expr) -> list[Array]:
            return [
                self._part(number, history[number], kinds[number], time)
                for number in range(len(kinds))
            ]

        with opened([(0, self._length)]) as (loop,):
            t = loop.index.expr
            before, after = (t + 1, t) if self._reverse else (t, t + 1)
            state, outputs = self._step(state_at(before), loop.index)
            stored = {
                _fingerprint(new): kept for new, kept in zip(state, state_at(after), strict=True)
            }
            stacked = [
                self._stacked(loop, stored.get(_fingerprint(each), each)) for each in outputs
            ]
        return state_at(const(0) if self._reverse else length), stacked

    def _stacked(self, loop: Loop, output: Array) -> Array:
        with opened((0, size) for size in output.shape) as inner:
            element = output[tuple(each.index for each in inner)]
            read = self._tracer.stored([loop, *inner], element)
        return Array("lang.scan", (self._length, *output.shape), read)

    def _part(self, number: int, history: Expr, kind: str, time: Expr) -> Array:
        def read(index: Index) -> Value:
            point = self._point(number, [i.expr for i in index], [const(0)] * len(self._sizes))
            return Value(at(history, (*point, time)), kind)

        return Array("lang.scan", self._initial[number].shape, read)

    def _point(self, number: int, index: Sequence[Expr], elsewhere: Sequence[Expr]) -> Values:
        own_axes = dict(zip(self._axes_of[number], index, strict=True))
        return tuple(own_axes.get(axis, other) for axis, other in enumerate(elsewhere))

    def _recurrence(self) -> tuple[Values, list[str]]:
        """Each part at the shared axes and then a time, and its dtype."""
        scope, mark = self._tracer.scope, self._tracer.new_mark()
        with opened([(0, self._length)]) as (loop,):
            kinds, draws = [self._kinds(self._initial)], self._tracer.draws
            while len(kinds) < 2 or kinds[-1] != kinds[-2]:  # A step may widen a dtype.
                self._tracer.draws = draws
                state = [self._stand_in(mark, n, kind) for n, kind in enumerate(kinds[-1])]
                after = self._step(state, loop.index)[0]
                found = zip(kinds[-1], self._kinds(after), strict=True)
                kinds.append([common_kind(*(Value(const(0, k)) for k in pair)) for pair in found])
            with opened((0, size) for size in self._sizes[::-1]) as inner:
                variables = [each.index.expr for each in inner[::-1]]
                start, values = (self._at(p, variables, kinds[-1]) for p in (self._initial, after))
        t = loop.index.expr
        ours = [e for e in carries(values) if mark in e.detail[0]]
        if any(e.op == ENTANGLED for e in ours):
            raise NotImplementedError(
                "lang.scan: the next state may not come from a reduction, a scatter or a scan "
                "of the state, though the output may. For a constant count, use Python's sum."
            )
        reads = {e: self._point(e.detail[1], e.args, variables) for e in ours}
        # An axis that is read only at its own index needs no loop of steps.
        inner_axes = axes(len(variables))
        pure = {
            v: inner_axes[d]
            for d, v in enumerate(variables)
            if all(p[d] is v for p in reads.values())
        }
        if self._reverse:
            pure[t] = self._length.expr - 1 - t
        before, now = (t + 1, t) if self._reverse else (t, t + 1)

        def from_history(e: Expr) -> Expr:
            if e.op != CARRIED or e.detail[0] != (mark,):
                return e
            return own((*self._point(e.detail[1], e.args, variables), before), e.type, e.detail[1])

        history = scope.updated(
            "lang.scan",
            (*(first(size.expr) for size in self._sizes), Span(const(0), self._length.expr)),
            tuple(
                substitute(value, dict(zip(variables, inner_axes, strict=True))) for value in start
            ),
            (*(v for v in variables if v not in pure), t),
            tuple(substitute(index, pure) for index in (*variables, now)),
            tuple(substitute(transform(value, from_history), pure) for value in values),
        )
        return history, kinds[-1]

    def _stand_in(self, mark: int, number: int, kind: str) -> Array:
        def read(index: Index) -> Value:
            return Value(node(CARRIED, kind, tuple(i.expr for i in index), ((mark,), number)))

        return Array("lang.scan", self._initial[number].shape, read)

    def _kinds(self, parts: Sequence[Array]) -> list[str]:
        return [_element(part).kind for part in parts]

    def _at(
        self, parts: Sequence[Array], variables: Sequence[Expr], kinds: Sequence[str]
    ) -> Values:
        elements = (
            part[tuple(Value(variables[axis], "int64") for axis in own_axes)]
            for part, own_axes in zip(parts, self._axes_of, strict=True)
        )
        return tuple(simplify(cast(k, e.expr)) for e, k in zip(elements, kinds, strict=True))


def _axis_keys(part: Array) -> list[tuple[Expr, int]]:
    """Each axis's size, and how many later axes have that size too."""
    sizes = [as_value(size).expr for size in part.shape]
    return [(size, sizes[axis + 1 :].count(size)) for axis, size in enumerate(sizes)]


def _element(array: Array) -> Value:
    with opened((0, size) for size in array.shape) as loops:
        element = array[tuple(loop.index for loop in loops)]
    names = {loop.index.expr: var(f"axis{d}") for d, loop in enumerate(loops)}
    return Value(substitute(element.expr, names), element.kind)


def _fingerprint(array: Array) -> tuple[object, ...]:
    """Equal for arrays that are the same."""
    element = _element(array)
    return element.expr, element.kind, *_axis_keys(array)
