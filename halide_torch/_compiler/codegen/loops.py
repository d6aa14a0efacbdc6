"""What the CPU and GPU schedules share."""

from collections.abc import Sequence
from typing import Any

import halide as hl

# The only tail that suits every size. Overlapping ones would also apply an in-place call twice.
GUARD = hl.TailStrategy.GuardWithIf


def fuse(handle: Any, variables: Sequence[Any], into: Any) -> Any:
    """Returns the one loop that is left."""
    fused = variables[0]
    for variable in variables[1:]:
        handle.fuse(fused, variable, into)
        fused = into
    return fused


def fuse_points(handle: Any, variables: Sequence[Any], into: Any) -> Any:
    """As `fuse`, for a GPU thread per point.

    Without the unit loops, Halide loses track of a thread being one point, and moves its sums
    from registers to a buffer with a whole row for every thread.
    """
    units = [hl.Var() for _ in variables]
    for variable, unit in zip(variables, units, strict=True):
        handle.split(variable, variable, unit, 1, GUARD)
    return fuse(handle.reorder(*units, *variables), variables, into)
