"""Halide's own CUDA code, with a thread for each point, for a Program that calls into Halide.

That is one with extern stages, `hl.require` or `hl.print`. Only a grid's first axis is long enough.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from ..codegen.expressions import never
from ..codegen.funcs import Defined, Funcs
from ..codegen.loops import GUARD, fuse_points
from ..ir.program import Program, Stage
from ..ir.stages import stages_of

_THREADS_PER_BLOCK = 128


def apply_plain_schedule(program: Program, funcs: Funcs) -> None:
    for name, stage in stages_of(program).items():
        defined = funcs.stages[name]
        defined.func.compute_root()
        if not stage.extern:
            _map(defined.func, _long(defined, stage, range(len(stage.box))))
        if stage.update:
            _map(defined.func.update(), _long(defined, stage, stage.update.pure))


def _long(defined: Defined, stage: Stage, chosen: Iterable[int]) -> list[Any]:
    return [defined.axes[d] for d in chosen if stage.box[d].low is not stage.box[d].high]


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
