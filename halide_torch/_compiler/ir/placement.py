"""What a schedule says of each stage on any device. Each device's own type adds to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from .program import Program

Tile: TypeAlias = tuple[int | None, ...]  # None is the whole axis.


@dataclass(frozen=True, kw_only=True)
class Placement:
    # A stage is computed whole, in parallel tiles; or else as needed for each tile of its `owner`.
    tile: Tile = ()
    owner: str | None = None
    width: int = 1  # The points computed at once; 1 for none.
    # Whether its short loops are written out. Gathers would make that slow to compile.
    unrolled: bool = True

    @property
    def masks_its_tail(self) -> bool:
        """Whether a row's last, partial vector still runs as a vector."""
        return True


Placed = TypeVar("Placed", bound=Placement, covariant=True)


@dataclass(frozen=True)
class Schedule(Generic[Placed]):
    """`program` has the stages that get a buffer; the others are part of their readers."""

    program: Program
    placements: Mapping[str, Placed]
