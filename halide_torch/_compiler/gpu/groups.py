"""Stages that share one grid, and the phase that computes them."""

import functools
import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir.expr import TRUE, Expr, conjuncts, const, every, load, node, transform, var, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, limited_by_data
from ..ir.intervals import Span, first
from ..ir.program import Box, Stage, Values, at
from ..ir.simplify import simplify, substitute
from ..rewrites.sums import quotient_up
from .kernels import EACH, IN_ORDER, SPREAD, Phase, repeated, store
from .prefixes import Prefix


class Member(NamedTuple):
    stage: Stage  # With the values of the members before it in place of their loads.
    axes: tuple[int, ...]  # Its axis for each of the grid's.
    time: int | None = None  # The axis that is cut into a scan's chunks, which the grid counts.


def grid_variables(count: int) -> Values:
    return tuple(var(f"g{d}") for d in range(count))


def prefixes_in(stage: Stage) -> list[Prefix]:
    return [Prefix.of(e) for e in walk(stage.expressions()) if e.op == "prefix"]


@dataclass(frozen=True)
class Group:
    box: Box
    members: Mapping[str, Member]
    reads: frozenset[str]  # All that its members read, as they were written.

    @staticmethod
    def of(name: str, stage: Stage) -> "Group":
        every_axis, time = tuple(range(len(stage.box))), _time_axis(stage)
        box = tuple(_grid_span(stage, d, time) for d in every_axis)
        return Group(box, {name: Member(stage, every_axis, time)}, _sources(stage))

    def joined(self, name: str, stage: Stage) -> "Group | None":
        """None unless each team would read only what it has computed itself."""
        time, found = _time_axis(stage), set[tuple[int, ...] | None]()
        for read in (e for e in stage.loads() if e.detail[0] in self.members):
            member = self.members[read.detail[0]]
            index = [read.args[d] for d in member.axes]
            plain = all(i in stage.axes for i in index) and not prefixes_in(member.stage)
            found.add(tuple(map(stage.axes.index, index)) if plain else None)
        axes = found.pop() if found else self._beside(stage)
        if found or axes is None or len(set(axes)) < len(axes):
            return None
        if tuple(_grid_span(stage, d, time) for d in axes) != self.box:
            return None
        kinds = {
            p[2:4]
            for m in (*self.members.values(), Member(stage, ()))
            for p in prefixes_in(m.stage)[:1]
        }
        leader = next(iter(self.members.values()))
        if len(kinds) > 1 or bool(prefixes_in(stage)) != bool(prefixes_in(leader.stage)):
            return None
        if time is not None and time not in axes:
            return None

        def computed_here(e: Expr) -> Expr:
            member = self.members.get(e.detail[0]) if e.op == "load" else None
            return at(member.stage.values[e.detail[1]], e.args) if member else e

        members = {**self.members, name: Member(stage.transform(computed_here), axes, time)}
        return Group(self.box, members, self.reads | _sources(stage))

    def _beside(self, stage: Stage) -> tuple[int, ...] | None:
        """Its axes for the grid's, by an element that it reads as a member does."""
        for member in self.members.values():
            grid = [member.stage.axes[d] for d in member.axes]
            matched: dict[Expr, Expr] = {}
            for theirs in sorted(member.stage.loads(), key=lambda e: -len(e.variables)):
                for ours in (e for e in stage.loads() if e.detail == theirs.detail):
                    times = zip(prefixes_in(member.stage)[:1], prefixes_in(stage), strict=False)
                    pairs = [
                        *zip(theirs.args, ours.args, strict=True),
                        *((a.time, b.time) for a, b in times),
                    ]
                    moves = ((a.variables & {*grid}, b.variables & {*stage.axes}) for a, b in pairs)
                    matched = {
                        next(iter(a)): next(iter(b)) for a, b in moves if len(a) == len(b) == 1
                    } | matched
                    if matched.keys() == {*grid}:
                        return tuple(stage.axes.index(matched[v]) for v in grid)
        every_axis = tuple(range(len(stage.box)))
        return every_axis if len(every_axis) == len(self.box) else None

    def phase(self, stored: Container[str], places: Mapping[str, Expr | None] = {}) -> Phase:
        """`places` are for the outputs."""
        grid, writes = grid_variables(len(self.box)), list[Expr]()
        kept = {name: member for name, member in self.members.items() if name in stored}
        for name, member in kept.items():
            writes += _writes(name, member, grid, places.get(name))
        label = " and ".join(dict.fromkeys(member.stage.label for member in kept.values()))
        return Phase(dict(zip(grid, self.box, strict=True)), canonical(tuple(writes)), label)


