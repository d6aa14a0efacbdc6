"""How a stage runs on the CPU."""

from dataclasses import dataclass
from typing import TypeAlias

from ..ir.placement import Placement, Schedule


@dataclass(frozen=True, kw_only=True)
class CpuPlacement(Placement):
    axis: int = 0  # The one that vectors run along.
    phases: int = 1  # So many vectors take turns along a row.
    written_out: tuple[int, ...] = ()  # Short axes, each of whose points has its own code.
    dense: int = 0  # The axis that is innermost in memory.
    # The axes, in order, whose tiles it shares with the other stages that have any.
    shared: tuple[int, ...] = ()
    steps: int | None = None  # A scatter's guests are computed for so many of its outermost steps.
    innermost: int | None = None  # An axis whose loop lies inside that along the vectors.
    skewed: bool = False  # Its rows are padded, so that a column lies in many sets of a cache.
    scalar_tail: bool = False  # A row's last, partial vector runs point by point.

    @property
    def masks_its_tail(self) -> bool:
        return not self.scalar_tail


ON_SCALARS = CpuPlacement(unrolled=False)  # Whole, and on one thread.
CpuSchedule: TypeAlias = Schedule[CpuPlacement]
