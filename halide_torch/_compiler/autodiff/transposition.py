"""Adds up the flows into a buffer: by gathers where the indices allow, and else by scatters."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir.expr import BOUNDARIES, FALSE, TRUE, Expr, apply, conjuncts, const, every, node, var
from ..ir.intervals import UNBOUNDED, Analysis, Ranges, Span, first
from ..ir.program import Box, Builder, Stage, Update, at, axes, counters
from ..ir.regions import tidied_value, without_idle_clamps
from ..ir.simplify import constant_of, simplify, substitute
from .budget import Budget
from .cotangents import Cotangent, total
from .solving import Flow, solved

_LONGEST_UNROLLED_MARGIN = 8


class _Boundary(NamedTuple):
    axis: int
    op: str
    limits: Span  # A clamp may lack either.


@dataclass(frozen=True)
class Transposer:
    builder: Builder
    budget: Budget
    label: str

    def gathered(self, flows: Sequence[Flow], box: Box) -> Cotangent | None:
        """The buffer's cotangent, in terms of its axes."""
        groups: dict[_Boundary | None, list[Flow]] = collections.defaultdict(list)
        for flow in flows:
            boundary, inner = _peeled(flow := _unclamped(flow))
            if boundary and not self._may_pad(boundary, inner, box):
                boundary, inner = None, flow
            groups[boundary].append(inner)
        parts = list(self._direct(groups.pop(None, []), box))
        for boundary, inside in groups.items():
            assert boundary
            parts += self._folded(boundary, inside, box)
        parts = [part.stored() for part in parts if part.where is not FALSE]
        return total(parts) if parts else None

    def stored(self, cotangent: Cotangent, box: Box) -> Cotangent:
        cotangent = cotangent.stored()
        ranges = dict(zip(axes(len(box)), box, strict=True))
        return cotangent._replace(value=self.builder.map(cotangent.value, ranges, self.label))

    def _may_pad(self, boundary: _Boundary, flow: Flow, box: Box) -> bool:
        d = boundary.axis
        padded = (*box[:d], Analysis(flow.ranges, 1).span(flow.index[d]), *box[d + 1 :])
        return self.budget.allows(padded, [box, list(flow.ranges.values())])

    def _affordable(self, flow: Flow, box: Box) -> tuple[Flow, Box]:
        """A gather over the whole box, or else over the part that is read, or else a scatter."""
        needed, point = [box, list(flow.ranges.values())], axes(len(box))
        every_axis = range(len(box))
        for left in ((), *([d] for d in every_axis)):
            result = _in_order(solved(flow, self.budget.expected, left), box)
            loops, (value, where, _) = list(result.ranges.values()), result.cotangent
            inner = (c for c in conjuncts(where) if not _is_range_test(c, result))
            moving = [i for i, axis in zip(result.index, point, strict=True) if i is not axis]
            used = frozenset().union(*(e.variables for e in (value, *inner, *moving)))
            gathered = [d for d in every_axis if result.index[d] is point[d] and point[d] in used]
            if not loops or self.budget.allows([*loops, *(box[d] for d in gathered)], needed):
                return result, box
            part = _reached_box(flow, box)
            if self.budget.allows([*loops, *(part[d] for d in gathered)], needed):
                inside = every(part[d].holds(point[d]) for d in every_axis if d in gathered)
                part = tuple(part[d] if d in gathered else box[d] for d in every_axis)
                return replace(result, cotangent=result.cotangent.within(inside)), part
        return _in_order(solved(flow, self.budget.expected, every_axis), box), box

    def _folded(self, boundary: _Boundary, flows: list[Flow], box: Box) -> Iterator[Cotangent]:
        """Gathers into a padded buffer, and adds its margins to the points that they stand for."""
        d, op, (low, high) = boundary
        plain = Analysis({}, 1)
        span = plain.union(*(Analysis(flow.ranges, 1).span(flow.index[d]) for flow in flows))
        padded_box = (*box[:d], span, *box[d + 1 :])
        if (gathered := self.gathered(flows, padded_box)) is None:
            return
        padded, point = self.stored(gathered, padded_box), axes(len(box))
        analysis = Analysis(dict(zip(point, box, strict=True)), 1)

        def shifted(offset: int) -> Cotangent:
            moved = padded.map(lambda e: substitute(e, {point[d]: point[d] + offset}))
            return moved.within(span.holds(point[d] + offset))

        def tidy(cotangent: Cotangent) -> Cotangent:
            return cotangent._replace(where=tidied_value(cotangent.where, analysis))

        sides = [(limit, sign) for limit, sign in ((low, -1), (high, 1)) if limit is not UNBOUNDED]
        yield tidy(shifted(0).within(every((point[d] - e) * sign <= 0 for e, sign in sides)))
        for limit, sign in sides:
            if sign > 0 and low is not UNBOUNDED:
                limit = plain.greatest(limit, low)  # Halide's clamp gives `low` if they cross.
            end = span[sign > 0]
            width = simplify((end - limit) * sign)
            known = constant_of(width)
            if op == "clamp" and known is not None and known <= _LONGEST_UNROLLED_MARGIN:
                if known > 0:
                    margin = total([shifted(sign * step) for step in range(1, known + 1)])
                    yield tidy(margin.within(Span(limit, limit).holds(point[d])))
            elif not plain.proves(width <= 0):
                outside = Span(limit + 1, end) if sign > 0 else Span(end, limit - 1)
                outside = plain.intersection(Span(*map(simplify, outside)), span)
                ranges = dict(zip(point, (*box[:d], outside, *box[d + 1 :]), strict=True))
                target = limit if op == "clamp" else apply(op, point[d], low, high)
                flow = Flow((*point[:d], target, *point[d + 1 :]), ranges, padded)
                near = _reached(boundary, sign, width) if op != "clamp" else box[d]
                near = plain.intersection(near, box[d])
                for part in self._direct([flow], (*box[:d], near, *box[d + 1 :])):
                    yield tidy(part.within(near.holds(point[d])))

    def _direct(self, flows: list[Flow], box: Box) -> Iterator[Cotangent]:
        point = axes(len(box))
        sums: dict[tuple[object, Box, Box, Expr], list[Flow]] = collections.defaultdict(list)
        for flow in flows:
            flow, part = self._affordable(flow, box)
            fixed = tuple(index is axis for index, axis in zip(flow.index, point, strict=True))
            if flow.cotangent.where is FALSE:
                continue
            if all(fixed) and not flow.ranges:
                yield flow.cotangent
                continue
            # What holds for a whole sum or for none of it is tested once, outside.
            tests = [c for c in conjuncts(flow.cotangent.where) if _is_range_test(c, flow)]
            sums[fixed, tuple(flow.ranges.values()), part, simplify(every(tests))].append(flow)
        for (_, _, part, outer), alike in sums.items():
            yield self._summed(alike, part, outer)

    def _summed(self, flows: list[Flow], box: Box, outer: Expr) -> Cotangent:
        by_place = collections.defaultdict(list)
        for flow in flows:
            inner = (c for c in conjuncts(flow.cotangent.where) if c not in conjuncts(outer))
            by_place[flow.index].append(flow.cotangent._replace(where=simplify(every(inner))))
        ranges, place = flows[0].ranges, flows[0].index
        parts = [total(alike) for alike in by_place.values()]
        value, where, masked = parts[0]
        if len(parts) > 1 or not ranges:  # Scatters that share their loops take turns in them.
            turn = var("turn")

            def chosen(choices: Sequence[Expr]) -> Expr:
                same = len(set(choices)) == 1
                return choices[0] if same else node("mux", choices[0].type, (turn, *choices))

            ranges = {turn: first(len(parts)), **ranges}
            place = tuple(map(chosen, zip(*by_place, strict=True)))
            value, where = chosen([p.value for p in parts]), chosen([p.where for p in parts])
            masked = True

        point = axes(len(box))
        masked |= not _always_has_a_term(where, ranges, box, outer)
        moving = [index for index, axis in zip(place, point, strict=True) if index is not axis]
        used = frozenset().union(*(e.variables for e in (value, where, *moving)))
        kept = [d for d, axis in enumerate(point) if axis in used or place[d] is not axis]
        names = dict(zip((point[d] for d in kept), axes(len(kept)), strict=True))
        names |= dict(zip(ranges, counters(len(ranges)), strict=True))
        value, condition, *indices = (
            substitute(e, names) for e in (value, where, *(place[d] for d in kept))
        )
        update = Update(tuple(ranges.values()), tuple(indices), (value,), condition, "add")
        stage = Stage(
            tuple(box[d] for d in kept), (const(0, value.type),), update, label=self.label
        )
        result = at(self.builder.define(stage)[0], [point[d] for d in kept])
        return Cotangent(result, outer, masked or bool(moving))


