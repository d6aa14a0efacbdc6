"""The automatic CUDA schedule: a thread for each point, in a grid of one dimension."""

import contextlib
from collections.abc import Sequence
from typing import Any

import halide as hl

from .halide_internals import rvar_extent
from .loops import GUARD, fuse, fuse_points
from .placement import Placement
from .stages import Stage

_THREADS_PER_BLOCK = 128
_WARP, _ROWS_IF_FLAT = 32, 128
_MOST_THREADS = 2**30


def schedule_for_gpu(placement: Placement) -> None:
    for name, stages in placement.stages.items():
        func = placement.funcs[name]
        in_parts = [stage for stage in stages if stage.accumulates and stage.has_few_points]
        if name not in placement.stored and not in_parts:
            continue
        if placement.can_wrap(name) and not in_parts:
            _map(func.in_().compute_root(), func.args())
            continue
        func.compute_root()
        for stage in stages:
            if stage in in_parts:
                with contextlib.suppress(hl.HalideError):  # Not associative: it stays whole.
                    _sum_in_parts(stage)
            elif stage.moving and stage.adds_in_place:
                if len(stage.indices) == len(stage.moving) and stage.summed and stage.pure:
                    _sum_by_index(stage)
                    continue
                if func.types()[0].bits() >= 32:  # Halide has no narrower atomics.
                    _scatter(stage)
                    continue
            _map(stage.handle, stage.variables)


def _map(handle: Any, variables: Sequence[Any]) -> None:
    if not variables:
        handle.gpu_single_thread()
        return
    # Only a grid's first dimension is long enough for every shape.
    index = fuse_points(handle, variables, hl.Var())
    handle.gpu_tile(index, hl.Var(), hl.Var(), _THREADS_PER_BLOCK, GUARD)


def _fuse_rvars(stage: Stage, handle: Any, rvars: Sequence[Any]) -> Any:
    """A plain fuse would overflow 32 bits, and make one loop with work out of two empty ones."""
    threads = hl.i64(1)
    for rvar in rvars:
        extent = hl.i64(hl.max(rvar_extent(stage.func, stage.update, rvar), 1))
        steps = 1 + (extent - 1) // (_MOST_THREADS // threads)
        threads *= 1 + (extent - 1) // steps
        # Unless it is plainly positive, Halide checks it where the extent is not yet defined.
        handle.split(rvar, rvar, hl.RVar(), hl.max(hl.i32(steps), 1), GUARD)
    return fuse(handle, rvars, hl.RVar())


def _scatter(stage: Stage) -> None:
    # Halide rewrites adding a negated term as a subtraction, and then cannot prove it a sum. So
    # the RVars cannot be reordered either, but they can be fused in any order.
    handle = stage.handle.atomic(override_associativity_test=True)
    handle.reorder(*stage.variables, *stage.rvars)
    # With the moving ones first, a warp's threads add to different places.
    index = _fuse_rvars(stage, handle, [*stage.moving, *stage.summed])
    handle.gpu_tile(index, hl.RVar(), hl.RVar(), _THREADS_PER_BLOCK, GUARD)


def _sum_by_index(stage: Stage) -> None:
    """Each thread has points of its own, so it needs no atomics."""
    handle, turn, thread = stage.handle, hl.RVar(), hl.RVar()
    handle.reorder(*stage.summed, *stage.moving, *stage.variables)
    handle.split(_fuse_rvars(stage, handle, stage.moving), turn, thread, _THREADS_PER_BLOCK, GUARD)
    handle.reorder(turn, thread).gpu_threads(thread)
    handle.gpu_blocks(fuse_points(handle, stage.variables, hl.Var()))


def _sum_in_parts(stage: Stage) -> None:
    """Neighbouring threads sum neighbouring elements; no atomics, so the order is fixed."""
    handle, (inner, *others) = stage.handle, stage.summed
    rest, lane_r, lane, row = hl.RVar(), hl.RVar(), hl.Var(), hl.Var()
    handle.split(inner, rest, lane_r, _WARP, GUARD)
    row_r = others[0] if others else hl.RVar()
    if not others:
        handle.split(rest, rest, row_r, _ROWS_IF_FLAT, GUARD)
    for kept in ([(lane_r, lane), (row_r, row)], [(lane_r, lane)]):
        partial = handle.rfactor(kept)
        _map(partial.compute_root(), partial.args())
        _map(partial.update(), [*(variable for _, variable in kept), *stage.variables])
