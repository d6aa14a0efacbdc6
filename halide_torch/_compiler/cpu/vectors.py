"""Chooses what each stage's vectors run along: one of its axes, or a fold's counter."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..ir.costs import CACHED_ELEMENTS, THROUGH_CACHE, evaluations, size, visits, work
from ..ir.expr import Expr, apply, conjuncts, const, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, limited_by_data, outermost_folds, with_results
from ..ir.intervals import Ranges, Span
from ..ir.program import Stage, Update, Values, counters, relinked
from ..ir.simplify import constant_of
from ..ir.stages import stages_of
from ..ir.strides import CLAMPS, phases
from ..rewrites.scatters import accumulated
from ..rewrites.setting import Setting
from ..rewrites.siblings import neighbours_to_join, with_neighbours_joined
from ..rewrites.storage import is_a_contraction
from ..rewrites.sums import (
    across_lanes,
    combined,
    even_share,
    in_runs,
    may_regroup,
    partial_results,
    staged,
    too_short,
)
from ..rewrites.tables import with_tables
from .buffers import Buffers
from .joint import Joint
from .placement import CpuPlacement

_FEW_TASKS, _PARTS = 16, 64  # Too few points to keep a CPU busy, and the cure.
_SOME_TERMS, _TERMS_IN_A_PART, _MANY_TERMS = 64, 1024, 4096
_MOST_VECTORS, _SHORTEST_ROW = 4, 32
_SHUFFLES, _ODD_SHUFFLES = 8, 15  # To interleave rows; and a number that is no multiple of 4.
_MOST_STREAMS = 16  # That a CPU's prefetcher follows.
_SHORT_AXIS, _MOST_WRITTEN_OUT = 16, 400  # Points, and operations over all of them.


class Vectorizer:
    """Takes producers first, so that each stage knows the layout of those that it reads."""

    def __init__(self, joint: Joint, setting: Setting) -> None:
        self.buffers = Buffers(joint.program, setting.estimates, setting.machine.lanes)
        self._joint, self._setting = joint, setting
        self._outputs = stages_of(joint.program).keys() - joint.program.stages.keys()
        self._aliases: dict[str, Values] = {}
        self._estimates, self._lanes = setting.estimates, setting.machine.lanes

    def add(self, name: str, stage: Stage, may_join: bool = True) -> None:
        stage = relinked(stage, self._aliases)
        axis = self._best_axis(name, stage, name in self._outputs, may_split=True)
        if stage.is_map and all(span.bounded for span in stage.box):
            whole, variable = stage, None if axis is None else stage.axes[axis]
            for number, e in enumerate(outermost_folds(stage.values)):
                inner = f"{name}.{number}"
                if may_join and (
                    way := neighbours_to_join(inner, stage, e, variable, self._setting)
                ):
                    sums, stage = with_neighbours_joined(inner, stage, e, *way, self._estimates)
                    self.add(inner, sums, may_join=False)
                    self._reuse_columns(inner)
                    stage = relinked(stage, self._aliases)
                else:
                    stage = self._regrouped(inner, stage, e, variable)
            if stage is not whole:
                axis = self._best_axis(
                    f"{name} after", stage, name in self._outputs, may_split=False
                )
        if name in self._outputs or name in self._joint.sinks or not _only_forwards(stage):
            self._place(name, stage, axis)
        else:
            self._aliases[name] = stage.values

    def _reuse_columns(self, name: str) -> None:
        """In a product of matrices, a few columns stay in the cache while the rows go by."""
        if name in self._aliases:
            return
        stage, placement = self.buffers.stages[name], self.buffers.placements[name]
        columns = [e for e in stage.loads() if stage.axes[placement.axis] in e.variables]
        rows = (
            d for d, axis in enumerate(stage.axes) if all(axis not in e.variables for e in columns)
        )
        if placement.width > 1 and is_a_contraction(stage, self._estimates):
            self.buffers.placements[name] = replace(placement, innermost=next(rows, None))

    def _regrouped(self, name: str, stage: Stage, e: Expr, variable: Expr | None) -> Stage:
        """Takes a fold across lanes, in parts, or in sweeps along a row, where that suits it."""
        fold, sizes, label = Fold.of(e), self._estimates, f"sums for {stage.label}"
        if not may_regroup(fold, self._setting.derived):
            return stage
        outside = {v: span for v, span in stage.ranges.items() if v in e.variables}
        points, terms = sizes.points(outside.values()), sizes.points(fold.loops.values())
        along = self._setting.choices.pick(f"{name} lanes", self._ways(e, stage, variable))
        many = _MANY_TERMS * (1 if along is None else _MOST_VECTORS)
        few = terms >= (_SOME_TERMS if points < _FEW_TASKS else max(many, points))
        few &= not any(name.startswith(f"{sink}.") for sink in self._joint.sinks)
        if along is None and not few:
            if variable not in outside or not self._sweeps(name, e, stage, variable):
                return stage
            sums, reads = staged(name, fold.results(), outside, label)
            for each, held in accumulated(name, _as_update(sums), 1, self._setting).items():
                self._place(each, held, list(outside).index(variable), sweeps=bool(held.update))
            return with_results(stage, e, reads)

        lane = part = rest = None
        if counter := next((c for c in fold.loops if c.detail == along), None):
            lanes = self._lanes_for(fold, counter)
            rest = too_short(fold, counter, lanes, sizes)
            fold, lane = across_lanes(fold, counter, lanes, sizes)
        if few:
            others = [counter for counter in fold.loops if counter is not lane]
            longest = max(others, key=lambda counter: sizes.extent(fold.loops[counter]))
            span = fold.loops[longest]
            fewest = math.ceil(_TERMS_IN_A_PART * sizes.extent(span) / terms)
            count = even_share(span, apply("clamp", span.extent // fewest, 1, _PARTS), sizes)
            fold, _, part = in_runs(fold, longest, count, sizes)
        values = partial_results(fold, (lane, part))
        if lane:
            assert fold.combine
            values = Fold.over({lane: fold.loops[lane]}, values, fold.combine, lanes=True)
        if rest and not part:
            values = _both(fold, values, rest)
        if part or variable:
            ranges = outside | ({part: fold.loops[part]} if part else {})
            sums, values = staged(name, values, ranges, label, ranges)
            axis = list(outside).index(variable) if variable in outside and not lane else None
            if lane and variable:
                *tables, (_, sums) = with_tables(
                    {name: sums}, lambda _: THROUGH_CACHE, self._setting
                ).items()
                for table in tables:
                    self.add(*table)
            self._place(name, sums, axis)
        if part:
            values = combined(name, fold, [part], values)
            values = _both(fold, values, rest) if rest else values
        return with_results(stage, e, fold.including_initial(values))

    def _sweeps(self, name: str, e: Expr, stage: Stage, variable: Expr) -> bool:
        """Whether each step should pass along a whole row of sums, rather than keep a few at hand.

        A tensor that is read only once then comes as one stream, and needs no padded copy.
        """
        fold, suits = Fold.of(e), False
        if len(outermost_folds([*fold.values, fold.where])):
            return False
        counted = list(visits([e], self._estimates.points(stage.box), self._estimates))
        for read, count in counted:
            if read.op == "load" and variable in read.variables and self.buffers.is_input(read):
                elements = self.buffers.elements(read)
                spans = (span for c, span in fold.loops.items() if c in read.variables)
                scattered = self._estimates.points(spans) > _MOST_STREAMS
                once = elements > 8 * CACHED_ELEMENTS and elements / 4 < count < 2 * elements
                suits |= once and (scattered or _is_clamped(read, variable))
        suits &= self._extent(stage.ranges[variable]) >= 8 * self._lanes
        suits &= not any(span in self._joint.tiling for span in fold.loops.values())
        cost = sum(work(o) * count for o, count in counted)
        costs = {False: cost * (1 + suits), True: cost * 1.5}
        return self._setting.choices.pick(f"{name} sweeps", costs)

    def _lanes_for(self, fold: Fold, counter: Expr) -> int:
        """Several vectors of running sums hide the latency of each addition."""
        span, most = fold.loops[counter], self._lanes * max(_MOST_VECTORS // len(fold.values), 1)
        if (extent := self._estimates.known(span) or math.inf) < 4 * most:
            options = [n for n in (4, 8, 16) if n <= min(extent, self._lanes)] or [2]
            return min(reversed(options), key=lambda n: math.ceil(extent / n))
        if self._estimates.least(span) < most:  # A shorter row than this would run on scalars.
            most = min(most, _SHORTEST_ROW) if self._estimates.extent(span) >= 4 * most else 1
        return max(2 ** int(math.log2(most)), self._lanes)

    def _place(self, name: str, stage: Stage, axis: int | None, sweeps: bool = False) -> None:
        placement, is_output, regular = CpuPlacement(), name in self._outputs, True
        for fold in map(Fold.of, outermost_folds(stage.values)):
            if fold.lanes:
                stage = self.buffers.with_copies(stage, next(iter(fold.loops)), pads_large=False)
        if axis is not None and not stage.extern:
            variable, span = stage.axes[axis], stage.box[axis]
            stage = self.buffers.with_copies(stage, variable, pads_large=not sweeps)
            long = self._extent(span) > self._lanes
            places = stage.update.place if stage.update else ()
            scatters = any(index.data and variable in index.variables for index in places)
            dense = not (scatters or self._gathers(stage, variable))
            turns = phases(stage, variable) if long else 1
            # Halide 21 aborts on interleaving masked vectors of an odd width.
            width = self._width(name, stage, span, dense) if turns == 1 else self._lanes
            unrolled = (
                bool(dense or width < self._lanes or (stage.update and not scatters)) and not sweeps
            )
            written_out = self._written_out(stage, axis, dense or width < self._lanes)
            placement = CpuPlacement(
                axis=axis,
                width=width,
                phases=turns,
                unrolled=unrolled,
                written_out=written_out,
                dense=axis * (not is_output),
            )
            regular = dense or turns > 1 or any(d < axis for d in written_out)
        if shared := self._joint.sinks.get(name):
            tile = tuple(map(shared.get, range(len(stage.box))))
            placement = replace(placement, tile=tile, shared=tuple(shared))
        self.buffers.add(name, stage, placement, regular)

    def _width(self, name: str, stage: Stage, span: Span, dense: bool) -> int:
        extent, known = (
            self._extent(span),
            self._estimates.known(span) or self._joint.tiling.get(span),
        )
        if known and extent <= self._lanes * (2 if span not in self._joint.tiling else 1):
            return max(int(extent), 1)
        sums = sum(len(Fold.of(e).values) for e in outermost_folds(stage.values))
        if not (dense and sums):
            return self._lanes
        # Several vectors of running sums hide the latency of each addition.
        costs = {}
        for vectors in (1, 2, _MOST_VECTORS):
            width = vectors * self._lanes
            spare = math.ceil(extent / width) * width / extent if known else 1 + width / extent / 2
            spills = vectors * sums > self._setting.machine.registers * 2 // 3
            if width <= max(extent, self._lanes):
                costs[width] = spare * (1 + 1 / (vectors * sums) + spills)
        points = self._estimates.points(stage.box) * size(stage)
        return self._setting.choices.pick(
            f"{name} width", {w: c * points for w, c in costs.items()}
        )

    def _written_out(self, stage: Stage, axis: int, dense: bool) -> tuple[int, ...]:
        """Short axes that pick among cases, share much work, or lie within the vectors' stores."""
        if stage.update or outermost_folds(stage.values) or not dense:
            return ()
        nodes, chosen, copies = list(walk(stage.values)), [], 1
        for d, (variable, span) in enumerate(zip(stage.axes, stage.box, strict=True)):
            extent = constant_of(span.extent) or 0
            if d == axis or not 1 < extent <= _SHORT_AXIS or span in self._joint.tiling:
                continue
            picks = any(
                e.op in ("mux", "select") and e.args[0].variables == {variable} for e in nodes
            )
            shared = sum(work(e) for e in nodes if variable not in e.variables)
            picks |= any(self.buffers.dense_index(e) is variable for e in stage.loads())
            gains = d < axis or picks or 3 * shared >= sum(map(work, nodes))
            if gains and copies * extent * size(stage) <= _MOST_WRITTEN_OUT:
                chosen.append(d)
                copies *= extent
        return tuple(chosen)

    def _extent(self, span: Span) -> float:
        return min(self._estimates.extent(span), self._joint.tiling.get(span, math.inf))

    def _best_axis(self, name: str, stage: Stage, is_output: bool, may_split: bool) -> int | None:
        points, ranges = self._estimates.points(stage.box), stage.ranges
        folds = outermost_folds(stage.values)
        if any(Fold.of(e).lanes for e in folds):
            return None
        folds = folds if may_split and not stage.update else []
        holes = {result: const(1, result.type) for e in folds for result in Fold.of(e).results()}
        rest = list(evaluations(stage.map(lambda value: replaced(value, holes)), self._estimates))

        def cost(axis: int | None) -> float:
            variable = None if axis is None else stage.axes[axis]
            dense = axis == 0 or (axis and not is_output)
            # Its readers are likely to want the usual layout.
            short = axis == 1 and (constant_of(stage.box[0].extent) or math.inf) <= _SHORT_AXIS
            apart = _SHUFFLES / 2 if short else self._lanes
            stores = points * ((1 if dense else apart) + 0.5 * bool(axis))
            inside = sum(min(self._ways(e, stage, variable).values()) for e in folds)
            return stores + inside + self._cost(rest, variable, ranges)

        free = stage.update.pure if stage.update else range(len(stage.box))
        fixed = stage.pinned or stage.extern
        options = [d for d in free if (d == 0 or not fixed) and self._extent(stage.box[d]) > 1]
        options = [d for d in options if stage.axes[d] not in _with_ranges_of_their_own(stage)]
        return self._setting.choices.pick(f"{name} axis", {d: cost(d) for d in (*options, None)})

    def _ways(self, e: Expr, stage: Stage, variable: Expr | None) -> dict[str | None, float]:
        """The cost of a fold with vectors along each counter; under None, along `variable`."""
        fold, points = Fold.of(e), self._estimates.points(stage.box)
        counted = list(visits([e], points, self._estimates))
        ways: dict[str | None, float] = {None: self._cost(counted, variable, stage.ranges)}
        guarded = {v for c in conjuncts(fold.where) if c.op == "guard" for v in c.variables}
        for counter in fold.loops if may_regroup(fold, self._setting.derived) else ():
            if counter not in guarded:
                levels = math.log2(self._lanes_for(fold, counter)) * len(fold.values)
                adding_up = points * (2 * levels + 1) * self._lanes
                ways[counter.detail] = self._cost(counted, counter, fold.loops) + adding_up
        return ways

    def _cost(
        self, counted: Iterable[tuple[Expr, float]], variable: Expr | None, ranges: Ranges
    ) -> float:
        lanes = self._lanes
        if variable is None:
            return sum(work(e) * count for e, count in counted) * lanes
        span, cost, by_lane = ranges[variable], 0.0, 0.0
        for e, count in counted:
            cost += work(e) * count
            if e.op == "self" and sum(variable in index.variables for index in e.args) > 1:
                by_lane += count * 4 * lanes  # Each lane has a place of its own.
            if e.op == "load" and variable in e.variables:
                step = self.buffers.step(e, variable)
                # No copy pads a window that slides to stay inside, so a row's ends are gathered.
                slides = _is_clamped(e, variable) and all(i.op not in CLAMPS for i in e.args)
                by_lane += slides * count * 2 * lanes * min(2 * lanes / self._extent(span), 1)
                if self.buffers.transposed_axis(e, variable, count) is not None:
                    by_lane += self.buffers.elements(e) * lanes
                elif step is None and self.buffers.can_interleave(e, variable, ranges):
                    by_lane += count * (_SHUFFLES if self._extent(span) % 4 == 0 else _ODD_SHUFFLES)
                else:
                    by_lane += count * min(
                        math.inf if step is None else max(step - 1, 0), 2 * lanes
                    )
        extent = self._extent(span)
        idle = math.ceil(extent / lanes) * lanes / extent
        if self._estimates.known(span):
            return cost * idle + by_lane
        return (cost + by_lane) * idle * (2 if extent < lanes else 1)

    def _gathers(self, stage: Stage, variable: Expr) -> bool:
        """Whether some load is not dense, if only at the borders."""
        for e in stage.loads():
            if variable in e.variables:
                step = self.buffers.step(e, variable)
                if step is None or step > _SHORT_AXIS or _is_clamped(e, variable):
                    return True
        return False


