"""The automatic CUDA schedule: a thread for each point, in a grid of one dimension."""

import contextlib
from collections.abc import Sequence
from typing import Any

import halide as hl

from .loops import GUARD, fuse, fuse_points
from .placement import Placement
from .stages import Stage

_THREADS_PER_BLOCK = 128
_PARTIAL_SUMS_PER_ROW, _PARTIAL_SUMS_IF_ONE_ROW = 32, 4096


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
            elif len(stage.summed) < len(stage.reduced) and stage.adds_in_place:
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


def _scatter(stage: Stage) -> None:
    # Halide rewrites adding a negated term as a subtraction, and then cannot prove it a sum.
    handle = stage.handle.atomic(override_associativity_test=True)
    block, thread = hl.RVar(), hl.RVar()
    handle.reorder(*stage.variables, *stage.rvars)
    handle.split(fuse(handle, stage.rvars, hl.RVar()), block, thread, _THREADS_PER_BLOCK, GUARD)
    handle.gpu_blocks(block).gpu_threads(thread)


def _sum_in_parts(stage: Stage) -> None:
    """Neighbouring threads sum neighbouring elements; no atomics, so the order is fixed."""
    lane_r, lane, row = hl.RVar(), hl.Var(), hl.Var()
    inner, *others = stage.summed
    lanes = _PARTIAL_SUMS_PER_ROW if others else _PARTIAL_SUMS_IF_ONE_ROW
    kept = [(lane_r, lane), *((rvar, row) for rvar in others[-1:])]
    partial = stage.handle.split(inner, hl.RVar(), lane_r, lanes, GUARD).rfactor(kept)
    _map(partial.compute_root(), partial.args())
    _map(partial.update(), [*(variable for _, variable in kept), *stage.variables])
