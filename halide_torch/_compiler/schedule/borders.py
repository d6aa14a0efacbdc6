"""Keeps the clamps and tests that matter only at a row's ends out of its inner loop."""

import math
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import (
    BOUNDARIES,
    INDEX,
    Expr,
    conjuncts,
    const,
    every,
    node,
    select,
    transform,
    walk,
)
from ..ir.folds import all_ranges
from ..ir.program import Stage, axes
from ..ir.simplify import linear, simplify
from .costs import size

CLAMPS = (*BOUNDARIES, "min", "max")
_MOST_PHASES = 4
LARGE_STAGE = 24  # Operations. Peeling off the borders makes five copies of them.


def stride(index: Expr, variable: Expr) -> float | None:
    """On average, and away from the borders. None if it is irregular."""
    total = 0.0
    for atom, factor in linear(index).terms.items():
        if variable not in atom.variables:
            continue
        step = 1.0 if atom is variable else None
        if atom.op in (*CLAMPS, "promise", "likely") and not any(a.variables for a in atom.args[1:]):
            step = stride(atom.args[0], variable)
        elif _period(atom, variable):
            step = 1 / atom.args[1].detail if atom.op == "div" else 0
        if step is None:
            return None
        total += step * factor
    return total


def _period(e: Expr, variable: Expr) -> int | None:
    divides = e.op in ("div", "mod") and e.type == INDEX and not e.data and e.args[1].op == "const"
    if divides and 1 < e.args[1].detail <= _MOST_PHASES and stride(e.args[0], variable) == 1:
        return int(e.args[1].detail)
    return None


def phases(stage: Stage, variable: Expr) -> int:
    """A vector that takes every so many points sees `x // 2` as dense, and `x % 2` as constant."""
    periods = {_period(e, variable) or 1 for e in walk(stage.expressions())}
    return math.lcm(*periods) if math.lcm(*periods) <= _MOST_PHASES else 1


class Copy(NamedTuple):
    """A stage that repeats a buffer, with `axis` dense and perhaps padded."""

    value: Expr
    axis: int

    @property
    def source(self) -> Expr:
        return source_of(self.value)


def source_of(read: Expr) -> Expr:
    return read.args[1] if read.op == "select" else read


def padded_read(e: Expr, variable: Expr) -> tuple[Copy, Expr] | None:
    """If `e` reads through a boundary condition: a copy that applies it, and `e` without it."""
    read = source_of(e)
    moving = [d for d, index in enumerate(read.args) if variable in index.variables]
    if read.op != "load" or len(moving) != 1 or (e is not read and e.args[2].op != "const"):
        return None
    (d,), point = moving, list(axes(len(read.args)))
    index, axis = read.args[d], point[d]
    if index.op not in CLAMPS or index.data or not stride(index, variable):
        return None
    inner = index.args[0]
    point[d] = simplify(index.with_args((axis, *index.args[1:])))
    value, plain = (
        read.with_args(point),
        read.with_args((*read.args[:d], inner, *read.args[d + 1 :])),
    )
    if e is read:
        return Copy(value, d), plain
    tests, others = [], []
    for condition in conjuncts(e.args[0]):
        if condition.op != "le" or condition.args[0] is not const(0):
            others.append(condition)
            continue
        rests = {sign: simplify(condition.args[1] - inner * sign) for sign in (1, -1)}
        margins = [
            axis * sign + rest for sign, rest in rests.items() if not (rest.variables or rest.data)
        ]
        tests += [margin >= 0 for margin in margins]
        others += [] if margins else [condition]
    value = simplify(select(every(tests), value, e.args[2]))
    return Copy(value, d), simplify(select(every(others), plain, e.args[2]))


def likely(value: Expr) -> Expr:
    return node("likely", value.type, (value,))


def with_borders_marked(stage: Stage, axis: int, width: int, estimates: Estimates) -> Stage:
    """Halide then gives the ends of each row loops of their own."""
    variable, middle = stage.axes[axis], {}
    for other, span in all_ranges(stage).items():
        centre = sum(estimates.range(span)) // 2
        middle[other] = (centre, centre)

    extent = stage.box[axis].extent
    long_rows = estimates.extent(stage.box[axis]) >= 8 * width or extent.op == "const"
    peels_tests = long_rows and size(stage) < LARGE_STAGE

    def varies(index: Expr) -> bool:
        return index.type == INDEX and not index.data and bool(stride(index, variable))

    def mark(e: Expr) -> Expr:
        if e.op in CLAMPS and varies(e.args[0]):
            if all(variable not in limit.variables for limit in e.args[1:]):
                return e.with_args((likely(e.args[0]), *e.args[1:]))
        if e.op != "select" or e.type == "bool" or not peels_tests:
            return e
        condition, then, otherwise = e.args
        tests = [
            c for c in conjuncts(condition) if c.op == "le" and varies(c.args[1]) and not c.data
        ]
        if not tests:
            return e
        failing = [c for c in tests if estimates.interval(c.args[1], middle)[0] < 0]
        tests = failing[:1] or tests
        then = select(every(c for c in conjuncts(condition) if c not in tests), then, otherwise)
        branches = (then, likely(otherwise)) if failing else (likely(then), otherwise)
        return select(every(tests), *branches)

    return stage.map(lambda value: transform(value, mark))