def _always_has_a_term(where: Expr, ranges: Ranges, box: Box, given: Expr) -> bool:
    """As the middle of a centred window has, or an end of a causal one. Then no sum is empty."""
    analysis = Analysis(dict(zip(axes(len(box)), box, strict=True)), 1)
    if where is TRUE or where.data or not all(span.bounded for span in ranges.values()):
        return where is TRUE
    for twice in range(3):
        step = {v: low + (high - low) * twice // 2 for v, (low, high) in ranges.items()}
        tests = [
            *conjuncts(substitute(where, step)),
            *(low <= high for low, high in ranges.values()),
        ]
        if all(analysis.proves(test, conjuncts(given)) for test in tests):
            return True
    return False


def _reached_box(flow: Flow, box: Box) -> Box:
    analysis, plain = Analysis(flow.ranges, 1), Analysis({}, 1)
    return tuple(map(plain.intersection, map(analysis.span, flow.index), box))


def _is_range_test(condition: Expr, flow: Flow) -> bool:
    moving = {
        axis for axis, i in zip(axes(len(flow.index)), flow.index, strict=True) if i is not axis
    }
    return not (condition.data or condition.variables & (flow.ranges.keys() | moving))


def _in_order(flow: Flow, box: Box) -> Flow:
    """Without loops of one step or idle tests, and with names that other flows will share."""
    single = {v: span.low for v, span in flow.ranges.items() if span.low is span.high}
    for test in conjuncts(flow.cotangent.where):
        if test.op == "eq" and test.args[0] is const(0) and test.args[1] in flow.ranges:
            single[test.args[1]] = const(0)
    flow = flow.changed(single, {})
    flow = flow.renamed(counters(len(flow.ranges)))
    analysis = Analysis({**dict(zip(axes(len(box)), box, strict=True)), **flow.ranges}, 1)
    where = tidied_value(flow.cotangent.where, analysis)
    return replace(flow, cotangent=flow.cotangent._replace(where=where))


def _unclamped(flow: Flow) -> Flow:
    """A read under a test of its own index, as in `constant_exterior`, needs no clamp."""
    analysis, facts = Analysis(flow.ranges, 1), tuple(conjuncts(flow.cotangent.where))
    index = tuple(without_idle_clamps(i, analysis, facts) for i in flow.index)
    return replace(flow, index=index)


def _peeled(flow: Flow) -> tuple[_Boundary | None, Flow]:
    """Takes off the outermost axis's boundary condition."""
    if any(index.data for index in flow.index):
        return None, flow
    for d, index in reversed(list(enumerate(flow.index))):
        if index.op not in (*BOUNDARIES, "min", "max") or not index.variables:
            continue
        inner, *limits = index.args
        limits = {"min": [UNBOUNDED, *limits], "max": [*limits, UNBOUNDED]}.get(index.op, limits)
        if Analysis(flow.ranges, 1).span(inner).bounded and not any(e.variables for e in limits):
            boundary = _Boundary(d, index.op if index.op in BOUNDARIES else "clamp", Span(*limits))
            return boundary, replace(flow, index=(*flow.index[:d], inner, *flow.index[d + 1 :]))
    return None, flow


def _reached(boundary: _Boundary, sign: int, width: Expr) -> Span:
    """Where a margin of that width, on the side of that sign, can land."""
    low, high = boundary.limits
    at_the_top = (sign > 0) != (boundary.op == "wrap")
    return Span(simplify(high - width), high) if at_the_top else Span(low, simplify(low + width))
