"""Turns folds into loops over registers, and shares those that a whole team needs.

Short ones are written out first, so that equal reads and equal terms become one expression. Folds
with the same steps then run in one loop.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, apply, cast, conjuncts, const, every, is_float, node, select, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, steps_that_run
from ..ir.intervals import Span, first
from ..ir.program import Values, identity
from ..ir.simplify import constant_of, simplify, substitute
from ..rewrites.sums import GROUP, widened
from .emission import Emitter
from .kernels import EACH, IN_ORDER, SPREAD, Phase
from .prefixes import at_columns, scanned
from .routes import Route, route, summary

_EFFECTS = (SPREAD, EACH, IN_ORDER)
_UNROLLED_NODES = 200

_Point = tuple[dict[Expr, Expr], Expr]  # Values for some counters, and whether that step exists.


def only_where(write: Expr, condition: Expr) -> Expr:
    if condition is TRUE:
        return write
    if write.op == "store":
        return write.with_args((*write.args[:2], simplify(write.args[2] & condition)))
    if write.op != "fold":
        return write.with_args(only_where(each, condition) for each in write.args)
    fold = Fold.of(write)
    return replace(fold, values=tuple(only_where(v, condition) for v in fold.values)).expr()


class _Level(NamedTuple):
    """One loop around a fold's steps."""

    counter: Expr
    steps: Span
    hull: Span
    step: int


