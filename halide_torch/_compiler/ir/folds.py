"""A reduction as an expression, which is how it is computed where it is used, in registers."""

from dataclasses import dataclass

from .expr import TRUE, Expr, apply, node, replace, var, walk
from .intervals import Span
from .program import Stage, Values, identity, own


@dataclass(frozen=True)
class Fold:
    """As an `Update` of one point. Its counters' names are unique, so that folds can nest."""

    loops: dict[Expr, Span]  # Innermost first.
    initial: Values
    values: Values
    where: Expr = TRUE
    combine: str | None = None

    @staticmethod
    def of(e: Expr) -> "Fold":
        count, combine = e.detail
        loops = {loop.args[0]: Span(*loop.args[1:]) for loop in e.args[:count]}
        *rest, where = e.args[count:]
        half = len(rest) // 2
        return Fold(loops, tuple(rest[:half]), tuple(rest[half:]), where, combine)

    @staticmethod
    def of_stage(name: str, stage: Stage) -> "Fold":
        update = stage.update
        assert update
        names = {counter: var(f"{name}.{counter.detail}") for counter in update.counters}
        loops = dict(zip(names.values(), update.loops, strict=True))
        for component, value in enumerate(stage.values):
            names[own(stage.axes, value.type, component)] = _state(loops, value.type, component)
        *values, where = (replace(e, names) for e in (*update.values, update.where))
        return Fold(loops, stage.values, tuple(values), where, update.combine)

    @staticmethod
    def over(loops: dict[Expr, Span], term: Expr, combine: str, where: Expr = TRUE) -> Expr:
        return Fold(loops, (identity(combine, term.type),), (term,), where, combine).results()[0]

    def states(self) -> Values:
        return tuple(_state(self.loops, value.type, i) for i, value in enumerate(self.initial))

    def assigned(self) -> Values:
        if self.combine is None:
            return self.values
        return (apply(self.combine, self.states()[0], self.values[0]),)

    def results(self) -> Values:
        loops = (node("loop", "handle", (counter, *span)) for counter, span in self.loops.items())
        args = (*loops, *self.initial, *self.values, self.where)
        whole = node("fold", "handle", args, (len(self.loops), self.combine))
        return tuple(node("result", v.type, (whole,), i) for i, v in enumerate(self.initial))


def _state(loops: dict[Expr, Span], type_: str, component: int) -> Expr:
    return node("state", type_, (next(iter(loops)),), component)


def all_ranges(stage: Stage) -> dict[Expr, Span]:
    """Those of its folds too."""
    loops = (e.args for e in walk(stage.expressions()) if e.op == "loop")
    return stage.ranges | {counter: Span(low, high) for counter, low, high in loops}


def outermost_folds(stage: Stage) -> list[Expr]:
    outside = walk(stage.expressions(), lambda e: () if e.op == "fold" else e.args)
    return [e for e in outside if e.op == "fold"]
