"""Chooses what each stage's vectors run along: one of its axes, or a fold's counter."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, const, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, outermost_folds
from ..ir.intervals import Ranges
from ..ir.program import Program, Stage
from .buffers import Buffers
from .costs import evaluations, visits, work
from .plan import Machine, Placement
from .strides import CLAMPS, phases
from .sums import in_parts, may_regroup

_FEW_TASKS, _FEW_THREADS = 16, 4096  # Too few points to keep a CPU busy, or a GPU.
_SOME_TERMS, _MANY_TERMS = 64, 4096
_MOST_VECTORS = 4


class Vectorizer:
    """Takes producers first, so that each stage knows the layout of those that it reads."""

    def __init__(self, program: Program, estimates: Estimates, machine: Machine) -> None:
        self.buffers = Buffers(program, estimates, machine.lanes)
        self._confined, self._estimates, self._machine = program.confined, estimates, machine

    def add(self, name: str, stage: Stage, is_output: bool) -> None:
        axis = self._best_axis(stage, is_output, may_split=True)
        if not stage.update and all(span.bounded for span in stage.box):
            whole, variable = stage, None if axis is None else stage.axes[axis]
            for number, fold in enumerate(outermost_folds(stage)):
                stage = self._split(f"{name}.parts{number}", stage, fold, variable)
            if stage is not whole:
                axis = self._best_axis(stage, is_output, may_split=False)
        self._place(name, stage, axis)

    def _place(self, name: str, stage: Stage, axis: int | None) -> None:
        if axis is None or self._machine.gpu or stage.extern:
            self.buffers.add(name, stage, Placement())
            return
        variable, lanes = stage.axes[axis], self._machine.lanes
        stage = self.buffers.with_copies(stage, variable)
        dense, turns, width = not self._gathers(stage, variable), phases(stage, variable), lanes
        if dense and turns == 1 and outermost_folds(stage):
            # Several vectors of running sums hide the latency of each addition.
            extent = self._estimates.extent(stage.box[axis])
            while width < _MOST_VECTORS * lanes and 4 * width <= extent:
                width *= 2
        self.buffers.add(name, stage, Placement(axis, width, turns, unrolled=dense))

    def _split(self, name: str, stage: Stage, e: Expr, variable: Expr | None) -> Stage:
        """Gives a fold a stage of partial results, if its points are few or its rows dense."""
        fold, machine = Fold.of(e), self._machine
        if not may_regroup(fold, self._confined):
            return stage
        outside = {v: span for v, span in stage.ranges.items() if v in e.variables}
        points = self._estimates.points(outside.values())
        terms = self._estimates.points(fold.loops.values())
        if machine.gpu:
            few = points < _FEW_THREADS and terms >= _SOME_TERMS
            along = next(iter(fold.loops)) if few else None
        else:
            along, _ = self._best_way(e, stage, variable)
            many = _MANY_TERMS * (1 if along is None else _MOST_VECTORS)
            few = terms >= (_SOME_TERMS if points < _FEW_TASKS else max(many, points))
        if along is None and not few:
            return stage
        parts, result = in_parts(name, fold, outside, along, few, self._estimates, machine)
        # The partial results have the lanes' axis first, if there is one, and then the reader's.
        axis = 0 if along else list(outside).index(variable) if variable in outside else None
        for part_name, part in parts.items():
            self._place(part_name, replace(part, label=f"parts of {stage.label}"), axis)
        return stage.map(lambda value: replaced(value, {fold.results()[0]: result}))

    def _best_axis(self, stage: Stage, is_output: bool, may_split: bool) -> int | None:
        points, ranges = self._estimates.points(stage.box), stage.ranges
        folds = outermost_folds(stage) if may_split and not stage.update else []
        holes = {result: const(1, result.type) for e in folds for result in Fold.of(e).results()}
        rest = list(evaluations(stage.map(lambda value: replaced(value, holes)), self._estimates))

        def cost(axis: int | None) -> float:
            variable = None if axis is None else stage.axes[axis]
            dense = axis == 0 or (axis and not is_output)
            # Its readers are likely to want the usual layout.
            stores = points * ((1 if dense else self._machine.lanes) + 0.5 * bool(axis))
            inside = sum(self._best_way(e, stage, variable)[1] for e in folds)
            return stores + inside + self._cost(rest, variable, ranges)

        free = stage.update.pure if stage.update else range(len(stage.box))
        fixed = self._machine.gpu or stage.pinned or stage.extern
        return min([*(d for d in free if d == 0 or not fixed), None], key=cost)

    def _best_way(self, e: Expr, stage: Stage, variable: Expr | None) -> tuple[Expr | None, float]:
        """The counter that a fold's vectors should run along, if not `variable`; and the cost."""
        fold, points = Fold.of(e), self._estimates.points(stage.box)
        counted = list(visits([e], points, self._estimates))
        ways: list[tuple[Expr | None, float]] = [
            (None, self._cost(counted, variable, stage.ranges))
        ]
        if may_regroup(fold, self._confined):
            adding_up = points * _MOST_VECTORS * self._machine.lanes
            ways += [(c, self._cost(counted, c, fold.loops) + adding_up) for c in fold.loops]
        return min(ways, key=lambda way: way[1])

    def _cost(
        self, counted: Iterable[tuple[Expr, float]], variable: Expr | None, ranges: Ranges
    ) -> float:
        lanes = self._machine.lanes
        if variable is None:
            return sum(work(e) * count for e, count in counted) * lanes
        extent, cost = self._estimates.extent(ranges[variable]), 0.0
        for e, count in counted:
            cost += work(e) * count
            if e.op == "self" and sum(variable in index.variables for index in e.args) > 1:
                cost += count * 4 * lanes  # Each lane has a place of its own.
            if e.op == "load" and variable in e.variables:
                along, *across = self.buffers.steps(e, variable)
                if self.buffers.transposed_axis(e, variable, count) is not None:
                    cost += self.buffers.elements(e) * lanes
                elif along is None or any(step != 0 for step in across):
                    cost += count * 2 * lanes
                else:
                    cost += count * min(max(abs(along) - 1, 0), 2 * lanes)
        idle = math.ceil(extent / lanes) * lanes / extent
        return cost * idle * (2 if extent < lanes else 1)

    def _gathers(self, stage: Stage, variable: Expr) -> bool:
        """Whether some load is not dense, if only at the borders."""
        for e in stage.loads():
            if variable in e.variables:
                along, *across = self.buffers.steps(e, variable)
                clamped = any(i.op in CLAMPS and variable in i.variables for i in walk(e.args))
                if along is None or abs(along) > 2 or any(step != 0 for step in across) or clamped:
                    return True
        return False
