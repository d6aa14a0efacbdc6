"""A GPU's schedule: the kernels to launch, and how each shares its points among its threads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from ..ir.expr import INDEX, TRUE, Expr, const, node, transform, walk
from ..ir.folds import Fold
from ..ir.intervals import Span
from ..ir.program import Box, Values
from ..ir.routines import Allocate, Loop, steps_of

WARP, BLOCK = 32, 256
THREAD_NUMBER, BLOCK_NUMBER = (node(name, INDEX) for name in ("thread", "block"))
SHARED_BYTES = 47 * 1024  # Every GPU gives a block 48 KiB unasked, and teams need a little.
# What a Fold of stores has in place of an operation: its steps may run on a team's threads, or on
# one thread in any order, or must run in order.
SPREAD, EACH, IN_ORDER = "spread", "each", "in order"

Key: TypeAlias = tuple[str, int]  # The detail of a load.


class Buffer(NamedTuple):
    name: str
    type: str  # In memory.
    box: Box
    role: str = "scratch"  # Or "input", which has strides of its own, "output" or "shared".
    capacity: Expr | None = None  # If each block has its own, the elements set aside for that.


def store(place: Expr, value: Expr, where: Expr = TRUE, combine: str | None = None) -> Expr:
    """`place` is a load. With `combine`, the store is atomic."""
    return node(
        "store",
        "handle",
        (node("place", "handle", place.args, place.detail), value, where),
        combine,
    )


def repeated(
    stores: Iterable[Expr], loops: Mapping[Expr, Span], how: str, where: Expr = TRUE
) -> Values:
    stores = tuple(stores)
    if not loops:
        return stores
    return (Fold(dict(loops), (const(0),) * len(stores), stores, where, how).expr(),)


@dataclass(frozen=True)
class Phase:
    """A team of threads takes each tile of the grid. A fold that all of them need, they share."""

    grid: Mapping[Expr, Span]  # Innermost first.
    writes: Values  # Stores, and folds of stores.
    label: str
    tile: Mapping[Expr, int] = field(default_factory=dict)  # The points in a thread's registers.
    team: int = 1
    vector: int = 1  # The consecutive steps of a shared fold that each thread takes.

    def accesses(self, op: str) -> list[Expr]:
        return [e for e in walk(self.writes) if e.op == op]

    def with_keys(self, keys: Mapping[Key, Key]) -> "Phase":
        def change(e: Expr) -> Expr:
            moved = e.op in ("load", "place") and e.detail in keys
            return node(e.op, e.type, e.args, keys[e.detail]) if moved else e

        return replace(self, writes=tuple(transform(write, change) for write in self.writes))


@dataclass(frozen=True)
class Kernel:
    """With `blocks`, each runs the whole body, with barriers between its phases.

    Otherwise the body is one phase, which takes as many blocks as its tiles need.
    """

    body: Sequence["Phase | Loop[Phase]"]
    blocks: Mapping[Expr, Expr] | None = None  # Scalars that count from 0, and their counts.
    leaves: Mapping[Expr, Expr] = field(default_factory=dict)  # That follow from those.

    @property
    def phases(self) -> list[Phase]:
        return list(steps_of(self.body))

    @property
    def threads(self) -> int:
        if self.blocks is not None:
            return BLOCK
        team = self.phases[0].team
        return team if team > WARP else BLOCK // 2

    def keys(self) -> set[Key]:
        return {e.detail for p in self.phases for op in ("load", "place") for e in p.accesses(op)}


@dataclass(frozen=True)
class GpuSchedule:
    routine: Sequence["Kernel | Allocate | Loop[Kernel]"]
    buffers: Mapping[Key, Buffer]

    @property
    def kernels(self) -> list[Kernel]:
        return list(steps_of(self.routine))

    @property
    def is_repeatable(self) -> bool:
        """Only a sum of floats depends on the order of its atomics."""
        stores = (e for k in self.kernels for p in k.phases for e in p.accesses("store"))
        return not any(e.detail == "add" and "float" in e.args[1].type for e in stores)
