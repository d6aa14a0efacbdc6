"""Restates conditions and ranges in the forms that Halide needs once loops are split and fused."""

from collections.abc import Container
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, apply, conjuncts, every
from ..ir.folds import Fold
from ..ir.intervals import Span
from ..ir.program import Stage
from ..ir.simplify import simplify, substitute
from .sums import with_terms_chosen


def with_reads_in_range(stage: Stage, fused: Container[Expr], estimates: Estimates) -> Stage:
    """Halide loses the range of fused loops unless it can see that their extents are positive.

    It would then reject the inputs as too small. Its simplifier knows more than its bounds
    inference does, and would drop these clamps first, so there their limits are hidden.
    """
    plain = all(s.extent.op == "size" or estimates.known(s) for s in stage.box if s.bounded)
    clamped = {
        variable: Span(*(end if plain else apply("hidden", end) for end in span)).nearest(variable)
        for variable, span in stage.ranges.items()
        if variable in fused and span.bounded and estimates.most(span) > 0
    }

    def change(e: Expr) -> Expr:
        if e.op != "load":
            return e
        return e.with_args(i if i.data else substitute(i, clamped) for i in e.args)

    return stage if stage.extern else stage.transform(change)


def with_condition_in_range(stage: Stage) -> Stage:
    """Halide tests an update's condition before it tests for the end of a loop that was split."""
    if not (update := stage.update) or not all(span.bounded for span in stage.box):
        return stage
    split = [stage.axes[d] for d in update.pure]
    limited = {v: apply("min", v, stage.ranges[v].high) for v in split}
    where = every(substitute(c, limited) if c.data else c for c in conjuncts(update.where))
    return replace(stage, update=replace(update, where=simplify(where)))


def without_branches(stage: Stage, variable: Expr) -> Stage:
    """A condition that differs along a vector chooses between values, and is not a jump."""

    def parted(fold: Fold) -> Fold:
        varying = [c for c in conjuncts(fold.where) if variable in c.variables and c.op != "guard"]
        return with_terms_chosen(fold, varying) if fold.combine and varying else fold

    def change(e: Expr) -> Expr:
        return parted(Fold.of(e)).results()[0].args[0] if e.op == "fold" else e

    if update := stage.update:
        fold = parted(Fold({}, (), update.values, update.where, update.combine))
        stage = replace(stage, update=replace(update, values=fold.values, where=fold.where))
    return stage.transform(change)


def with_tails_masked(
    stage: Stage, axis: int, width: int, estimates: Estimates, interleaves: bool = False
) -> Stage:
    """A promise makes Halide run a row's last points, and interleaved stores, one by one."""
    has_tail = not estimates.divides(width, stage.box[axis])

    def change(e: Expr) -> Expr:
        hinders = e.op == "promise" and (interleaves or (has_tail and e.data))
        return apply("clamp", *e.args) if hinders else e

    return stage.transform(change)
