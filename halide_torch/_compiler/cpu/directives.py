"""Says a Schedule in Halide's words, for the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl

from ..codegen.funcs import Defined, Funcs
from ..codegen.loops import GUARD, fuse
from ..ir.folds import limited_by_data
from ..ir.program import Stage
from ..ir.simplify import constant_of
from ..ir.stages import stages_of
from .placement import ON_SCALARS, CpuPlacement, CpuSchedule

_CACHE_LINE, _SKEW = 16, 7 * 16  # In elements.
_STEPS_AT_ONCE = 8


def apply_cpu_schedule(schedule: CpuSchedule, funcs: Funcs) -> None:
    levels: dict[str, Any] = {}
    leader = None
    for name, stage in reversed(stages_of(schedule.program).items()):
        defined, placement = funcs.stages[name], schedule.placements[name]
        func = defined.func
        if stage.extern or placement == ON_SCALARS:
            func.compute_root()
            continue
        if placement.owner is None:
            # An update has loops of its own, so it runs inside the tiles of a copy.
            holder = func.in_() if stage.update else func
            _bound(holder.compute_root(), defined.axes, stage, placement, funcs)
            levels[name] = _tile(holder, defined.axes, placement)
            if placement.shared and leader:
                holder.compute_with(leader[0], hl.Var("shared0"))
                levels[name] = leader[1]
            leader = leader or ((holder, levels[name]) if placement.shared else None)
            if placement.dense:
                holder.reorder_storage(*_first(placement.dense, defined.axes))
            if placement.skewed and not stage.pinned:
                holder.align_storage(defined.axes[placement.dense], _SKEW)
            if holder is func:
                continue
        func.compute_at(levels[placement.owner or name])
        if placement.owner:
            _bound(func, defined.axes, stage, placement, funcs)
        if placement.dense:
            func.reorder_storage(*_first(placement.dense, defined.axes))
        if placement.skewed and placement.owner:
            func.align_storage(defined.axes[placement.dense], _SKEW)
        elif (
            placement.width > 1
            and placement.axis == placement.dense
            and not _is_one_vector(stage, placement)
        ):
            func.align_storage(defined.axes[placement.axis], min(placement.width, _CACHE_LINE))
        rows = [defined.axes[d] for d in _rows(len(stage.box), placement)]
        _order(func, _vectorize(func, defined.axes, placement), rows, [], placement)
        if stage.update and (level := _steps(defined, stage, placement)):
            levels[name] = level


def _bound(func: Any, axes: list[Any], stage: Stage, placement: CpuPlacement, funcs: Funcs) -> None:
    """Halide must know these extents, to unroll a loop or to match it with another."""
    whole = {*placement.written_out, *placement.shared}
    if placement.width > 1 and _is_one_vector(stage, placement):
        whole.add(placement.axis)
    translate = funcs.translator({})
    for d in sorted(whole):
        func.bound(axes[d], translate(stage.box[d].low), translate(stage.box[d].extent))


def _first(chosen: int, items: Sequence[Any]) -> list[Any]:
    return [items[d] for d in sorted(range(len(items)), key=lambda d: d != chosen)]


def _is_one_vector(stage: Stage, placement: CpuPlacement) -> bool:
    return constant_of(stage.box[placement.axis].extent) == placement.width


def _rows(rank: int, placement: CpuPlacement) -> list[int]:
    """The axes that remain loops, innermost first."""
    order = sorted(range(rank), key=lambda d: (d != placement.innermost, d != placement.axis))
    return [d for d in order if d not in placement.written_out]


def _tile(func: Any, axes: list[Any], placement: CpuPlacement) -> Any:
    """Returns the level at which a tile's producers are computed."""
    lanes, inner, outer = _vectorize(func, axes, placement), [], {}
    for d in _rows(len(axes), placement):
        side = placement.tile[d]
        step = placement.width * placement.phases if d == placement.axis else 1
        if side is None:
            inner.append(axes[d])
        elif side == 1 and not placement.shared:
            outer[d] = axes[d]
        else:
            inner.append(axes[d])
            outer[d] = hl.Var(f"tile{len(outer)}")
            func.split(axes[d], outer[d], axes[d], max(side // step, 1), GUARD)
    tiles = [outer[d] for d in placement.shared or outer]
    _order(func, lanes, inner, tiles, placement)
    if not tiles:
        return hl.LoopLevel(func, hl.Var.outermost())
    if placement.shared:
        # Halide loses the bounds of loops that are both fused and shared, so these stay apart.
        tiles = [_renamed(func, tile, f"shared{number}") for number, tile in enumerate(tiles)]
    else:
        tiles = [fuse(func, tiles, hl.Var())]
    func.parallel(tiles[-1]).never_partition(tiles)
    return hl.LoopLevel(func, tiles[0])


def _renamed(func: Any, loop: Any, name: str) -> Any:
    """Halide shares loops by their full names, and names a fused loop after its first part."""
    unit, renamed = hl.Var(f"unit_{name}"), hl.Var(name)
    func.split(hl.Var.outermost(), hl.Var.outermost(), unit, 1, GUARD).fuse(unit, loop, renamed)
    return renamed


def _vectorize(func: Any, axes: list[Any], placement: CpuPlacement) -> list[Any]:
    """Before any other split, so that only a row's last vector is masked. Returns the new loops."""
    if placement.width == 1:
        return []
    row, lane, phase = axes[placement.axis], hl.Var(), hl.Var()
    func.split(row, row, lane, placement.width * placement.phases, GUARD)
    func.split(lane, lane, phase, placement.phases).unroll(phase).vectorize(lane)
    for d in placement.written_out:
        func.unroll(axes[d])
    # With phases inside the lanes, Halide 21 takes one phase's variables for another's.
    return [lane, phase, *(axes[d] for d in placement.written_out)]


def _order(
    func: Any, lanes: list[Any], inner: list[Any], outer: list[Any], placement: CpuPlacement
) -> None:
    if len(loops := [*lanes, *inner, *outer]) > 1:
        func.reorder(*loops)
    along = int(placement.innermost is not None)
    func.never_partition([*inner[:along], *inner[along + 1 :]] if len(inner) > along else [])


def _steps(defined: Defined, stage: Stage, placement: CpuPlacement) -> Any:
    """A whole row advances at each step, so a scan down the rows still runs on vectors.

    Returns the level for its producers, if they are computed for a few steps at a time.
    """
    assert stage.update
    update, counters, level = defined.func.update(), list(defined.counters), None
    if placement.steps:
        run = hl.RVar(f"run_{defined.func.name()}")
        update.split(counters[-1], run, counters[-1], placement.steps, GUARD)
        counters, level = [*counters, run], hl.LoopLevel(defined.func, run)
    if placement.width > 1:
        row, pure = defined.axes[placement.axis], stage.update.pure
        # What lies within a scan's slices in memory advances with them, as does a sweep's tile.
        scatters = stage.update.combine and not stage.is_pointwise
        walked = 0 if scatters else min({*range(len(stage.box) + 1)} - {*pure})
        inner = [defined.axes[d] for d in pure if d != placement.axis and d < walked]
        outer = [defined.axes[d] for d in pure if d != placement.axis and d >= walked]
        lane, steps = hl.Var(), constant_of(stage.update.loops[0].extent) or 0
        if limited_by_data(stage.update.where):
            # Halide finds a loop's own steps only if no other loop lies inside it.
            width = math.gcd(
                constant_of(stage.box[placement.axis].extent) or 1, 4 * placement.width
            )
            update.split(row, row, lane, max(width, placement.width), GUARD).vectorize(lane)
            update.reorder(*counters, lane, row, *inner, *outer)
            return level
        update.split(row, row, lane, placement.width, GUARD).vectorize(lane)
        # A sweep takes a few steps at once, and so loads and stores its sums less often.
        few = stage.is_pointwise and 0 < steps <= _STEPS_AT_ONCE and not level
        together = [counters.pop(0)] if few else []
        for counter in together:
            update.unroll(counter)
        update.reorder(lane, *together, row, *inner, *counters, *outer)
        update.never_partition([*inner, *counters, *outer])
    return level
