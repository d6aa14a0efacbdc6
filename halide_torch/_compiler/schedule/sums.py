"""Regroups reductions: into parts that can run at once, and into blocks that round less."""

import math
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, apply, cast, conjuncts, const, load, select, var
from ..ir.expr import replace as replaced
from ..ir.folds import Fold
from ..ir.intervals import Span, first
from ..ir.program import Stage, axes, identity
from ..ir.simplify import constant_of, simplify, substitute
from .plan import Machine, Stages

# A float32 sum of this many terms is off by less than 4e-6 of the sum of their magnitudes.
_BLOCK = 128
_PARTS = {False: 64, True: 128}  # On a CPU, and on a GPU.
_TERMS_IN_A_PART = 1024


def may_regroup(fold: Fold, confined: bool) -> bool:
    """Halide may need a generator's condition as it is, to see that the reads are in bounds."""
    ours = all(condition.op == "guard" for condition in conjuncts(fold.where))
    return bool(fold.combine) and (confined or ours)


def _quotient_up(dividend: Expr, divisor: Expr | int) -> Expr:
    return simplify((dividend + divisor - 1) // divisor)


def _divided(fold: Fold, counter: Expr, count: Expr) -> tuple[Expr, Expr, Expr, Fold]:
    """Two counters in place of one, the first of so many steps; and the index that they make."""
    span, near, far = fold.loops[counter], var(f"{counter.detail}i"), var(f"{counter.detail}o")
    new = {near: first(count), far: first(_quotient_up(span.extent, count))}
    loops: dict[Expr, Span] = {}
    for other, its_span in fold.loops.items():
        loops |= new if other is counter else {other: its_span}
    return near, far, simplify(span.low + near + far * count), replace(fold, loops=loops)


def _within(index: Expr, span: Span, estimates: Estimates) -> Expr:
    """Halide checks a clamped read even in an empty loop, unless it has a promise.

    But it cannot mask a vector that holds a promise, and runs a row's end on scalars instead.
    """
    if estimates.least(span) > 0:
        return span.nearest(index)
    return apply("promise", apply("min", index, span.high), *span)


def _evenly(
    fold: Fold, counter: Expr, parts: Expr, estimates: Estimates
) -> tuple[Fold, Expr, Expr]:
    """Into at most so many parts, with few steps to spare."""
    span = fold.loops[counter]
    count = simplify(apply("max", _quotient_up(apply("max", span.extent, 1), parts), 1))
    near, far, index, fold = _divided(fold, counter, count)
    moved = {counter: _within(index, span, estimates)}
    term, where = (substitute(e, moved) for e in (*fold.values, fold.where))
    where = simplify(where & apply("guard", index <= span.high))
    return replace(fold, values=(term,), where=where), near, far


def _across_lanes(fold: Fold, counter: Expr, lanes: int, estimates: Estimates) -> tuple[Fold, Expr]:
    span = fold.loops[counter]
    lane, _, index, fold = _divided(fold, counter, const(lanes))
    if constant_of(span.extent % lanes) == 0:
        place, counts = index, TRUE
    elif estimates.least(span) >= lanes:  # The last vector moves back, and skips what it has seen.
        place = apply("min", index - lane, span.high + 1 - lanes) + lane
        counts = place >= index - lane
    else:
        place, counts = _within(index, span, estimates), index <= span.high
    term, where = (substitute(e, {counter: place}) for e in (*fold.values, fold.where))
    assert fold.combine
    term = simplify(select(counts, term, identity(fold.combine, term.type)))
    return replace(fold, values=(term,), where=where), lane


def in_parts(
    name: str,
    fold: Fold,
    outside: dict[Expr, Span],
    along: Expr | None,
    few: bool,
    estimates: Estimates,
    machine: Machine,
) -> tuple[Stages, Expr]:
    """Stages of partial results, and the fold's value in terms of them.

    Vector lanes take turns `along` one counter. If the points are `few`, a loop is cut into parts
    as well; their number follows from the shape, so the result is the same on any thread count.
    """
    lane = part = None
    if along is not None:
        span, lanes = fold.loops[along], machine.lanes
        lanes *= 4 if not machine.gpu and estimates.least(span) >= 4 * lanes else 1
        fold, lane = _across_lanes(fold, along, lanes, estimates)
    if few:
        others = [counter for counter in fold.loops if counter is not lane]
        longest = max(others, key=lambda counter: estimates.extent(fold.loops[counter]))
        span = fold.loops[longest]
        terms_in_a_step = estimates.points(fold.loops.values()) / estimates.extent(span)
        fewest_steps = 1 if machine.gpu else math.ceil(_TERMS_IN_A_PART / terms_in_a_step)
        parts = apply("clamp", span.extent // fewest_steps, 1, _PARTS[machine.gpu])
        fold, _, part = _evenly(fold, longest, parts, estimates)

    assert fold.combine
    spans = outside | fold.loops
    kept = [v for v in (lane, *outside, part) if v is not None]
    rest = {counter: span for counter, span in fold.loops.items() if counter not in kept}
    value, stages = Fold.over(rest, fold.values[0], fold.combine, fold.where), {}
    # A GPU adds up the parts with a thread for each lane, before one thread adds up the lanes.
    levels = [[part], [lane]] if machine.gpu else [[lane, part]]
    for number, level in enumerate(levels):
        inside = substitute(value, dict(zip(kept, axes(len(kept)), strict=True)))
        stages[f"{name}.{number}"] = Stage(tuple(spans[v] for v in kept), (inside,))
        summed = {var(f"{v.detail}{name}"): v for v in level if v is not None}
        index = [replaced(v, {old: new for new, old in summed.items()}) for v in kept]
        term = load(f"{name}.{number}", index, value.type)
        value = Fold.over({new: spans[old] for new, old in summed.items()}, term, fold.combine)
        kept = [v for v in kept if v not in level]
    return stages, _from(fold, value)


def _from(fold: Fold, value: Expr) -> Expr:
    """The fold's result, given that of its terms alone."""
    assert fold.combine
    (initial,) = fold.initial
    if initial is identity(fold.combine, value.type):
        return value
    return apply(fold.combine, initial, value)


def in_blocks(e: Expr, estimates: Estimates, confined: bool) -> Expr:
    """A long float32 sum adds short blocks in float32, and adds those in float64."""
    if e.op != "result" or e.type != "float32" or (fold := Fold.of(e.args[0])).combine != "add":
        return e
    room, block = float(_BLOCK), []
    for counter, span in fold.loops.items():
        if (most := max(estimates.most(span), 1)) > room:
            break
        room /= most
        block.append(counter)
    else:
        return e
    if not may_regroup(fold, confined):
        block = []
    elif room >= 8:
        blocks = _quotient_up(apply("max", span.extent, 1), int(room))
        fold, near, _ = _evenly(fold, counter, blocks, estimates)
        block.append(near)
    (term,), where = fold.values, fold.where
    if block:
        term, where = Fold.over({c: fold.loops[c] for c in block}, term, "add", where), TRUE
    rest = {counter: span for counter, span in fold.loops.items() if counter not in block}
    return _from(fold, cast(e.type, Fold.over(rest, cast("float64", term), "add", where)))
