"""Restates conditions and ranges in the forms that Halide needs once loops are split and fused."""

from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, apply, conjuncts, every, select
from ..ir.folds import Fold
from ..ir.program import Stage, identity
from ..ir.simplify import simplify, substitute
from .plan import Placement


def with_reads_in_range(stage: Stage, placement: Placement, estimates: Estimates) -> Stage:
    """Halide loses the range of fused loops unless it can see that their extents are positive.

    It would then reject the inputs as too small.
    """
    vector = stage.axes[placement.axis] if placement.width > 1 else None
    clamped = {
        variable: span.nearest(variable)
        for variable, span in stage.ranges.items()
        if variable is not vector and (placement.atomic or variable in stage.axes)
        if span.bounded and estimates.most(span) > 0
    }

    def change(e: Expr) -> Expr:
        if e.op != "load":
            return e
        return e.with_args(i if i.data else substitute(i, clamped) for i in e.args)

    return stage if stage.extern else stage.transform(change)


def with_condition_in_range(stage: Stage, placement: Placement) -> Stage:
    """Halide tests an update's condition before it tests for the end of a loop that was split."""
    if not (update := stage.update) or not all(span.bounded for span in stage.box):
        return stage
    split = [stage.axes[d] for d in update.pure] + list(update.counters) * placement.atomic
    limited = {v: apply("min", v, stage.ranges[v].high) for v in split}
    where = every(substitute(c, limited) if c.data else c for c in conjuncts(update.where))
    return replace(stage, update=replace(update, where=simplify(where)))


def without_branches(stage: Stage, variable: Expr) -> Stage:
    """A condition that differs along a vector chooses between values, and is not a jump."""

    def parted(where: Expr, term: Expr, combine: str) -> tuple[Expr, Expr]:
        varying = [c for c in conjuncts(where) if variable in c.variables and c.op != "guard"]
        term = select(every(varying), term, identity(combine, term.type))
        return every(c for c in conjuncts(where) if c not in varying), term

    def change(e: Expr) -> Expr:
        if e.op != "fold" or not (fold := Fold.of(e)).combine or fold.where is TRUE:
            return e
        where, term = parted(fold.where, fold.values[0], fold.combine)
        return replace(fold, values=(term,), where=where).results()[0].args[0]

    if (update := stage.update) and update.combine:
        where, term = parted(update.where, update.values[0], update.combine)
        stage = replace(stage, update=replace(update, values=(term,), where=where))
    return stage.transform(change)
