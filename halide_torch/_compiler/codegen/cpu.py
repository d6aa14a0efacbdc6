"""Says a Schedule in Halide's words, for the CPU."""

from typing import Any

import halide as hl

from ..ir.program import Stage
from ..schedule.plan import Placement, Schedule, stages_of
from .funcs import Defined, Funcs
from .loops import GUARD, fuse


def apply_cpu_schedule(schedule: Schedule, funcs: Funcs) -> None:
    levels: dict[str, Any] = {}
    for name, stage in reversed(stages_of(schedule.program).items()):
        defined, placement = funcs.stages[name], schedule.placements[name]
        func, is_output = defined.func, name not in schedule.program.stages
        if stage.extern:
            func.compute_root()
            continue
        if placement.host is None:
            # An update has loops of its own, so it runs inside the tiles of a copy.
            holder = func.in_() if stage.update else func
            levels[name] = _tile(holder.compute_root(), defined.axes, placement)
            if placement.axis and not is_output:
                holder.reorder_storage(*_vector_first(defined.axes, placement))
            if holder is func:
                continue
        func.compute_at(levels[placement.host or name])
        if placement.axis:
            func.reorder_storage(*_vector_first(defined.axes, placement))
        _rows(func, _vector_first(defined.axes, placement), placement, [])
        if stage.update:
            _steps(defined, stage, placement)


def _vector_first(axes: list[Any], placement: Placement) -> list[Any]:
    return sorted(axes, key=lambda axis: axis is not axes[placement.axis])


def _tile(func: Any, axes: list[Any], placement: Placement) -> Any:
    """Returns the level at which a tile's producers are computed."""
    inner, outer = [], []
    for axis in _vector_first(axes, placement):
        size = placement.tile[next(d for d, other in enumerate(axes) if other is axis)]
        if size == 1:
            outer.append(axis)
            continue
        inner.append(axis)
        if size is not None:
            outer.append(hl.Var())
            func.split(axis, outer[-1], axis, size, GUARD)
    _rows(func, inner, placement, outer)
    if not outer:
        return hl.LoopLevel(func, hl.Var.outermost())
    task = fuse(func, outer, hl.Var())
    func.parallel(task).never_partition([task])
    return hl.LoopLevel(func, task)


def _rows(func: Any, inner: list[Any], placement: Placement, outer: list[Any]) -> None:
    if len(inner) + len(outer) > 1:
        func.reorder(*inner, *outer)
    if placement.width > 1:
        func.vectorize(inner[0], placement.width, GUARD)
    func.never_partition(inner[1:])


def _steps(defined: Defined, stage: Stage, placement: Placement) -> None:
    """A whole row advances at each step, so a scan down the rows still runs on vectors."""
    assert stage.update
    if placement.width > 1:
        row = defined.axes[placement.axis]
        others = [defined.axes[d] for d in stage.update.pure if d != placement.axis]
        update = defined.func.update().reorder(row, *defined.counters, *others)
        update.vectorize(row, placement.width, GUARD).never_partition([*defined.counters, *others])
