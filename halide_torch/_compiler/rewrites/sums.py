"""Regroups reductions: into parts that can run at once, and into groups that round less."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import (
    TRUE,
    Expr,
    apply,
    cast,
    conjuncts,
    const,
    every,
    is_const,
    is_float,
    load,
    select,
    var,
)
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, limited_by_data
from ..ir.intervals import Ranges, Span, first
from ..ir.program import Stage, Values, axes, identity
from ..ir.simplify import simplify, substitute

# A float32 sum of this many terms is off by less than 4e-6 of the sum of their magnitudes.
GROUP = 128
_DEEPEST_FACTOR = 6


def may_regroup(fold: Fold, confined: bool) -> bool:
    return may_restate(fold, confined) and not fold.ordered


def may_restate(fold: Fold, confined: bool) -> bool:
    """Halide may need a generator's condition as it is, to see that the reads are in bounds."""
    ours = all(condition.op == "guard" for condition in conjuncts(fold.where))
    # It also needs a range from data as it is, to take only those steps.
    is_even = not limited_by_data(fold.where)
    return bool(fold.combine) and not fold.lanes and is_even and (confined or ours)


def quotient_up(dividend: Expr, divisor: Expr | int) -> Expr:
    return simplify((dividend + divisor - 1) // divisor)


def staged(
    name: str, values: Iterable[Expr], ranges: Ranges, label: str, kept: Collection[Expr] = ()
) -> tuple[Stage, Values]:
    """A stage of the values, over the variables that they use or that are kept; and its loads."""
    values = tuple(values)
    kept = [v for v in ranges if v in kept or any(v in value.variables for value in values)]
    inside = (substitute(v, dict(zip(kept, axes(len(kept)), strict=True))) for v in values)
    stage = Stage(tuple(ranges[v] for v in kept), tuple(inside), label=label)
    return stage, tuple(load(name, kept, v.type, i) for i, v in enumerate(values))


def with_terms_chosen(fold: Fold, conditions: Sequence[Expr]) -> Fold:
    """These of its conditions choose between values, and are no longer jumps."""
    assert fold.combine
    terms = (select(every(conditions), t, identity(fold.combine, t.type)) for t in fold.values)
    where = every(c for c in conjuncts(fold.where) if c not in conditions)
    return replace(fold, values=tuple(map(simplify, terms)), where=simplify(where))


def _divided(fold: Fold, counter: Expr, count: Expr) -> tuple[Expr, Expr, Expr, Fold]:
    """Two counters in place of one, the first of so many steps; and the index that they make."""
    span, near, far = fold.loops[counter], var(f"{counter.detail}i"), var(f"{counter.detail}o")
    new = {near: first(count), far: first(quotient_up(span.extent, count))}
    loops: dict[Expr, Span] = {}
    for other, its_span in fold.loops.items():
        loops |= new if other is counter else {other: its_span}
    return near, far, simplify(span.low + near + far * count), replace(fold, loops=loops)


def _moved(fold: Fold, counter: Expr, index: Expr) -> Fold:
    *values, where = (substitute(e, {counter: index}) for e in (*fold.values, fold.where))
    return replace(fold, values=tuple(values), where=where)


def within(index: Expr, span: Span, estimates: Estimates) -> Expr:
    """Halide checks a clamped read even in an empty loop, unless it has a promise.

    But it cannot mask a vector that holds a promise, and runs a row's end on scalars instead.
    """
    if estimates.least(span) > 0:
        return span.nearest(index)
    return apply("promise", apply("min", index, span.high), *span)


def in_runs(
    fold: Fold, counter: Expr, count: Expr, sizes: Estimates, clamped: bool = True
) -> tuple[Fold, Expr, Expr]:
    """With counters for the steps of a run of so many, and for the runs."""
    span = fold.loops[counter]
    near, far, index, fold = _divided(fold, counter, count)
    if sizes.divides(count, span):
        return _moved(fold, counter, index), near, far
    fold = _moved(fold, counter, within(index, span, sizes) if clamped else index)
    return replace(fold, where=simplify(fold.where & apply("guard", index <= span.high))), near, far


def even_share(span: Span, parts: Expr | int, estimates: Estimates) -> Expr:
    """The length of runs that make at most so many parts, with few steps to spare."""
    share = simplify(apply("max", quotient_up(apply("max", span.extent, 1), parts), 1))
    known = estimates.known(first(share))
    return const(known) if known else share


def across_lanes(fold: Fold, counter: Expr, lanes: int, estimates: Estimates) -> tuple[Fold, Expr]:
    """With a counter for the lanes, which take turns along the given one.

    The last vector moves back, and skips what it has seen. See `too_short` for what is left out.
    """
    span = fold.loops[counter]
    lane, far, index, fold = _divided(fold, counter, const(lanes))
    start = apply("min", apply("likely", index - lane), span.high + 1 - lanes)
    place, counts = start + lane, lane >= index - lane - start
    if estimates.divides(lanes, span):
        place, counts = index, TRUE
    elif estimates.most(span) < lanes:
        place, counts = within(index, span, estimates), index <= span.high
    elif estimates.least(span) < lanes:
        vectors = apply("min", fold.loops[far].extent, span.extent // lanes * 2)  # None, if short.
        fold = replace(fold, loops=fold.loops | {far: first(simplify(vectors))})
        place = apply("promise", place, *span)
    fold = _moved(fold, counter, place)
    varying = [c for c in conjuncts(fold.where) if lane in c.variables and c.op != "guard"]
    return with_terms_chosen(fold, [*varying, counts]), lane


def too_short(fold: Fold, counter: Expr, lanes: int, estimates: Estimates) -> Values | None:
    """Its terms, at the sizes where they do not fill one vector. Most sizes have none."""
    span = fold.loops[counter]
    if not estimates.least(span) < lanes <= estimates.most(span):
        return None
    count = apply("clamp", span.extent, 0, lanes) % lanes  # None, if it is long enough.
    fold = _moved(fold, counter, apply("promise", span.low + counter, *span))
    return partial_results(replace(fold, loops=fold.loops | {counter: first(count)}), ())


def partial_results(fold: Fold, kept: Collection[Expr | None]) -> Values:
    """Over all but these counters."""
    assert fold.combine
    rest = {counter: span for counter, span in fold.loops.items() if counter not in kept}
    return Fold.over(rest, fold.values, fold.combine, fold.where)


def combined(name: str, fold: Fold, counters: Iterable[Expr], partial: Values) -> Values:
    """The partial results over these counters of the fold, under names that no other fold has."""
    assert fold.combine
    names = {counter: var(f"{counter.detail}{name}") for counter in counters}
    loops = {new: fold.loops[old] for old, new in names.items()}
    return Fold.over(loops, (replaced(value, names) for value in partial), fold.combine)


def with_factors_outside(e: Expr) -> Expr:
    """The signs and doublings in a gradient's terms are applied once, to their sum."""
    if e.op != "result" or not is_float(e.type) or (fold := Fold.of(e.args[0])).combine != "add":
        return e
    if not all(is_const(start, 0) for start in fold.initial):
        return e
    terms, factors = zip(*map(_factored, fold.values), strict=True)
    total: Expr = replace(fold, values=terms).results()[e.detail] * factors[e.detail]
    return total + 0 if factors[e.detail] < 0 else total  # No sum is -0.0.


def _factored(term: Expr, depth: int = _DEEPEST_FACTOR) -> tuple[Expr, float]:
    if term.op == "const" and abs(term.detail) in (1, 2):
        return const(1, term.type), term.detail
    if depth and term.op == "add" and term.args[0] is term.args[1]:
        rest, factor = _factored(term.args[0], depth - 1)
        return rest, 2 * factor
    if depth and term.op in ("mul", "scale"):
        (a, p), (b, q) = (_factored(arg, depth - 1) for arg in term.args)
        return simplify(term.with_args((a, b))), p * q
    return term, 1


def in_groups(e: Expr, estimates: Estimates, confined: bool) -> Expr:
    """A long float32 sum adds short groups in float32, and adds those in float64."""
    if e.op != "result" or (fold := Fold.of(e.args[0])).combine != "add":
        return e
    if not any(value.type == "float32" for value in fold.values):
        return e
    room, group = float(GROUP), []
    for counter, span in fold.loops.items():
        if (most := max(estimates.most(span), 1)) > room:
            break
        room /= most
        group.append(counter)
    else:
        return e
    if not may_restate(fold, confined):
        group = []
    elif room >= 8:
        groups = quotient_up(apply("max", span.extent, 1), int(room))
        fold, near, _ = in_runs(fold, counter, even_share(span, groups, estimates), estimates)
        group.append(near)
    terms, where = fold.values, fold.where
    if group:
        terms, where = Fold.over({c: fold.loops[c] for c in group}, terms, "add", where), TRUE
    rest = {counter: span for counter, span in fold.loops.items() if counter not in group}
    totals = zip(fold.values, Fold.over(rest, map(widened, terms), "add", where), strict=True)
    return fold.including_initial(tuple(cast(v.type, total) for v, total in totals))[int(e.detail)]


def widened(value: Expr) -> Expr:
    return simplify(cast("float64", value)) if value.type == "float32" else value


def adds_many(loops: Iterable[Span], combine: str | None, estimates: Estimates) -> bool:
    return combine == "add" and math.prod(max(estimates.most(s), 1) for s in loops) > GROUP