def _both(fold: Fold, some: Values, others: Values) -> Values:
    return replace(fold, initial=some).including_initial(others)


def _with_ranges_of_their_own(stage: Stage) -> frozenset[Expr]:
    """The variables that a range from data depends on. Their lanes would all take its widest."""
    conditions = [e.args[-1] for e in walk(stage.expressions()) if e.op == "fold"]
    conditions += [stage.update.where] if stage.update else []
    return frozenset[Expr]().union(*(v for c in conditions for v in limited_by_data(c).values()))


def _only_forwards(stage: Stage) -> bool:
    reads = (value.args[0] if value.op == "cast" else value for value in stage.values)
    return stage.is_map and all(e.op == "load" and e.args == stage.axes for e in reads)


def _is_clamped(read: Expr, variable: Expr) -> bool:
    inside = walk(read.args, lambda e: () if e.op == "load" else e.args)
    return any(e.op in CLAMPS and variable in e.variables for e in inside)


def _as_update(stage: Stage) -> Stage:
    """Of a stage whose values are one fold's results."""
    fold = Fold.of(stage.values[0].args[0])
    names: Mapping[Expr, Expr] = dict(zip(fold.loops, counters(len(fold.loops)), strict=True))
    *terms, where = (replaced(e, names) for e in (*fold.values, fold.where))
    update = Update(tuple(fold.loops.values()), stage.axes, tuple(terms), where, fold.combine)
    return replace(stage, values=fold.initial, update=update)
