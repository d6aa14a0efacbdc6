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
        lanes = _vectorize(func, defined.axes, placement)
        _order(func, lanes, _vector_first(defined.axes, placement), [])
        if stage.update:
            _steps(defined, stage, placement)


def _vector_first(axes: list[Any], placement: Placement) -> list[Any]:
    return [axes[d] for d in sorted(range(len(axes)), key=lambda d: d != placement.axis)]


def _tile(func: Any, axes: list[Any], placement: Placement) -> Any:
    """Returns the level at which a tile's producers are computed."""
    lanes = _vectorize(func, axes, placement)
    inner, outer = [], []
    for d in _vector_first(list(range(len(axes))), placement):
        size = placement.tile[d]
        if size != 1:
            inner.append(axes[d])
        if size is not None:
            outer.append(axes[d] if size == 1 else hl.Var())
        if size not in (1, None):
            step = placement.width * placement.phases if d == placement.axis else 1
            func.split(axes[d], outer[-1], axes[d], max(size // step, 1), GUARD)
    _order(func, lanes, inner, outer)
    if not outer:
        return hl.LoopLevel(func, hl.Var.outermost())
    task = fuse(func, outer, hl.Var())
    func.parallel(task).never_partition([task])
    return hl.LoopLevel(func, task)


def _vectorize(func: Any, axes: list[Any], placement: Placement) -> list[Any]:
    """Before any other split, so that only a row's last vector is masked. Returns the new loops."""
    if placement.width == 1:
        return []
    row, lane, phase = axes[placement.axis], hl.Var(), hl.Var()
    func.split(row, row, lane, placement.width * placement.phases, GUARD)
    func.split(lane, lane, phase, placement.phases).unroll(phase).vectorize(lane)
    return [phase, lane]


def _order(func: Any, lanes: list[Any], inner: list[Any], outer: list[Any]) -> None:
    if len(loops := [*lanes, *inner, *outer]) > 1:
        func.reorder(*loops)
    func.never_partition(inner[1:])


def _steps(defined: Defined, stage: Stage, placement: Placement) -> None:
    """A whole row advances at each step, so a scan down the rows still runs on vectors."""
    assert stage.update
    if placement.width > 1:
        row = defined.axes[placement.axis]
        others = [defined.axes[d] for d in stage.update.pure if d != placement.axis]
        update = defined.func.update().reorder(row, *defined.counters, *others)
        update.vectorize(row, placement.width, GUARD).never_partition([*defined.counters, *others])
