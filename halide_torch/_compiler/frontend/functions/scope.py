"""The open loops of a trace: their ranges, the stages made inside them, and what they require."""

import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ....lang._evaluator import Loop
from ...ir.expr import INDEX, Expr, cast, every, node, transform, var
from ...ir.expr import replace as replaced
from ...ir.intervals import Analysis, Span
from ...ir.program import Builder, Requirement, Stage, State, Update, Values, at, axes, counters
from ...ir.simplify import simplify, substitute

_PACKAGE = Path(__file__).parents[3]


def users_line() -> str:
    frame = sys._getframe()
    while frame.f_back and _PACKAGE in Path(frame.f_code.co_filename).parents:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"


def variable_of(loop: Loop) -> Expr:
    variable: Expr = loop.index.expr
    return variable


def _as_index(end: Expr) -> Expr:
    """A clamp of int64 data leaves casts in its range, which hide that a size is not negative."""

    def change(e: Expr) -> Expr:
        inner = e.args[0] if e.op == "cast" and e.type == INDEX else e
        if inner.op not in ("min", "max"):
            return e
        plain = (
            a.type == INDEX or a.op == "const" or (a.op == "cast" and a.args[0].type == INDEX)
            for a in inner.args
        )
        if e.type != INDEX or not all(plain):
            return e
        ends = (simplify(cast(INDEX, arg)) for arg in inner.args)
        return Analysis({}).least(*ends) if inner.op == "min" else Analysis({}).greatest(*ends)

    return simplify(transform(end, change))


class Scope:
    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self.builder = Builder()
        self.states: dict[str, State] = {}
        self.requirements: dict[Expr, Requirement] = {}
        self.steps: dict[Expr, Span] = {}  # Each variable's, in terms of outer ones and of data.
        self.hulls: dict[Expr, Span] = {}  # Around those, in terms of sizes and scalars.
        self._numbers = itertools.count()

    def variable(self, start: Expr, stop: Expr) -> Expr:
        steps = Span(simplify(start), simplify(stop - 1))
        analysis = Analysis(self.hulls)
        hull = Span(
            *(
                _as_index(analysis.span(end)[side]) if end.variables or end.data else end
                for side, end in enumerate(steps)
            )
        )
        if not hull.bounded:
            raise IndexError(
                "the ends of this lang.range come from data, and have no bound. Clamp them, as in "
                "lang.range(starts[i].clamp(0, N), ends[i].clamp(0, N))."
            )
        variable = var(f"i{next(self._numbers)}")
        self.steps[variable], self.hulls[variable] = steps, hull
        return variable

    def runs(self, variables: Iterable[Expr]) -> Expr:
        """Whether a point of their hulls is one of their steps."""
        uneven = (v for v in variables if self.steps[v] != self.hulls[v])
        return simplify(every(self.steps[v].holds(v) for v in uneven))

    def extremes(self, index: Expr) -> Span:
        """Over the steps that run. Inner loops go first, since their ends may name outer ones."""
        if index.data:
            return Analysis(self.hulls).span(index)
        ends = [index, index]
        for variable, side in itertools.product(map(variable_of, reversed(self.loops)), (0, 1)):
            if variable not in ends[side].variables:
                continue
            steps = self.steps[variable]
            steps = self.hulls[variable] if steps.low.data or steps.high.data else steps
            outer = ends[side].variables.union(*(end.variables for end in steps)) - {variable}
            fixed = {v: node("scalar", INDEX, detail=v.detail) for v in outer}
            analysis = Analysis({variable: Span(*(substitute(end, fixed) for end in steps))})
            end = analysis.span(substitute(ends[side], fixed))[side]
            ends[side] = substitute(end, {stand_in: v for v, stand_in in fixed.items()})
        return Span(*ends)

    def require(self, condition: Expr, *message: str | Expr, around: Collection[Expr] = ()) -> None:
        """Of sizes and scalars, wherever the open loops have a step; or those `around` these."""
        variables = (v for v in map(variable_of, self.loops) if v not in around)
        have_steps = [simplify(self.hulls[v].low <= self.hulls[v].high) for v in variables]
        if not Analysis({}).proves(condition, have_steps):
            condition = simplify(condition | ~every(have_steps))
            requirement = Requirement(condition, (f"{users_line()}:", *message))
            self.requirements.setdefault(condition, requirement)

    def free_in(self, roots: Iterable[Expr], bound: Sequence[Expr] = ()) -> list[Expr]:
        """The other variables that they use, innermost first."""
        used = frozenset[Expr]().union(*(root.variables for root in roots)) - set(bound)
        free = [v for v in map(variable_of, reversed(self.loops)) if v in used]
        if len(free) < len(used):
            raise RuntimeError(
                "a value is used outside the loop that made it. Return it from lang.array, or as "
                "an output of lang.scan."
            )
        return free

    def updated(
        self,
        label: str,
        box: Sequence[Span],
        initial: Values,
        loops: Sequence[Expr],
        place: Values,
        values: Values,
    ) -> Values:
        """A stage whose first axes are `box`; the variables of outer loops become further ones.

        `initial` is in terms of those first axes. `values` may read the stage along them.
        `loops` are variables, the innermost first. Returns its values at those first axes.
        """
        where, inner = self.runs(loops), axes(len(box))
        roots = (*initial, *place, *values, where)
        free = self.free_in(roots, (*loops, *inner))
        outer = axes(len(box) + len(free))[len(box) :]
        names = dict(zip((*free, *loops), (*outer, *counters(len(loops))), strict=True))
        update = Update(tuple(self.hulls[v] for v in loops), (*place, *outer), values, where)
        stage = Stage((*box, *(self.hulls[v] for v in free)), initial, update, label=label)
        stage = stage.map(lambda value: replaced(value, names))
        stage = stage.transform(lambda e: e.with_args((*e.args, *outer)) if e.op == "self" else e)
        return tuple(at(value, (*inner, *free)) for value in self.builder.define(stage))