class Folder:
    def __init__(self, emitter: Emitter, estimates: Estimates, phase: Phase, lane: Expr) -> None:
        self._emitter, self._estimates, self._phase, self._lane = emitter, estimates, phase, lane
        self._marks = (lane,) * (phase.team > 1)
        self._varying = set(self._marks)  # The variables that differ within the team.
        self._held: ChainMap[Expr, Values] = ChainMap()  # The registers of each fold that has run.
        self._is_uniform = True  # Whether all of the team is here.

    def _varies(self, roots: Iterable[Expr]) -> bool:
        def below(e: Expr) -> Values:
            return e.args if e.op != "across" and e.variables & self._varying else ()

        return not self._varying.isdisjoint(walk(roots, below))

    def _route(self, e: Expr) -> Route:
        shares = summary(e).column or (self._is_uniform and not self._varies([e]))
        return route(e, self._phase.team if shares else 1, self._phase.vector, self._estimates)

    def perform(self, writes: Sequence[Expr]) -> None:
        stores = []
        for e in walk(self._resolved(writes), lambda e: e.args if e.op == "all" else ()):
            if e.op == "store":  # One thread stores what all of a team have found.
                is_common = (
                    self._marks
                    and not self._varies(e.args[0].args)
                    and not self._varies(e.args[2:])
                )
                stores.append(only_where(e, simplify(self._lane.equals(0))) if is_common else e)
        self._emitter.write(stores)

    def _resolved(self, roots: Sequence[Expr]) -> Values:
        """With registers in place of folds. Those that need an unbound counter are left."""
        while True:
            outer, inner = self._ready(roots)
            routes = {e: self._route(e) for e in outer if e.op == "fold" and e not in self._held}
            found = {e: self._written_out(e, r) for e, r in routes.items() if _is_short(e, r)}
            if not found:
                self._run([e for e in inner if e not in self._held], routes)
                found = {e: self._held[e] for e in inner}
            if not found:
                return tuple(roots)
            changes = {}
            for e, values in found.items():
                if e.op == "across":
                    changes[e] = values[0]
                elif e.op == "fold" and Fold.of(e).combine in _EFFECTS:
                    changes[e] = node("all", "handle", values)
                else:
                    changes |= {node("result", v.type, (e,), i): v for i, v in enumerate(values)}
            roots = substitute(node("all", "handle", tuple(roots)), changes).args

    def _ready(self, roots: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """All that can run here, and those of them that wait for no other."""
        bound, ready, first_of_all = self._emitter.addresses.ranges.keys(), [], []
        waits: set[Expr] = set()
        for e in walk(roots):
            if not waits.isdisjoint(e.args):
                waits.add(e)
            if e.op in ("fold", "across", "scan") and e.variables <= bound:
                first_of_all += [] if e in waits else [e]
                ready.append(e)
                waits.add(e)
        return ready, first_of_all

    def _run(self, ready: Sequence[Expr], routes: dict[Expr, Route]) -> None:
        families: dict[Hashable, list[Expr]] = collections.defaultdict(list)
        self._emitter.settled(arg for e in ready if e.op == "across" for arg in e.args)
        for e in ready:
            if e.op == "across":
                self._held[e] = self._emitter.declare([e])
            elif e.op == "scan":
                self._held[e] = scanned(e, self._emitter, self._phase.team, self._marks)
            else:
                steps, _ = self._steps(e, routes[e])
                way = routes[e]
                alone = e if Fold.of(e).combine == IN_ORDER else None
                families[
                    (*steps.items(),), way.shared, way.turns, (*way.together.items(),), alone
                ].append(e)
        for family in families.values():
            self._loop(family, routes[family[0]])

    def _steps(self, e: Expr, way: Route) -> tuple[dict[Expr, Span], Expr]:
        """Its loops, as far as its condition cuts them short; and the rest of the condition."""
        fold = Fold.of(e)
        fixed = {c for c, n in way.together.items() if n > 1} | {
            *way.shared[: len(way.shared) * (len(way.shared) > 1 or bool(way.turns))]
        }
        return steps_that_run(fold, fold.loops.keys() if summary(e).has_scans else fixed)

    def _points(self, fold: Fold, way: Route, starts: dict[Expr, Expr]) -> list[_Point]:
        """The steps that are written out, in order. `starts` has the loops' variables."""
        points: list[_Point] = [({}, TRUE)]
        if way.shared:
            points = self._shares(fold, way, starts.get(way.shared[0]))
        for counter, span in fold.loops.items():
            if counter not in way.shared:
                start, count = starts.get(counter, const(0)), way.together.get(counter, 1)
                start = start if counter in starts and count == 1 else span.low + start * count
                places = (simplify(start + k) for k in range(count))
                points = [(p | {counter: place}, valid) for place in places for p, valid in points]
        return points

    def _shares(self, fold: Fold, way: Route, number: Expr | None) -> list[_Point]:
        """This thread's steps of the shared counters."""
        team, vector = self._phase.team, way.together[way.shared[0]]
        if number is not None and vector == 1 and len(way.shared) == 1:
            return [({way.shared[0]: number}, TRUE)]
        counts = [constant_of(fold.loops[counter].extent) or 0 for counter in way.shared]
        counts[0] //= vector
        total, points = math.prod(counts), list[_Point]()
        for turn in range(way.turns or 1):
            rest = simplify(self._lane + turn * team) if number is None else number
            valid = (
                TRUE if number is not None or (turn + 1) * team <= total else simplify(rest < total)
            )
            digits = []
            for count in counts[:-1]:
                digits.append(simplify(rest % count))
                rest = simplify(rest // count)
            digits.append(rest)
            for k in range(vector):
                offsets = (digits[0] * vector + k, *digits[1:])
                pairs = zip(way.shared, offsets, strict=True)
                points.append(({c: simplify(fold.loops[c].low + o) for c, o in pairs}, valid))
        return points

    def _taken(self, e: Expr, where: Expr, points: Sequence[_Point], states: Values) -> Values:
        """Its states after those steps; or, of a fold of stores, all that they store."""
        fold, stores = Fold.of(e), list[Expr]()
        body = node("all", "handle", (where, *fold.values))
        if column := summary(e).column:
            bodies = at_columns(body, column, [point for point, _ in points])
        else:
            bodies = [replaced(body, point) for point, _ in points]
        for each, (point, valid) in zip(bodies, points, strict=True):
            if fold.combine is None:
                each = replaced(
                    each,
                    {replaced(s, point): v for s, v in zip(fold.states(), states, strict=True)},
                )
            runs, *terms = simplify(each).args
            runs = simplify(runs & valid)
            if fold.combine in _EFFECTS:
                stores += [only_where(term, runs) for term in terms]
            else:
                pairs = zip(states, terms, strict=True)
                states = tuple(_step(fold.combine, state, term, runs) for state, term in pairs)
        return tuple(stores) if fold.combine in _EFFECTS else states

    def _written_out(self, e: Expr, way: Route) -> Values:
        fold = Fold.of(e)
        points = self._points(fold, way, {})
        if fold.combine in _EFFECTS or not way.shared:
            return self._taken(e, fold.where, points, fold.initial)
        nothing = tuple(identity(str(fold.combine), value.type) for value in fold.values)
        return self._gathered(fold, self._taken(e, fold.where, points, nothing))

    def _gathered(self, fold: Fold, parts: Values) -> Values:
        detail = fold.combine, self._phase.team
        return fold.including_initial(tuple(node("across", p.type, (p,), detail) for p in parts))

    def _levels(self, fold: Fold, way: Route, steps: dict[Expr, Span]) -> list[_Level]:
        """Innermost first."""
        levels, team = [], self._phase.team
        if way.shared and not way.turns:
            counter, vector = way.shared[0], way.together[way.shared[0]]
            hull, span = fold.loops[counter], steps[counter]
            if vector > 1 or len(way.shared) > 1:
                counts = (constant_of(fold.loops[each].extent) or 0 for each in way.shared)
                hull = span = first(math.prod(counts) // vector)
            levels.append(
                _Level(counter, Span(simplify(span.low + self._lane), span.high), hull, team)
            )
        for counter, hull in fold.loops.items():
            count = way.together.get(counter, 1)
            if counter in way.shared or count == constant_of(hull.extent):
                continue
            hull = hull if count == 1 else first(hull.extent // count)
            levels.append(_Level(counter, steps[counter] if count == 1 else hull, hull, 1))
        return levels

    @contextlib.contextmanager
    def _scope(
        self, opened: contextlib.AbstractContextManager[Expr | None], ends: Iterable[Expr]
    ) -> Iterator[Expr]:
        was_uniform, self._held = self._is_uniform, self._held.new_child()
        self._is_uniform = was_uniform and not self._varies(ends)
        with opened as variable:
            self._varying |= {variable} if variable and self._varies(ends) else set()
            yield variable or TRUE
        self._is_uniform, self._held = was_uniform, self._held.parents

    def _loop(self, family: Sequence[Expr], way: Route) -> None:
        """They have the same steps."""
        emitter, folds = self._emitter, [Fold.of(e) for e in family]
        wheres = [self._steps(e, way)[1] for e in family]
        levels = self._levels(folds[0], way, self._steps(family[0], way)[0])
        has_scans = any(summary(e).has_scans for e in family)
        common = [c for c in conjuncts(wheres[0]) if all(c in conjuncts(w) for w in wheres)]
        common = [] if has_scans else common
        early = [c for c in common if c.variables.isdisjoint(folds[0].loops)]
        looped = {level.counter for level in levels if way.together.get(level.counter, 1) == 1} - {
            *way.shared
        }
        late = [c for c in common if c not in early and not _is_tangled(c, folds[0], looped)]
        wheres = [every(c for c in conjuncts(w) if c not in (*early, *late)) for w in wheres]

        rooms, is_long = self._grouping(levels, way, folds)
        registers = []
        for e, fold in zip(family, folds, strict=True):
            starts = () if fold.combine in _EFFECTS else fold.initial
            if way.shared:
                starts = tuple(identity(str(fold.combine), value.type) for value in starts)
            starts = tuple(map(widened, starts)) if is_long and _rounds(fold) else starts
            registers.append(
                emitter.declare(starts, self._marks * (bool(way.shared) or self._varies([e])))
            )
        nodes = sum(summary(e).nodes for e in family) * math.prod(way.together.values())
        is_flat = not (has_scans or any(summary(e).has_loops for e in family))
        unrolled = min(max(_UNROLLED_NODES // max(nodes, 1), 1), 4) if is_flat else 1

        def steps(starts: dict[Expr, Expr], registers: Sequence[Values]) -> None:
            condition = substitute(every(late), starts)
            with (
                self._scope(emitter.only_if(condition), [condition]),
                self._gate(folds, wheres, way, starts),
            ):
                taken = [
                    self._taken(e, where, self._points(fold, way, starts), states)
                    for e, fold, where, states in zip(family, folds, wheres, registers, strict=True)
                ]
                news = [
                    v for each, states in zip(taken, registers, strict=True) if states for v in each
                ]
                stores = [
                    v
                    for each, states in zip(taken, registers, strict=True)
                    if not states
                    for v in each
                ]
                resolved = self._resolved([*news, *stores])
                emitter.settled(resolved[: len(news)])
                self.perform(resolved[len(news) :])
                emitter.assign(tuple(itertools.chain(*registers)), resolved[: len(news)])

        def nest(depth: int, starts: dict[Expr, Expr], registers: Sequence[Values]) -> None:
            if depth < 0:
                return steps(starts, registers)
            level = levels[depth]
            with self._pieces(level, rooms.get(depth), folds, registers) as (span, inner):
                opened = emitter.loop(span, level.hull, level.step, 1 if depth else unrolled)
                with self._scope(opened, span) as variable:
                    nest(depth - 1, starts | {level.counter: variable}, inner)

        with self._scope(emitter.only_if(every(early)), early):
            nest(len(levels) - 1, {}, registers)
        for e, fold, states in zip(family, folds, registers, strict=True):
            states = tuple(cast(v.type, s) for v, s in zip(fold.values, states, strict=False))
            self._held[e] = self._gathered(fold, states) if way.shared and states else states

    def _gate(
        self, folds: Sequence[Fold], wheres: Sequence[Expr], way: Route, starts: dict[Expr, Expr]
    ) -> contextlib.AbstractContextManager[object]:
        """Few terms equal a maximum, so its gradient jumps over the steps where none does."""
        if not all(map(_tests_for_ties, wheres)) or any(summary(f.expr()).has_scans for f in folds):
            return contextlib.nullcontext()
        pairs = zip(folds, wheres, strict=True)
        tests = [
            substitute(w, point) for f, w in pairs for point, _ in self._points(f, way, starts)
        ]
        gate = functools.reduce(Expr.__or__, dict.fromkeys(self._resolved(tests)))
        return self._scope(self._emitter.only_if(gate), [gate])

    def _grouping(
        self, levels: Sequence[_Level], way: Route, folds: Sequence[Fold]
    ) -> tuple[dict[int, int], bool]:
        """The loop at which a long float32 sum starts new groups, with a group's steps there.

        The groups of a very long one are added in float64.
        """
        counts = [max(self._estimates.most(level.hull) / level.step, 1) for level in levels]
        inside: float = math.prod(way.together.values()) * (way.turns or 1)
        total = inside * math.prod(counts)
        if total <= 2 * GROUP or not any(map(_rounds, folds)):
            return {}, False
        for depth, count in enumerate(counts):
            if inside * count > GROUP:
                return {depth: max(int(GROUP / inside), 1)}, total > GROUP**2
            inside *= count
        raise AssertionError

    @contextlib.contextmanager
    def _pieces(
        self, level: _Level, room: int | None, folds: Sequence[Fold], registers: Sequence[Values]
    ) -> Iterator[tuple[Span, Sequence[Values]]]:
        """A loop over groups of steps, each of which is added up by itself first."""
        emitter = self._emitter
        if room is None:
            yield level.steps, registers
            return
        with self._scope(
            emitter.loop(level.steps, level.hull, level.step * room), level.steps
        ) as start:
            inner = [
                emitter.declare([const(0, v.type) for v in fold.values], states[0].args)
                if _rounds(fold)
                else states
                for fold, states in zip(folds, registers, strict=True)
            ]
            yield (
                Span(
                    start,
                    simplify(start + apply("min", level.steps.high - start, level.step * room - 1)),
                ),
                inner,
            )
            for parts, totals in zip(inner, registers, strict=True):
                if parts is not totals:
                    pairs = zip(totals, parts, strict=True)
                    emitter.assign(
                        totals, [total + cast(total.type, part) for total, part in pairs]
                    )


def _rounds(fold: Fold) -> bool:
    return fold.combine == "add" and any(value.type == "float32" for value in fold.values)


def _tests_for_ties(where: Expr) -> bool:
    tests = {e.args for e in walk([where]) if e.op == "lt" and is_float(e.args[0].type)}
    has_state = any(e.op == "state" for e in walk([where]))
    return not has_state and any(pair[::-1] in tests for pair in tests)


def _is_tangled(condition: Expr, fold: Fold, looped: set[Expr]) -> bool:
    """Whether it cannot be tested once at the top of the loop's body."""
    inner = any(e.op in ("fold", "state") for e in walk([condition]))
    return inner or not condition.variables & fold.loops.keys() <= looped


def _is_short(e: Expr, way: Route) -> bool:
    loops = Fold.of(e).loops
    whole = (
        c in way.shared or way.together.get(c, -1) == constant_of(s.extent)
        for c, s in loops.items()
    )
    return all(whole) and (not way.shared or bool(way.turns))


def _step(combine: str | None, state: Expr, term: Expr, runs: Expr) -> Expr:
    if combine is None:
        return simplify(select(runs, term, state))
    nothing = identity(combine, term.type)
    term = select(runs, term, nothing)
    return simplify(term if state is nothing and combine != "add" else apply(combine, state, term))
