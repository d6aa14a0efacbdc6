"""Says a Schedule in Halide's words, for CUDA: a thread for each point, in a grid of one axis."""

from collections.abc import Sequence
from typing import Any

import halide as hl

from ..schedule.plan import Schedule, stages_of
from .funcs import Defined, Funcs
from .loops import GUARD, fuse, fuse_points

_THREADS_PER_BLOCK = 128
_MOST_THREADS = 2**30


def apply_gpu_schedule(schedule: Schedule, funcs: Funcs) -> None:
    for name, stage in stages_of(schedule.program).items():
        defined = funcs.stages[name]
        defined.func.compute_root()
        if not stage.extern:
            _map(defined.func, defined.axes)
        if stage.update:
            pure = [defined.axes[d] for d in stage.update.pure]
            if schedule.placements[name].atomic:
                _scatter(defined, pure)
            else:
                _map(defined.func.update(), pure)


def _map(handle: Any, variables: Sequence[Any]) -> None:
    if not variables:
        handle.gpu_single_thread()
        return
    # Only a grid's first dimension is long enough for every shape.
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
