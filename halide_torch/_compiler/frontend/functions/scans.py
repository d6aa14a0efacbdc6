"""lang.scan, as a state of the Program for each of its parts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....lang._arrays import Array, Index
from ....lang._evaluator import Loop, Step
from ....lang._loops import opened
from ...ir.expr import Expr, cast, const, is_float, load
from ...ir.intervals import Span
from ...ir.program import Stage, State, axes, put
from ...ir.simplify import simplify, substitute
from .scope import variable_of
from .values import Value, common_kind

if TYPE_CHECKING:
    from .tracer import Tracer

_LABEL = "lang.scan"


def scanned(
    tracer: "Tracer", step: Step, initial: Sequence[Array], length: Value, reverse: bool
) -> tuple[list[Array], list[Array]]:
    """The step runs again while it widens a dtype, as of an initial 0, or uses new outer loops."""
    scope, draws, scan = tracer.scope, tracer.draws, f"@{tracer.scans}"
    tracer.scans += 1
    names = [f"{scan}.{number}" for number in range(len(initial))]
    first, last = (length.expr, const(0)) if reverse else (const(0), length.expr)
    kinds, outer = [_Element(part).value.kind for part in initial], list[Expr]()

    def state_at(position: Expr) -> list[Array]:
        def part(name: str, kind: str, like: Array) -> Array:
            def read(index: Index) -> Value:
                return Value(load(name, (*(i.expr for i in index[::-1]), position, *outer), kind))

            return Array(_LABEL, like.shape, read)

        return list(map(part, names, kinds, initial))

    def definition(element: _Element, kind: str, time: Expr, times: Span) -> Stage:
        variables = (*element.variables, time, *outer)
        moved = dict(zip(variables, axes(len(variables)), strict=True))
        box = put(tuple(scope.hulls[v] for v in variables), len(element.variables), times)
        return Stage(box, (substitute(cast(kind, element.value.expr), moved),), label=_LABEL)

    with opened([(0, length)]) as (loop,):
        time = variable_of(loop)
        while True:
            tracer.draws, tracer.depth = draws, tracer.depth + 1
            after, outputs = step(state_at(simplify(time + reverse)), loop.index)
            tracer.depth -= 1
            starts, nexts = list(map(_Element, initial)), list(map(_Element, after))
            pairs = zip(kinds, nexts, strict=True)
            wider = [
                common_kind(*(Value(const(0, k)) for k in (a, b.value.kind))) for a, b in pairs
            ]
            elements = [*starts, *nexts]
            bound = [time, *(variable for each in elements for variable in each.variables)]
            used = scope.free_in([*outer, *(each.value.expr for each in elements)], bound)
            if (wider, used) == (kinds, outer):
                break
            kinds, outer = wider, used

        # An output that is the next state finds it in the same stage.
        staged = {
            each.value.expr: tracer.stored([], each.value)(()).expr
            for each in nexts
            if not each.variables and is_float(each.value.kind)
        }
        for name, kind, start, new in zip(names, kinds, starts, nexts, strict=True):
            new.value = Value(staged.get(new.value.expr, new.value.expr), new.value.kind)
            scope.states[name] = State(
                scan,
                tracer.depth,
                len(new.variables),
                reverse,
                definition(start, kind, time, Span(first, first)),
                definition(new, kind, time, scope.hulls[time]),
            )
        return state_at(last), [_stacked(tracer, loop, length, each, staged) for each in outputs]


class _Element:
    """An array's value, at variables of its own. The innermost comes first."""

    def __init__(self, array: Array) -> None:
        with opened((0, size) for size in array.shape) as loops:
            self.value: Value = array[tuple(loop.index for loop in loops)]
        self.variables = [variable_of(loop) for loop in reversed(loops)]


def _stacked(
    tracer: "Tracer", loop: Loop, length: Value, output: Array, staged: dict[Expr, Expr]
) -> Array:
    with opened((0, size) for size in output.shape) as inner:
        element = output[tuple(each.index for each in inner)]
        read = tracer.stored([loop, *inner], Value(substitute(element.expr, staged), element.kind))
    return Array(_LABEL, (length, *output.shape), read)
