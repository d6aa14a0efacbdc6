"""Says a Schedule in Halide's words, for CUDA. Only a grid's first axis is long enough to use."""

from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from ..codegen.expressions import never
from ..codegen.funcs import Defined, Funcs
from ..codegen.loops import GUARD, fuse, fuse_points
from ..ir.program import Stage
from ..ir.stages import stages_of
from .blocks import THREADS
from .placement import GpuPlacement, GpuSchedule

_THREADS_PER_BLOCK = 128
_MOST_THREADS = 2**30


def apply_gpu_schedule(schedule: GpuSchedule, funcs: Funcs) -> None:
    block = hl.Var("block")
    for name, stage in stages_of(schedule.program).items():
        defined, placement = funcs.stages[name], schedule.placements[name]
        if placement.owner:
            owner = funcs.stages[placement.owner]
            _in_shared_memory(defined, stage, len(owner.axes))
            defined.func.compute_at(owner.func, block)
            continue
        defined.func.compute_root()
        if placement.tile:
            _in_blocks(defined, stage, placement, block, funcs)
        elif placement.width > 1:
            _in_vectors(defined, stage, placement, funcs)
        elif not stage.extern:
            _map(defined.func, _long(defined, stage, range(len(stage.box))))
        if stage.update:
            pure = _long(defined, stage, stage.update.pure)
            if placement.atomic:
                _scatter(defined, pure)
            else:
                _map(defined.func.update(), pure)


def _long(defined: Defined, stage: Stage, chosen: Iterable[int]) -> list[Any]:
    return [defined.axes[d] for d in chosen if stage.box[d].low is not stage.box[d].high]


def _in_blocks(
    defined: Defined, stage: Stage, placement: GpuPlacement, block: Any, funcs: Funcs
) -> None:
    is_output = any(stage is output for output in funcs.program.outputs)
    func, translate, inner, tiles = defined.func, funcs.translator({}), [], list[Any]()
    for axis, span, size in zip(defined.axes, stage.box, placement.tile, strict=True):
        if not is_output:
            func.bound(axis, translate(span.low), hl.max(translate(span.extent), 1))
        tiles.append(hl.Var() if size != 1 or not tiles else axis)
        if tiles[-1] is not axis:
            inner.append(axis)
            func.split(axis, tiles[-1], axis, size, GUARD)
    _share_out(func.reorder(*inner, *tiles), inner)
    func.rename(fuse(func, tiles, hl.Var()), block).gpu_blocks(block).never_partition_all()


def _in_shared_memory(defined: Defined, stage: Stage, block_axes: int) -> None:
    window = defined.axes[: len(defined.axes) - block_axes]
    for axis, span in zip(window, stage.box, strict=False):
        defined.func.bound(axis, 0, span.extent.detail)
    for axis in defined.axes[len(window) :]:
        defined.func.bound_extent(axis, 1)
    long = _long(defined, stage, range(len(window)))
    _share_out(defined.func.store_in(hl.MemoryType.GPUShared), long or defined.axes[:1])
    defined.func.never_partition_all()


def _share_out(func: Any, variables: Sequence[Any]) -> None:
    """The block's threads take the points in turns."""
    turn, thread = hl.Var(), hl.Var()
    func.split(fuse_points(func, variables, hl.Var()), turn, thread, THREADS, GUARD)
    func.gpu_threads(thread)


def _in_vectors(defined: Defined, stage: Stage, placement: GpuPlacement, funcs: Funcs) -> None:
    row, lane = defined.axes[0], hl.Var()
    defined.func.bound(row, 0, funcs.translator({})(stage.box[0].extent))
    defined.func.split(row, row, lane, placement.width, GUARD).vectorize(lane)
    _map(defined.func, _long(defined, stage, range(len(stage.box))))


def _map(handle: Any, variables: Sequence[Any]) -> None:
    if not variables:
        handle.gpu_single_thread()
        return
    if len(variables) > 1:
        # Halide may lose the range of the last quotient, and size the buffer by its guess. A split
        # that it cannot see through makes it state the range.
        one, last, unit = hl.select(never(), 2, 1), variables[-1], hl.Var()
        handle.split(last, last, unit, one, GUARD).reorder(unit, *variables)
    index = fuse_points(handle, variables, hl.Var())
    handle.gpu_tile(index, hl.Var(), hl.Var(), _THREADS_PER_BLOCK, GUARD)


def _scatter(defined: Defined, pure: Sequence[Any]) -> None:
    # Halide rewrites adding a negated term as a subtraction, and then cannot prove it a sum.
    handle = defined.func.update().atomic(override_associativity_test=True)
    handle.reorder(*pure, *defined.counters)
    # A plain fuse would overflow 32 bits, and make one loop with work out of two empty ones.
    threads = hl.i64(1)
    for counter, extent in zip(defined.counters, defined.extents, strict=True):
        extent = hl.i64(hl.max(extent, 1))
        steps = 1 + (extent - 1) // (_MOST_THREADS // threads)
        threads *= 1 + (extent - 1) // steps
        # Unless it is plainly positive, Halide checks it where the extent is not yet defined.
        handle.split(counter, counter, hl.RVar(), hl.max(hl.i32(steps), 1), GUARD)
    index = fuse(handle, defined.counters, hl.RVar())
    handle.gpu_tile(index, hl.RVar(), hl.RVar(), _THREADS_PER_BLOCK, GUARD)
