"""Keeps the clamps and tests that matter only at a row's ends out of its inner loop."""

from ..ir.costs import size
from ..ir.estimates import Estimates
from ..ir.expr import INDEX, Expr, conjuncts, every, node, select, transform, walk
from ..ir.folds import all_ranges
from ..ir.program import Stage
from ..ir.strides import CLAMPS, stride

LARGE_STAGE = 24  # Operations. Peeling off the borders makes five copies of them.


def likely(value: Expr) -> Expr:
    return node("likely", value.type, (value,))


def with_borders_marked(stage: Stage, variable: Expr, width: int, estimates: Estimates) -> Stage:
    """Halide then gives the ends of each row loops of their own."""
    ranges, middle = all_ranges(stage), {}
    for other, span in ranges.items():
        centre = sum(estimates.range(span)) // 2
        middle[other] = (centre, centre)

    long_rows = estimates.extent(ranges[variable]) >= 4 * width

    def varies(index: Expr) -> bool:
        return index.type == INDEX and not index.data and bool(stride(index, variable))

    def tests_of(e: Expr) -> list[Expr]:
        tests = conjuncts(e.args[0]) if e.op == "select" and e.type != "bool" else []
        return [c for c in tests if c.op == "le" and varies(c.args[1]) and not c.data]

    nodes = list(walk(stage.expressions()))
    at_the_ends = sum(bool(tests_of(e)) or (e.op in CLAMPS and varies(e)) for e in nodes)
    peels_tests = long_rows and size(stage) < LARGE_STAGE and at_the_ends > 1

    def mark(e: Expr) -> Expr:
        if e.op in CLAMPS and varies(e):
            return e.with_args((likely(e.args[0]), *e.args[1:]))
        if not (peels_tests and (tests := tests_of(e))):
            return e
        condition, then, otherwise = e.args
        failing = [c for c in tests if estimates.interval(c.args[1], middle)[0] < 0]
        tests = failing[:1] or tests
        then = select(every(c for c in conjuncts(condition) if c not in tests), then, otherwise)
        branches = (then, likely(otherwise)) if failing else (likely(then), otherwise)
        return select(every(tests), *branches)

    return stage.map(lambda value: transform(value, mark))
