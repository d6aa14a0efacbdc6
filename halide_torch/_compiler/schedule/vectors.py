"""Chooses what each stage's vectors run along, and copies the operands that do not suit it."""

import collections
import math
from collections.abc import Iterable
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, load, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, all_ranges, outermost_folds
from ..ir.intervals import Analysis, Span
from ..ir.program import Program, Stage, axes
from .borders import CLAMPS, LARGE_STAGE, Copy, padded_read, phases, source_of, stride
from .costs import evaluations, size, visits, work
from .plan import Machine, Placement, Stages
from .sums import in_parts, may_regroup

_WORTH_A_COPY = 3  # Reads of each element.
_FEW_TASKS, _FEW_THREADS, _MANY_TERMS = 16, 4096, 4096


class Vectorizer:
    """Takes producers first, so that each stage knows the layout of those that it reads."""

    def __init__(self, program: Program, estimates: Estimates, machine: Machine) -> None:
        self.stages: Stages = {}
        self.placements: dict[str, Placement] = {}
        self._program, self._estimates, self._machine = program, estimates, machine
        self._copies: dict[object, str] = {}

    def add(self, name: str, stage: Stage, is_output: bool = False) -> None:
        axis = self._best_axis(stage, is_output, may_split=True)
        if not stage.update and all(span.bounded for span in stage.box):
            whole, variable = stage, None if axis is None else stage.axes[axis]
            for number, fold in enumerate(outermost_folds(stage)):
                stage = self._split(f"{name}.parts{number}", stage, fold, variable)
            if stage is not whole:
                axis = self._best_axis(stage, is_output, may_split=False)
        self._place(name, stage, axis)

    def _best_axis(self, stage: Stage, is_output: bool, may_split: bool) -> int | None:
        free = stage.update.pure if stage.update else range(len(stage.box))
        fixed = self._machine.gpu or stage.pinned or stage.extern
        choices = [*(d for d in free if d == 0 or not fixed), None]
        return min(choices, key=lambda d: self._stage_cost(stage, d, is_output, may_split))

    def _place(self, name: str, stage: Stage, axis: int | None) -> None:
        if axis is None or self._machine.gpu or stage.extern:
            self.stages[name], self.placements[name] = stage, Placement()
            return
        stage = self._with_copies(name, stage, stage.axes[axis])
        width, extent = self._machine.lanes, self._estimates.extent(stage.box[axis])
        # Several vectors of running sums hide the latency of each addition.
        dense = not self._gathers(stage, stage.axes[axis])
        turns = phases(stage, stage.axes[axis])
        several = dense and turns == 1 and outermost_folds(stage)
        while several and width < 4 * self._machine.lanes and 4 * width <= extent:
            width *= 2
        self.stages[name], self.placements[name] = (
            stage,
            Placement(axis, width, turns, unrolled=dense),
        )

    def _split(self, name: str, stage: Stage, e: Expr, variable: Expr | None) -> Stage:
        """Gives a fold a stage of partial results, if its points are few or its rows dense."""
        fold, machine = Fold.of(e), self._machine
        if not may_regroup(fold, self._program.confined):
            return stage
        outside = {v: span for v, span in stage.ranges.items() if v in e.variables}
        points = self._estimates.points(outside.values())
        terms = self._estimates.points(fold.loops.values())
        along, _ = self._best_way(e, stage, variable)
        if machine.gpu:
            few = points < _FEW_THREADS and terms >= 64
            along = next(iter(fold.loops)) if few else None
        else:
            many = _MANY_TERMS * (1 if along is None else 4)
            few = terms >= (64 if points < _FEW_TASKS else max(many, points / 4))
        if along is None and not few:
            return stage
        parts, axis, result = in_parts(
            name, fold, outside, along, few, self._estimates, machine, variable
        )
        for part_name, part in parts.items():
            self._place(part_name, replace(part, label=stage.label), axis)
        return stage.map(lambda value: replaced(value, {fold.results()[0]: result}))

    def _best_way(self, e: Expr, stage: Stage, variable: Expr | None) -> tuple[Expr | None, float]:
        """The counter that a fold's vectors should run along, if not `variable`; and the cost."""
        fold, points = Fold.of(e), self._estimates.points(stage.box)
        counted = list(visits([e], points, self._estimates))
        costs = {None: self._cost(counted, variable, stage.ranges.get(variable))}  # type: ignore[arg-type]
        for counter, span in (
            fold.loops.items() if may_regroup(fold, self._program.confined) else ()
        ):
            costs[counter] = self._cost(counted, counter, span) + points * 4 * self._machine.lanes  # type: ignore[index]
        best = min(costs, key=costs.__getitem__)
        return best, costs[best]

    def _stage_cost(
        self, stage: Stage, axis: int | None, is_output: bool, may_split: bool
    ) -> float:
        variable, span = (None, None) if axis is None else (stage.axes[axis], stage.box[axis])
        points = self._estimates.points(stage.box)
        stores = points * (1 if axis == 0 or (axis and not is_output) else self._machine.lanes)
        stores += points * 0.5 * bool(axis)  # Its readers are likely to want the usual layout.
        if stage.update or not may_split:
            return stores + self._cost(evaluations(stage, self._estimates), variable, span)
        folds = outermost_folds(stage)
        holes = {
            result: stage.axes[0] for e in folds for result in Fold.of(e).results() if stage.box
        }
        rest = visits((replaced(v, holes) for v in stage.values), points, self._estimates)
        inside = sum(self._best_way(e, stage, variable)[1] for e in folds)
        return stores + inside + self._cost(rest, variable, span)

    def _cost(
        self, counted: Iterable[tuple[Expr, float]], variable: Expr | None, span: Span | None
    ) -> float:
        lanes = self._machine.lanes
        if variable is None or span is None:
            return sum(work(e) * count for e, count in counted) * lanes
        extent, cost = self._estimates.extent(span), 0.0
        for e, count in counted:
            cost += work(e) * count
            if e.op == "self" and sum(variable in index.variables for index in e.args) > 1:
                cost += count * 4 * lanes  # Each lane has a place of its own.
            if e.op == "load" and variable in e.variables:
                steps = self._steps(e, variable)
                if self._transposed_axis(e, variable, count) is not None:
                    cost += self._elements(e) * lanes
                elif any(step != 0 for step in steps[1:]) or steps[0] is None:
                    cost += count * 2 * lanes
                else:
                    cost += count * min(max(abs(steps[0]) - 1, 0), 2 * lanes)
        idle = math.ceil(extent / lanes) * lanes / extent
        return cost * idle * (2 if extent < lanes else 1)

    def _dense_axis(self, e: Expr) -> int:
        return self.placements.get(e.detail[0], Placement()).axis

    def _steps(self, e: Expr, variable: Expr) -> list[float | None]:
        """Along each axis of the buffer, the dense one first."""
        steps = [stride(index, variable) for index in e.args]
        return [steps.pop(self._dense_axis(e)), *steps]

    def _box(self, e: Expr) -> tuple[Span, ...]:
        name = e.detail[0]
        return self.stages[name].box if name in self.stages else self._program.inputs[name].box

    def _elements(self, e: Expr) -> float:
        return self._estimates.points(self._box(e))

    def _transposed_axis(self, e: Expr, variable: Expr, count: float) -> int | None:
        moving = [d for d, index in enumerate(e.args) if variable in index.variables]
        if len(moving) != 1 or moving[0] == self._dense_axis(e):
            return None
        reused = count >= _WORTH_A_COPY * self._elements(e)
        dense = stride(e.args[moving[0]], variable) == 1 and not e.args[moving[0]].data
        return moving[0] if reused and dense else None

    def _with_copies(self, name: str, stage: Stage, variable: Expr) -> Stage:
        """An operand that is read many times is first transposed, or padded, so loads are dense."""
        groups: dict[Copy, dict[Expr, Expr]] = collections.defaultdict(dict)
        reads: collections.Counter[Copy] = collections.Counter()
        counts, covered = dict(evaluations(stage, self._estimates)), set()
        for e, count in reversed(counts.items()):
            found = None if e in covered else padded_read(e, variable)
            if e.op == "select" and found:
                covered.add(e.args[1])
            if not found and e.op == "load":
                axis = self._transposed_axis(e, variable, count)
                found = None if axis is None else (Copy(e.with_args(axes(len(e.args))), axis), e)
            if found:
                groups[found[0]][e] = found[1]
                reads[found[0]] += count  # type: ignore[assignment]
        analysis, changes = Analysis(all_ranges(stage), 1), {}
        for copy, uses in groups.items():
            box = list(self._box(copy.source))
            if copy.value.op != "load" or copy.source.args[copy.axis].op != "var":
                few = reads[copy] < _WORTH_A_COPY * self._estimates.points(stage.box)
                if few and size(stage) < LARGE_STAGE:
                    continue
                spans = (analysis.span(source_of(use).args[copy.axis]) for use in uses.values())
                box[copy.axis] = analysis.union(*spans)
            copy_name = self._copies.setdefault(
                (copy, tuple(box), name), f"copy{len(self._copies)}"
            )
            self.stages[copy_name] = Stage(
                tuple(box), (copy.value,), label=f"a copy for {stage.label}"
            )
            self.placements[copy_name] = Placement(copy.axis, self._machine.lanes)
            for e, use in uses.items():
                read = source_of(use)
                changes[e] = replaced(use, {read: load(copy_name, read.args, read.type)})
        return stage.map(lambda value: replaced(value, changes))

    def _gathers(self, stage: Stage, variable: Expr) -> bool:
        """Whether some load is not dense, if only at the borders."""
        for e in stage.loads():
            if variable in e.variables:
                along, *across = self._steps(e, variable)
                clamped = any(i.op in CLAMPS and variable in i.variables for i in walk(e.args))
                if along is None or abs(along) > 2 or any(step != 0 for step in across) or clamped:
                    return True
        return False
