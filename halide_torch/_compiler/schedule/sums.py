"""Regroups reductions: into parts that can run at once, and into blocks that round less."""

import math
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, apply, cast, conjuncts, const, every, load, select, var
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


def _divided(fold: Fold, counter: Expr, inner: Expr | int) -> tuple[Fold, Expr, Expr]:
    """With two loops in place of one; the inner has so many steps. Returns their counters."""
    span, near, far = fold.loops[counter], var(f"{counter.detail}i"), var(f"{counter.detail}o")
    count = const(inner) if isinstance(inner, int) else inner
    index, (term,), where = simplify(span.low + near + far * count), fold.values, fold.where
    if constant_of(span.extent % count) == 0:
        term, where = (substitute(e, {counter: index}) for e in (term, where))
    else:  # Halide may test the conditions in any order, so none may read memory.
        assert fold.combine
        reading = [condition for condition in conjuncts(where) if condition.data]
        term = select(every(reading), term, identity(fold.combine, term.type))
        where = every(condition for condition in conjuncts(where) if not condition.data)
        term = substitute(term, {counter: apply("promise", index, *span)})
        where = substitute(where, {counter: index})
        where &= apply("guard", simplify(index <= span.high))
    new = {near: first(count), far: first(_quotient_up(span.extent, count))}
    loops = {}
    for other, its_span in fold.loops.items():
        loops |= new if other is counter else {other: its_span}
    return replace(fold, loops=loops, values=(term,), where=where), near, far


def _evenly(fold: Fold, counter: Expr, parts: Expr) -> tuple[Fold, Expr, Expr]:
    """Into at most so many parts, with few steps to spare."""
    extent = apply("max", fold.loops[counter].extent, 1)
    return _divided(fold, counter, apply("max", _quotient_up(extent, parts), 1))


def in_parts(
    name: str,
    fold: Fold,
    outside: dict[Expr, Span],
    along: Expr | None,
    few: bool,
    estimates: Estimates,
    machine: Machine,
    variable: Expr | None,
) -> tuple[Stages, int | None, Expr]:
    """Stages of partial results, their vectors' axis, and the fold's value in terms of them.

    Vector lanes take turns `along` one counter. If the points are `few`, a loop is cut into parts
    as well; their number follows from the shape, so the result is the same on any thread count.
    """
    assert fold.combine
    lane = part = None
    if along is not None:
        long = not machine.gpu and estimates.extent(fold.loops[along]) >= 16 * machine.lanes
        fold, lane, _ = _divided(fold, along, machine.lanes * (4 if long else 1))
    if few:
        loops = {
            counter: estimates.extent(s) for counter, s in fold.loops.items() if counter is not lane
        }
        longest = max(loops, key=loops.__getitem__)
        least = (
            1
            if machine.gpu
            else math.ceil(
                _TERMS_IN_A_PART * loops[longest] / estimates.points(fold.loops.values())
            )
        )
        parts = apply("clamp", fold.loops[longest].extent // least, 1, _PARTS[machine.gpu])
        fold, _, part = _evenly(fold, longest, parts)

    spans = outside | fold.loops
    kept = [v for v in (lane, *outside, part) if v is not None]
    rest = {counter: span for counter, span in fold.loops.items() if counter not in kept}
    value, stages = Fold.over(rest, fold.values[0], fold.combine, fold.where), {}
    axis = 0 if lane is not None else kept.index(variable) if variable in kept else None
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
    return stages, axis, _from(fold, value)


def _from(fold: Fold, value: Expr) -> Expr:
    """The fold's result, given that of its terms alone."""
    assert fold.combine
    (initial,) = fold.initial
    return (
        value
        if initial is identity(fold.combine, value.type)
        else apply(fold.combine, initial, value)
    )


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
        fold, near, _ = _evenly(
            fold, counter, _quotient_up(apply("max", span.extent, 1), int(room))
        )
        block.append(near)
    (term,), where = fold.values, fold.where
    if block:
        term, where = Fold.over({c: fold.loops[c] for c in block}, term, "add", where), TRUE
    rest = {counter: span for counter, span in fold.loops.items() if counter not in block}
    return _from(fold, cast(e.type, Fold.over(rest, cast("float64", term), "add", where)))
