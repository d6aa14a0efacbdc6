"""The automatic CPU schedule: every loop is parallel, and vectorized where its loads are dense."""

import contextlib
from collections.abc import Sequence
from typing import Any

import halide as hl

from .loops import GUARD, fuse
from .placement import Placement
from .stages import Call, Stage

_ELEMENTS_PER_TASK = 4096
_TILE_HEIGHT = 32
_UNROLLED_TERMS = 8
# Costs of a load, relative to one another.
_TRANSPOSED, _GATHERED, _INSIDE_A_SUM = 1, 4, 8


def schedule_for_cpu(placement: Placement, target: Any) -> None:
    scheduler = _Scheduler(placement, target)
    for name in placement.stages:
        scheduler.plan(name)
    for name in placement.stages:
        if name in placement.stored:
            scheduler.schedule(name)
        else:
            _unroll_sums(placement.stages[name])


def _unroll_sums(stages: Sequence[Stage]) -> None:
    """For sums held in registers. A stencil's row of taps then needs no loop at all."""
    for stage in stages:
        if stage.summed:
            stage.handle.unroll(stage.summed[0], _UNROLLED_TERMS, GUARD)


class _Scheduler:
    def __init__(self, placement: Placement, target: Any) -> None:
        self.placement, self.target = placement, target
        self.innermost: dict[str, int] = {}  # The dimension that vectors run along; 0 if absent.
        self.in_parts: set[Stage] = set()
        self.results = placement.copied_to_outputs()
        self.transposed: set[tuple[str, str]] = set()

    def plan(self, name: str) -> None:
        """Producers come first, so that each Func knows the layout of those that it reads."""
        placement, stages = self.placement, self.placement.stages[name]
        if not stages or name in placement.inputs or placement.could_dwarf_the_tensors(name):
            return
        if in_parts := {stage for stage in stages if self._wants_partial_sums(stage)}:
            self.in_parts |= in_parts
            placement.stored.add(name)
        elif name in placement.outputs:
            # An output's layout is fixed, so a Func that prefers another needs its own buffer.
            for call in stages[0].calls:
                if call.callee not in placement.inputs and self._best_dimension(call.callee):
                    placement.stored.add(call.callee)
                    self.innermost[call.callee] = self._best_dimension(call.callee)
        elif name in placement.stored:
            self.innermost[name] = self._best_dimension(name)
        elif len(stages) > 1 and placement.is_read_through_a_clamp(name):
            # Inline, the clamp would reach the sum's own loads and turn them into gathers.
            placement.stored.add(name)
            self.innermost[name] = self._best_dimension(name)
        elif name in self.results and len(stages) > 1:
            # A buffer costs a result little, and lets a long sum go in blocks.
            dimension = self._best_dimension(name)
            if self._blocked_along(stages[-1], self._variables(name, dimension)) is not None:
                placement.stored.add(name)
                self.innermost[name] = dimension

    def _variables(self, name: str, innermost: int) -> list[Any]:
        variables = list(self.placement.funcs[name].args())
        return [variables.pop(innermost), *variables] if variables else []

    def _best_dimension(self, name: str) -> int:
        stages = self.placement.stages[name]
        if not stages or not all(self.placement.stages.values()):  # Extern code expects rows.
            return 0
        args = [var.name() for var in stages[0].func.args()]
        free = [index for index, arg in enumerate(args) if all(arg in s.pure for s in stages)]
        if len(free) < len(args) and not any(stage.summed for stage in stages):
            return 0  # A plain scatter or scan has little arithmetic to win back.
        return min(free, key=lambda i: sum(self._cost(s, args[i]) for s in stages), default=0)

    def _cost(self, stage: Stage, variable: str) -> int:
        """Of the stage's loads, if vectors run along the variable."""
        cost = 0
        for _, load in self.placement.loads(stage):
            if variable in load.irregular or self._strided(load, variable):
                if self._transposable(stage, load, variable):
                    cost += _TRANSPOSED
                else:
                    cost += _GATHERED * (_INSIDE_A_SUM if load.mentioned - {*stage.pure} else 1)
        return cost

    def _strided(self, load: Call, variable: str) -> bool:
        dense = self.innermost.get(load.callee, 0)
        return any(variable in names for i, names in enumerate(load.variables) if i != dense)

    def _transposable(self, stage: Stage, load: Call, variable: str) -> bool:
        """A transposed copy pays if a sum reads each element many times, as in a matrix product."""
        return (
            self._strided(load, variable)
            and variable not in load.irregular
            and bool(load.mentioned - {*stage.pure})
            and not load.mentioned >= {*stage.pure, *stage.reduced}
        )

    def _wants_partial_sums(self, stage: Stage) -> bool:
        """With too few points to go round, or rows to sum, vectors run along the sum itself."""
        if not (stage.accumulates and stage.summed):
            return False
        costs = [self._cost(stage, variable) for variable in stage.pure]
        cheapest = min(costs, default=_GATHERED * _INSIDE_A_SUM)
        along_the_sum = self._cost(stage, stage.summed[0].name())
        return stage.has_few_points or along_the_sum + _GATHERED * _INSIDE_A_SUM // 2 < cheapest

    def schedule(self, name: str) -> None:
        func, stages = self.placement.funcs[name], self.placement.stages[name]
        if not stages:
            func.compute_root()
            return
        variables = self._variables(name, self.innermost.get(name, 0))
        if variables:
            for stage in set(stages) - self.in_parts:
                self._transpose_operands(stage, variables[0].name())
        in_blocks = name in self.results and self._blocked_along(stages[-1], variables) is not None
        wrapped = self.placement.can_wrap(name) and not (in_blocks or self.in_parts & set(stages))
        holder = func.in_() if wrapped else func
        holder.compute_root()
        if wrapped:
            _unroll_sums(stages)
        if self.innermost.get(name):
            holder.reorder_storage(*variables)
        loads = [load for _, load in self.placement.loads(stages[0])]
        sums = wrapped or any(load.mentioned - {*stages[0].pure} for load in loads)
        sharing = self._sharing_loads(stages[-1] if wrapped else stages[0], variables)
        if sharing is not None:
            self._map_in_tiles(holder, variables, sharing)
        else:
            self._map(holder, holder, variables, sums)
        for stage in [] if wrapped else stages[1:]:
            if stage in self.in_parts:
                with contextlib.suppress(hl.HalideError):  # Not associative: it stays whole.
                    self._sum_in_parts(stage)
                self._map(stage.handle, func, stage.variables)
            elif (along := self._blocked_along(stage, variables)) is not None:
                self._sum_in_blocks(stage, variables, along)
            else:
                self._update(stage, variables)

    def _lanes(self, func: Any) -> int:
        widest = max(32, *(type_.bits() for type_ in func.types()))
        return int(self.target.natural_vector_size(hl.Float(widest)))

    def _map(self, handle: Any, func: Any, variables: Sequence[Any], sums: bool = False) -> None:
        if not variables:
            return
        x, *outer = variables
        task = hl.Var()
        if outer:
            task = fuse(handle.reorder(*variables), outer, task)
        else:
            handle.split(x, task, x, _ELEMENTS_PER_TASK, GUARD)
        # Two vectors of running sums hide the latency of each addition.
        handle.vectorize(x, self._lanes(func) * (2 if sums else 1), GUARD)
        handle.parallel(task).never_partition([task])

    def _sharing_loads(self, stage: Stage, variables: Sequence[Any]) -> Any:
        """An outer variable along which the sums load the same vectors again, or None."""
        vectors = [
            load.mentioned
            for _, load in self.placement.loads(stage)
            if variables and variables[0].name() in load.mentioned
            if load.mentioned - {*stage.pure}
        ]
        unused = (v for v in variables[1:] if not any(v.name() in names for names in vectors))
        return next(unused, None) if vectors else None

    def _blocked_along(self, stage: Stage, variables: Sequence[Any]) -> Any:
        """For a sum like a matrix product's, the variable that reuses its vectors; or None."""
        pure = [variable for variable in variables if variable.name() in stage.pure]
        if not (stage.accumulates and stage.summed and pure and pure[0] is variables[0]):
            return None
        return self._sharing_loads(stage, pure + stage.indices)  # Those may be reordered.

    def _sum_in_blocks(self, stage: Stage, variables: Sequence[Any], along: Any) -> None:
        """A block of rows is fetched once, and then serves each value of `along` from the cache."""
        x, *outer = (variable for variable in variables if variable.name() in stage.pure)
        *inner_sums, last_sum = stage.summed
        handle, lane, row = stage.handle, hl.Var(), hl.RVar()
        handle.split(x, x, lane, 4 * self._lanes(stage.func), GUARD).vectorize(lane)
        handle.split(last_sum, last_sum, row, _TILE_HEIGHT, GUARD)
        others = [v for v in (*stage.moving, x, *outer) if v.name() != along.name()]
        handle.reorder(lane, *inner_sums, row, along, last_sum, *others)
        handle.parallel(fuse(handle, [v for v in others if v.name() in stage.pure], hl.Var()))

    def _map_in_tiles(self, func: Any, variables: Sequence[Any], sharing: Any) -> None:
        """Those vectors then come from the cache."""
        (x, *outer), lane, inner = variables, hl.Var(), hl.Var()
        func.tile(x, sharing, lane, inner, 2 * self._lanes(func), _TILE_HEIGHT, GUARD)
        func.reorder(lane, inner, x, *outer).vectorize(lane)
        # The launcher runs a loop of one task in place, so the threads go to x if they must.
        func.parallel(x).parallel(fuse(func, outer, hl.Var()))

    def _update(self, stage: Stage, variables: Sequence[Any]) -> None:
        handle = stage.handle
        outer = [variable for variable in variables if variable.name() in stage.pure]
        if outer and outer[0].name() == variables[0].name():
            # Inside the reduction, so that a scan down the rows still runs on vectors.
            lane, lanes = hl.Var(), self._lanes(stage.func) * (2 if stage.summed else 1)
            handle.split(outer[0], outer[0], lane, lanes, GUARD)
            handle.reorder(lane, *stage.rvars, *outer).vectorize(lane)
            outer = outer[1:] or outer
        if outer:
            handle.parallel(fuse(handle, outer, hl.Var()))

    def _transpose_operands(self, stage: Stage, variable: str) -> None:
        for reader, load in self.placement.loads(stage):
            pair = (reader, load.callee)
            if self._transposable(stage, load, variable) and pair not in self.transposed:
                self.transposed.add(pair)
                copy = self.placement.funcs[load.callee].in_(self.placement.funcs[reader])
                pairs = zip(copy.args(), load.variables, strict=True)
                order = [var for var, _ in sorted(pairs, key=lambda p: variable not in p[1])]
                # In square tiles, each cache line that is fetched is used in full.
                x, y, *outer = order
                tile_x, tile_y, lanes = hl.Var(), hl.Var(), self._lanes(copy)
                copy.compute_root().reorder_storage(*order).reorder(*order)
                copy.tile(x, y, tile_x, tile_y, lanes, lanes, GUARD).vectorize(tile_x)
                copy.parallel(fuse(copy, [y, *outer], hl.Var()))

    def _sum_in_parts(self, stage: Stage) -> None:
        """One running sum per vector lane, and per task if the points are too few."""
        rest, lane_r, lane, part = hl.RVar(), hl.RVar(), hl.Var(), hl.Var()
        handle, (inner, *others) = stage.handle, stage.summed
        kept = [(lane_r, lane)]
        if others and (stage.has_few_points or not stage.pure):
            kept.append((others[-1], part))
        elif not stage.pure:
            chunk, whole, inner = hl.RVar(), inner, hl.RVar()
            handle.split(whole, chunk, inner, _ELEMENTS_PER_TASK, GUARD)
            kept.append((chunk, part))
        partial = handle.split(inner, rest, lane_r, self._lanes(stage.func), GUARD).rfactor(kept)
        outer = [var for var in partial.args() if var.name() != lane.name()]
        partial.compute_root().reorder_storage(lane, *outer).reorder(lane, *outer).vectorize(lane)
        update = partial.update().vectorize(lane)
        if len(kept) > 1:
            update.reorder(lane, rest, *stage.moving, *stage.variables, part).parallel(part)
        else:
            update.parallel(fuse(update, stage.variables, part))
