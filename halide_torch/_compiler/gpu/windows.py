"""Computes a stencil's producers for each block of it, in shared memory."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..ir.estimates import Estimates
from ..ir.expr import INDEX, Expr, bits, node, transform, walk
from ..ir.intervals import Analysis, Span, first
from ..ir.program import Box
from ..ir.simplify import simplify, substitute
from ..rewrites.setting import Setting
from ..rewrites.sums import quotient_up
from .costs import Shape, Tally, Workload, cycles
from .folding import only_where
from .fusion import Unit
from .groups import prefixes_in
from .kernels import BLOCK, SHARED_BYTES, Buffer, Kernel, Key, Phase
from .shapes import priced_shapes, shaped

_TILES = ((32, 32), (64, 16), (64, 32), (32, 16), (128, 8), (1024, 1))
_SHORT_AXES = 32  # Points that lead a grid, and stay whole.
_BARRIER = 30
_WORTH_THE_SEARCH = 1 << 14  # Points.


@dataclass(frozen=True)
class Blocked:
    kernel: Kernel
    buffers: dict[Key, Buffer]  # In shared memory.
    guests: tuple[Unit, ...]
    cost: float  # Less what the guests would cost on their own.


def is_plain(unit: Unit) -> bool:
    """Whether all its stages have the grid for their box."""
    members = unit.group.members.values() if unit.group else []
    return bool(members) and all(
        len(m.axes) == len(m.stage.box) and not prefixes_in(m.stage) for m in members
    )


def in_blocks(
    owner: Unit,
    units: Sequence[Unit],
    outputs: frozenset[str],
    buffers: Mapping[Key, Buffer],
    setting: Setting,
) -> Blocked | None:
    """`units` are all that have no kernel yet, and those that read any of them."""
    sizes, grid = setting.estimates, owner.phases[0][0].grid
    if not is_plain(owner) or sizes.points(grid.values()) < _WORTH_THE_SEARCH:
        return None
    options: dict[str, Blocked | None] = {"none": None}
    for tile in dict.fromkeys(_tiles(tuple(grid.values()), sizes)):
        block, found = _Block(owner, tile, buffers, sizes), []
        for unit in reversed(units[: units.index(owner)]):
            readers = [other for other in units if other.reads & unit.writes]
            is_private = readers and all(reader in block.units for reader in readers)
            if is_private and is_plain(unit) and not unit.writes & outputs and block.admit(unit):
                found.append(block.finished())
        if found:
            options["x".join(map(str, tile[::-1]))] = min(found, key=lambda each: each.cost)
    costs = {text: each.cost if each else owner.cost for text, each in options.items()}
    whole = max(-min(costs.values()), 0) + owner.cost
    return options[
        setting.choices.pick(f"{owner.name} blocks", {t: c + whole for t, c in costs.items()})
    ]


def _tiles(box: Box, sizes: Estimates) -> Iterator[tuple[int, ...]]:
    most = [max(sizes.most(span), 1) for span in box]
    short = max(d for d in range(len(box) + 1) if math.prod(most[:d]) <= _SHORT_AXES)
    for width, height in _TILES:
        wanted = [
            *most[:short],
            max(width // 2 ** round(math.log2(math.prod(most[:short])) / 2), 1),
            height,
        ]
        wanted[-1] = max(min(height, 2048 // math.prod(wanted[:-1])), 1)
        yield tuple(int(min(n, m)) for n, m in zip([*wanted, *[1] * len(box)], most, strict=False))


class _Block:
    def __init__(
        self, owner: Unit, tile: tuple[int, ...], buffers: Mapping[Key, Buffer], sizes: Estimates
    ) -> None:
        self._sizes, self._buffers, self.units = sizes, dict(buffers), [owner]
        self._shared: dict[Key, Buffer] = {}
        self._starts: dict[Key, tuple[Expr, ...]] = {}
        phase = owner.phases[0][0]
        self._counts = {
            node("scalar", INDEX, detail=f"block{d}"): quotient_up(span.extent, n)
            for d, (span, n) in enumerate(zip(phase.grid.values(), tile, strict=True))
        }
        starts = [
            simplify(span.low + place * (n if sizes.most(span) > n else 0))
            for span, place, n in zip(phase.grid.values(), self._counts, tile, strict=True)
        ]
        local = _in_window(phase, starts, tile)
        for (variable, span), start, n in zip(phase.grid.items(), starts, tile, strict=True):
            if not sizes.divides(n, span):
                inside = simplify(start + variable <= span.high)
                local = replace(
                    local, writes=tuple(only_where(write, inside) for write in local.writes)
                )
        self._phases = [local]

    def admit(self, unit: Unit) -> bool:
        """Unless what the block needs of it has no fixed size, or does not fit."""
        assert unit.group
        phase, spans = unit.phases[0][0], collections.defaultdict(list)
        for reader in self._phases:
            loops = {e.args[0]: Span(*e.args[1:]) for e in walk(reader.writes) if e.op == "loop"}
            if len(loops) < len({e for e in walk(reader.writes) if e.op == "loop"}):
                plain = Analysis({})
                for e in (e for e in walk(reader.writes) if e.op == "loop"):
                    loops[e.args[0]] = plain.union(loops[e.args[0]], Span(*e.args[1:]))
            analysis = Analysis({**reader.grid, **loops})
            for read in (e for e in reader.accesses("load") if e.detail[0] in unit.writes):
                for g, d in enumerate(unit.group.members[read.detail[0]].axes):
                    spans[g].append(analysis.span(read.args[d]))
        window = [Analysis({}).union(*spans[g]) for g in range(len(phase.grid))]
        shape = [self._sizes.most(span) for span in window]
        if not window or not all(0 < n < math.inf for n in shape):
            return False
        starts, shared = [span.low for span in window], dict(self._shared)
        for place in phase.accesses("place"):
            order = sorted(
                range(len(shape)), key=unit.group.members[place.detail[0]].axes.__getitem__
            )
            lengths = [int(shape[g]) for g in order]
            lengths[0] += -lengths[0] % 4 * (lengths[0] > 4)  # For vectors.
            buffer = self._buffers[place.detail]
            shared[place.detail] = buffer._replace(box=tuple(map(first, lengths)), role="shared")
            self._starts[place.detail] = tuple(starts[g] for g in order)
        if self._bytes(shared) > SHARED_BYTES:
            return False
        self._shared = shared
        self._phases.append(_in_window(phase, starts, tuple(map(int, shape))))
        self.units.append(unit)
        return True

    def _bytes(self, shared: Mapping[Key, Buffer]) -> float:
        return sum(
            self._sizes.points(b.box) * max(bits(b.type) // 8, 1) + 16 for b in shared.values()
        )

    def finished(self) -> Blocked:
        buffers, sizes, total = {**self._buffers, **self._shared}, self._sizes, Tally()

        def in_shared_memory(e: Expr) -> Expr:
            if e.op in ("load", "place") and e.detail in self._shared:
                return e.with_args(
                    i - s for i, s in zip(e.args, self._starts[e.detail], strict=True)
                )
            return e

        phases, moved, touched = [], 0.0, dict[tuple[str, str], Buffer]()
        for phase in reversed(self._phases):
            writes = tuple(simplify(transform(write, in_shared_memory)) for write in phase.writes)
            work = Workload(replace(phase, writes=writes), buffers, sizes)
            phase, tally = in_a_block(work, sizes, (1,))
            phases.append(phase)
            total.add(tally, 1)
            moved += work.memory
            touched |= {(b.name, kind): b for b, kind in work.buffers() if b.role != "shared"}
        blocks = sizes.points(map(first, self._counts.values()))
        memory = sum(sizes.points(b.box) * bits(b.type) / 8 for b in touched.values())
        cost = cycles(
            total, blocks * BLOCK, BLOCK, memory, blocks * moved, self._bytes(self._shared)
        )
        guests = tuple(self.units[1:])
        return Blocked(
            Kernel(phases, self._counts),
            dict(self._shared),
            guests,
            cost - sum(u.cost for u in guests),
        )


def in_a_block(work: Workload, sizes: Estimates, teams: tuple[int, ...]) -> tuple[Phase, Tally]:
    """Its best shape when one block takes all its tiles in turns, and a thread's work then."""

    def tally(shape: Shape) -> Tally:
        total, each = Tally(instructions=_BARRIER), work.tally(shape)
        total.add(each, math.ceil(work.tiles(shape) * shape.team / BLOCK))
        total.code = each.code
        return total

    def price(shape: Shape) -> float:
        total = tally(shape)
        return (total.instructions + 2 * total.wavefronts + 10 * total.waits) * (
            1 if total.fits else total.code
        )

    prices = priced_shapes(work, sizes, price, teams)
    best = min(prices, key=prices.__getitem__)
    return shaped(work.phase, best), tally(best)


def _in_window(phase: Phase, starts: Sequence[Expr], shape: tuple[int, ...]) -> Phase:
    point = {v: v + start for v, start in zip(phase.grid, starts, strict=True)}
    grid = dict(zip(phase.grid, map(first, shape), strict=True))
    return replace(
        phase, grid=grid, writes=tuple(substitute(write, point) for write in phase.writes)
    )
