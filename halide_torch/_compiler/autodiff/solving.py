"""Solves "the index equals this point" for a reader's variables, which turns a read around."""

import functools
import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, const, var, walk
from ..ir.folds import limited_by_data
from ..ir.intervals import Analysis, Span, first
from ..ir.program import Values, axes, put
from ..ir.simplify import constant_of, linear, simplify, substitute
from .cotangents import Cotangent


@dataclass(frozen=True)
class Flow:
    """For every value of the variables, the cotangent is added to a buffer's at `index`."""

    index: Values
    ranges: dict[Expr, Span]  # Innermost first.
    cotangent: Cotangent

    def changed(self, values: dict[Expr, Expr], new: dict[Expr, Span]) -> "Flow":
        """With `values` for some variables, which must stay in range, and `new` ones instead."""
        ranges: dict[Expr, Span] = {}
        cotangent = self.cotangent.map(lambda e: substitute(e, values))
        for variable, span in self.ranges.items():
            if variable in values:
                cotangent = cotangent.within(span.holds(values[variable]))
            ranges |= new if variable in values else {variable: span}
        return Flow(tuple(substitute(i, values) for i in self.index), ranges, cotangent)

    def renamed(self, names: Values) -> "Flow":
        values = dict(zip(self.ranges, names, strict=True))
        return Flow(
            tuple(substitute(i, values) for i in self.index),
            dict(zip(names, self.ranges.values(), strict=True)),
            self.cotangent.map(lambda e: substitute(e, values)),
        )


def solved(flow: Flow, estimates: Estimates, left: Container[int] = ()) -> Flow:
    """The same flow, in which as many indices as possible are the buffer's own axes.

    Those of the `left` axes stay as they are.
    """
    names = (var(f"u{number}") for number in itertools.count())
    flow = flow.renamed(tuple(next(names) for _ in flow.ranges))
    point = axes(len(flow.index))
    while True:
        # An index with fewer unknowns leaves less choice, so it goes first. Then the outer one
        # does: a scan's time lies outside its state's axes, and each step must keep its own.
        pending = [
            d for d, index in enumerate(flow.index) if index is not point[d] and d not in left
        ]
        pending.sort(key=lambda d: (len(flow.index[d].variables & flow.ranges.keys()), -d))
        steps = (_step(flow, d, (next(names), next(names)), estimates) for d in pending)
        if (further := next(filter(None, steps), None)) is None:
            return flow
        flow = further


def _step(flow: Flow, d: int, fresh: tuple[Expr, Expr], estimates: Estimates) -> Flow | None:
    index, axis = flow.index[d], axes(d + 1)[d]
    unknowns = [variable for variable in flow.ranges if variable in index.variables]
    settled = replace(flow, index=put(flow.index, d, axis))
    # A gather would try every range that comes from data, for each of its points.
    limits = limited_by_data(flow.cotangent.where)
    if index.data or any(limits.get(variable, set()) & {*flow.ranges} for variable in unknowns):
        return None
    if not unknowns:
        return replace(settled, cotangent=flow.cotangent.within(axis.equals(index)))
    # The others remain as loops at every point, so only the widest is worth solving for.
    widest = max(unknowns, key=lambda variable: estimates.extent(flow.ranges[variable]))
    for variable in unknowns:  # But the digits of 4 * i + j leave no loop at all.
        digits = [v for v in unknowns if _coefficient(index, v) == 1]
        counts = [constant_of(flow.ranges[v].extent) or math.inf for v in digits]
        if len(unknowns) == 2 and 1 < sum(counts) <= (_coefficient(index, variable) or 0):
            widest = variable
    taps = [variable for variable in unknowns if _coefficient(index, variable)]
    if taps and _coefficient(index, widest) is None and (drift := _drift(flow, index, widest)):
        # A window that stops at the borders: only the readers nearby can reach a point.
        flow = flow.changed({widest: axis - fresh[1]}, {fresh[1]: drift})
        index, widest, unknowns = flow.index[d], taps[0], []
        settled = replace(flow, index=put(flow.index, d, axis))
    factor = _coefficient(index, widest)
    if factor is None:
        return _without_division(flow, index, widest, fresh)
    rest = axis - (index - widest * factor)
    if abs(factor) == 1:
        return settled.changed({widest: simplify(rest * factor)}, {})
    for tap in unknowns:
        if factor > 0 and _coefficient(index, tap) == 1:
            # Only every so many taps reach a point.
            (low, high), turn = flow.ranges[tap], fresh[0]
            offset = rest + tap - low
            values = {widest: offset // factor - turn, tap: low + offset % factor + turn * factor}
            return settled.changed(values, {turn: first((high - low) // factor + 1)})
    settled = replace(settled, cotangent=flow.cotangent.within((rest % abs(factor)).equals(0)))
    return settled.changed({widest: rest * (factor // abs(factor)) // abs(factor)}, {})


def _drift(flow: Flow, index: Expr, variable: Expr) -> Span | None:
    """How far from the variable a clamped index lies, if constants limit that."""
    moving = [(a, c) for a, c in linear(index).terms.items() if variable in a.variables]
    if len(moving) != 1 or moving[0][0].op != "clamp" or moving[0][1] != 1:
        return None
    clamp, analysis = moving[0][0], Analysis(flow.ranges, 1)
    inner, low, high = (analysis.span(simplify(arg - variable)) for arg in clamp.args)
    rest = analysis.span(simplify(index - clamp))
    ends = [constant_of(end) for end in (*inner, high.low, low.high, *rest)]
    least, most, top, bottom, before, after = ends
    if least is None or most is None or top is None or bottom is None:
        return None
    if before is None or after is None:
        return None
    return Span(const(min(least, top) + before), const(max(most, bottom) + after))


def _coefficient(index: Expr, variable: Expr) -> int | None:
    """None unless the index is linear in the variable."""
    terms = linear(index).terms
    if [atom for atom in terms if variable in atom.variables] != [variable]:
        return None
    return terms[variable]


def _without_division(
    flow: Flow, index: Expr, variable: Expr, fresh: tuple[Expr, Expr]
) -> Flow | None:
    """Makes a quotient and its remainder variables of their own."""
    analysis = Analysis(flow.ranges, smallest_size=1)
    for e in walk([index]):
        if e.op not in ("div", "mod") or e.args[1].variables:
            continue
        dividend, divisor = e.args
        sign, span = _coefficient(dividend, variable), analysis.span(dividend)
        if sign not in (1, -1) or not span.bounded or not analysis.at_most(const(1), divisor):
            continue
        remainder, quotient = fresh
        parts = {simplify(dividend // divisor): quotient, simplify(dividend % divisor): remainder}
        flow = Flow(
            tuple(substitute(i, parts) for i in flow.index),
            flow.ranges,
            flow.cotangent.map(functools.partial(substitute, replacements=parts)),
        )
        value = (quotient * divisor + remainder - (dividend - variable * sign)) * sign
        quotients = Span(*(simplify(end // divisor) for end in span))
        return flow.changed({variable: value}, {remainder: first(divisor), quotient: quotients})
    return None
