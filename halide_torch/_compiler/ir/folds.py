"""A reduction as an expression, which is how it is computed where it is used, in registers."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from .expr import INDEX, TRUE, Expr, apply, conjuncts, every, node, replace, select, var, walk
from .intervals import Span
from .program import Stage, Values, identity, own
from .simplify import linear, simplify, substitute
from .tameness import is_tame


@dataclass(frozen=True)
class Fold:
    """As an `Update` of one point. Its counters' names are unique, so that folds can nest."""

    loops: dict[Expr, Span]  # Innermost first.
    initial: Values
    values: Values
    where: Expr = TRUE
    combine: str | None = None
    lanes: bool = False  # Its one loop is a vector's lanes, which are combined in a tree.
    ordered: bool = False  # Every copy of it must round alike.

    @staticmethod
    def of(e: Expr) -> "Fold":
        count, combine, lanes, ordered = e.detail
        loops = {loop.args[0]: Span(*loop.args[1:]) for loop in e.args[:count]}
        *rest, where = e.args[count:]
        half = len(rest) // 2
        return Fold(loops, tuple(rest[:half]), tuple(rest[half:]), where, combine, lanes, ordered)

    @staticmethod
    def of_stage(name: str, stage: Stage) -> "Fold":
        update = stage.update
        assert update
        names = {counter: var(f"{name}.{counter.detail}") for counter in update.counters}
        loops = dict(zip(names.values(), update.loops, strict=True))
        for component, value in enumerate(stage.values):
            names[own(stage.axes, value.type, component)] = _state(loops, value.type, component)
        *values, where = (replace(e, names) for e in (*update.values, update.where))
        return Fold(
            loops, stage.values, tuple(values), where, update.combine, ordered=update.ordered
        )

    @staticmethod
    def over(
        loops: dict[Expr, Span],
        terms: Iterable[Expr],
        combine: str,
        where: Expr = TRUE,
        lanes: bool = False,
    ) -> Values:
        """Each term combined over the loops, of which those with one step are left out."""
        single = {counter: low for counter, (low, high) in loops.items() if low is high}
        where, *values = (substitute(e, single) for e in (where, *terms))
        initial = tuple(identity(combine, value.type) for value in values)
        if len(single) == len(loops):
            return tuple(select(where, *pair) for pair in zip(values, initial, strict=True))
        loops = {counter: span for counter, span in loops.items() if counter not in single}
        return Fold(loops, initial, tuple(values), where, combine, lanes).results()

    def states(self) -> Values:
        return tuple(_state(self.loops, value.type, i) for i, value in enumerate(self.initial))

    def assigned(self) -> Values:
        if self.combine is None:
            return self.values
        return tuple(apply(self.combine, *p) for p in zip(self.states(), self.values, strict=True))

    def expr(self) -> Expr:
        loops = (node("loop", "handle", (counter, *span)) for counter, span in self.loops.items())
        args = (*loops, *self.initial, *self.values, self.where)
        return node(
            "fold", "handle", args, (len(self.loops), self.combine, self.lanes, self.ordered)
        )

    def results(self) -> Values:
        whole = self.expr()
        return tuple(node("result", v.type, (whole,), i) for i, v in enumerate(self.initial))

    def including_initial(self, totals: Values) -> Values:
        """Its results, given those of its terms alone."""
        assert self.combine
        return tuple(
            total
            if start is identity(self.combine, total.type)
            else apply(self.combine, start, total)
            for start, total in zip(self.initial, totals, strict=True)
        )


def _state(loops: dict[Expr, Span], type_: str, component: int) -> Expr:
    return node("state", type_, (next(iter(loops)),), component)


def limited_by_data(where: Expr) -> dict[Expr, frozenset[Expr]]:
    """The variables whose ranges come from data, with the variables that those ends depend on."""
    found: dict[Expr, frozenset[Expr]] = {}
    for test in (c for c in conjuncts(where) if c.op in ("le", "lt") and c.args[0].type == INDEX):
        for variable, end in (test.args, test.args[::-1]):
            if variable.op == "var" and end.data and variable not in end.variables:
                found[variable] = found.get(variable, frozenset()) | end.variables
    return found


def steps_that_run(fold: Fold, fixed: Container[Expr] = ()) -> tuple[dict[Expr, Span], Expr]:
    """Its loops, cut short by the limits in its condition; and the rest of that condition."""
    loops, rest = dict(fold.loops), []
    for condition in conjuncts(fold.where):
        test = condition.args[0] if condition.op == "guard" else condition
        counters = test.variables & loops.keys()
        is_limit = test.op in ("le", "lt") and test.args[0].type == INDEX and len(counters) == 1
        if is_limit and (counter := next(iter(counters))) not in fixed:
            slack = simplify(test.args[1] - test.args[0] - (test.op == "lt"))
            sign = linear(slack).terms.get(counter, 0)
            end = simplify(counter - slack * sign)
            plain, (low, high) = all(map(is_tame, test.args)), loops[counter]
            if not plain and test.op == "le" and counter in test.args:  # It may be any number.
                plain, end = (
                    True,
                    apply("clamp", test.args[test.args[0] is counter], low - 1, high + 1),
                )
            plain &= not any(e.op == "fold" for e in walk([end]))
            if sign in (1, -1) and counter not in end.variables and plain:
                ends = (
                    (apply("max", low, end), high) if sign > 0 else (low, apply("min", high, end))
                )
                loops[counter] = Span(*map(simplify, ends))
                continue
        rest.append(condition)
    return loops, every(rest)


def all_ranges(stage: Stage) -> dict[Expr, Span]:
    """Those of its folds too."""
    loops = (e.args for e in walk(stage.expressions()) if e.op == "loop")
    return stage.ranges | {counter: Span(low, high) for counter, low, high in loops}


def outermost_folds(roots: Iterable[Expr]) -> list[Expr]:
    return [e for e in walk(roots, lambda e: () if e.op == "fold" else e.args) if e.op == "fold"]


def with_results(stage: Stage, fold: Expr, results: Values) -> Stage:
    changes = dict(zip(Fold.of(fold).results(), results, strict=True))
    return stage.map(lambda value: replace(value, changes))