def _sources(stage: Stage) -> frozenset[str]:
    return frozenset(read.detail[0] for read in stage.loads())


def _time_axis(stage: Stage) -> int | None:
    """Of a stage that has a scan's every step. One that sums them has its chunks as an axis."""
    for prefix in prefixes_in(stage)[:1]:
        if len(prefix.time.variables) == 1 and prefix.time.variables <= {*stage.axes}:
            return stage.axes.index(next(iter(prefix.time.variables)))
    return None


def _grid_span(stage: Stage, d: int, time: int | None) -> Span:
    span = stage.box[d]
    return first(quotient_up(span.extent, prefixes_in(stage)[0].chunk)) if d == time else span


def _writes(name: str, member: Member, grid: Values, place: Expr | None) -> Values:
    stage, where = member.stage, TRUE
    point = dict(zip((stage.axes[d] for d in member.axes), grid, strict=True))
    loops = {
        var(f"{name}.{axis.detail}"): span
        for axis, span in stage.ranges.items()
        if axis not in point
    }
    point |= dict(zip((axis for axis in stage.axes if axis not in point), loops, strict=True))
    columns, prefixes = {}, prefixes_in(stage)
    if member.time is not None:
        axis, span, column = stage.axes[member.time], stage.box[member.time], var(f"{name}.column")
        columns = {column: first(prefixes[0].chunk)}
        point[axis] = span.low + point[axis] * prefixes[0].chunk + column
        where = simplify(point[axis] <= span.high)
    stores = [
        substitute(store(place or load(name, stage.axes, value.type, i), value), point)
        for i, value in enumerate(stage.values)
    ]
    stores = [e.with_args((*e.args[:2], where)) for e in stores]
    for column in columns:
        stores = [substitute(e, {simplify(column // prefixes[0].chunk): const(0)}) for e in stores]
    return repeated(repeated(stores, columns, SPREAD), loops, EACH if prefixes else SPREAD)


def canonical(writes: Values) -> Values:
    """Counters are named for their ranges, so that loops over one range share terms."""

    def rename(e: Expr) -> Expr:
        if e.op != "fold":
            return e
        taken = {inner.args[0] for inner in walk(e.args[e.detail[0] :]) if inner.op == "loop"}
        names = {}
        for counter, (low, high) in Fold.of(e).loops.items():
            options = (var(f"k{low.order}.{high.order}.{n}") for n in itertools.count())
            names[counter] = next(v for v in options if v not in taken)
            taken.add(names[counter])
        return replaced(e, names)

    return simplify(transform(node("all", "handle", writes), rename)).args


def update_phases(name: str, stage: Stage, is_atomic: bool) -> list[Phase]:
    """One for the initial values, and one for the update."""
    update = stage.update
    assert update
    start = Group.of(name, replace(stage, update=None)).phase([name])
    pure = {stage.axes[d]: stage.box[d] for d in update.pure}
    loops = dict(zip(update.counters, update.loops, strict=True))

    def held(e: Expr) -> Expr:
        """It mentions a counter, so that nothing moves it out of the loop."""
        read = load(name, e.args, e.type, e.detail) if e.op == "self" else None
        return node("current", e.type, (read, update.counters[0])) if read else e

    values = update.assigned()
    if is_atomic:  # Equal expressions become one, so each term names the step that adds it.
        values = tuple(node("term", v.type, (v, *update.counters)) for v in update.values)
    stores = [
        transform(
            store(
                load(name, update.place, v.type, i),
                v,
                update.where,
                update.combine if is_atomic else None,
            ),
            held,
        )
        for i, v in enumerate(values)
    ]
    count = max((len(e.args) for e in walk(stores) if e.op == "scatter_gather"), default=1)
    stores = [transform(e, functools.partial(_chosen, k)) for k in range(count) for e in stores]
    if is_atomic:  # Neighbouring threads take neighbouring places, where there are such.
        along = update.pure[:1] == [0] and stage.box[0].low is not stage.box[0].high
        inner = dict([*pure.items()][:along])
        own_steps = {c: loops.pop(c) for c in limited_by_data(update.where) if c in loops}
        limits = every(c for c in conjuncts(update.where) if limited_by_data(c))
        writes = repeated(stores, own_steps, EACH, limits)
        return [start, Phase(inner | loops | pure, canonical(writes), stage.label)]
    return [start, Phase(pure, canonical(repeated(stores, loops, IN_ORDER)), stage.label)]


def _chosen(number: int, e: Expr) -> Expr:
    return e.args[number] if e.op == "scatter_gather" else e
