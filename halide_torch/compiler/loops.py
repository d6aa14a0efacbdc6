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
