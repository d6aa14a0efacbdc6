"""How a stage runs on a GPU. A tile is a block, and `width` is one thread's share of a row."""

from dataclasses import dataclass
from typing import TypeAlias

from ..ir.placement import Placement, Schedule


@dataclass(frozen=True, kw_only=True)
class GpuPlacement(Placement):
    atomic: bool = False  # Its update's steps run in parallel.


GpuSchedule: TypeAlias = Schedule[GpuPlacement]
