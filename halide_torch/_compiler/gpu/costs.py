"""Estimates a phase's time on an H200, for any tile and team. The unit is one cycle."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import BOUNDARIES, INDEX, Expr, bits, is_float, walk
from ..ir.folds import Fold, limited_by_data
from ..ir.intervals import Span
from ..ir.program import Values
from ..ir.simplify import linear
from ..ir.strides import CLAMPS, stride
from .addresses import dense_axis, widest_vector
from .kernels import SPREAD, WARP, Buffer, Key, Phase
from .routes import Route, route, summary

_PROCESSORS, _ISSUED, _RESIDENT_THREADS, _REGISTERS = 132, 4, 1536, 1 << 16
_FROM_MEMORY, _FROM_L2, _ATOMIC_SECTORS = 2400, 3300, 64  # Bytes, and sectors, in a cycle.
LAUNCH, _WAIT, _WAIT_FOR_SHARED = 2700, 400, 30
_LINE, _SECTOR, _FAR = 128, 32, 1 << 20 | 37  # Bytes, and a stride for indices that follow no rule.
_MOST_REGISTERS, _MOST_CODE = 140, 6000
_STEPS_FROM_DATA = 32  # A guess.

_FREE = {"const", "var", "size", "scalar", "result", "state", "promise", "detach", "guard"}
_FREE |= {"hidden", "current", "term", "all", "place", "loop"}
_WORK = {
    **{
        "mul": 0.4,
        "product": 1,
        "add": 0.7,
        "sub": 0.7,
        "load": 1.5,
        "store": 1.5,
        "max": 2,
        "min": 2,
    },
    **dict.fromkeys(("torch_max", "torch_min", "scale", "meet"), 2),
    **dict.fromkeys(("div", "mod", "sqrt", "exp", "torch_exp", "fast_exp"), 12),
    **dict.fromkeys(("log", "torch_log", "sigmoid", "tanh", "erf", "log1p", "expm1"), 26),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "atan", "atan2", "asin", "acos"), 50),
    **dict.fromkeys(("wrap", "mirror", "mirror_interior"), 8),
    "prefix": 12,
}


def _work(e: Expr) -> float:
    if e.op in _FREE or not (e.variables or e.data):
        return 0
    if e.type == INDEX and e.op in ("add", "sub", "mul", "div", "mod"):
        return 0.3 if e.op != "div" or e.args[1].op == "const" else 20
    return _WORK.get(e.op, 1) * (2 if is_float(e.type) and bits(e.type) == 64 else 1)


class Shape(NamedTuple):
    tile: tuple[int, ...]  # For each variable of the grid.
    team: int = 1
    vector: int = 1


@dataclass
class Tally:
    """For one thread, or for its warp."""

    instructions: float = 0
    wavefronts: float = 0  # Lines of the L1 cache, or turns at shared memory.
    atomics: float = 0  # Sectors.
    waits: float = 0
    registers: float = 24
    code: float = 0

    @property
    def fits(self) -> bool:
        return self.registers <= _MOST_REGISTERS and self.code <= _MOST_CODE

    def add(self, other: "Tally", times: float) -> None:
        for name in ("instructions", "wavefronts", "atomics", "waits"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.registers = max(self.registers, other.registers)


def cycles(
    tally: Tally, threads: float, block: int, memory: float, l2: float, shared: float = 0
) -> float:
    """Of a launch. `memory` and `l2` are all the bytes that it takes from each."""
    blocks, warps = math.ceil(threads / block), math.ceil(threads / WARP)
    busy = min(blocks, _PROCESSORS)
    resident = min(_RESIDENT_THREADS, _REGISTERS / tally.registers, block * 228e3 / (shared + 1024))
    waves = math.ceil(blocks / (_PROCESSORS * max(resident // block, 1)))
    times = (
        warps * tally.instructions / _ISSUED / busy,
        warps * tally.wavefronts / busy,
        warps * tally.atomics / _ATOMIC_SECTORS,
        memory / _FROM_MEMORY,
        l2 / _FROM_L2,
        waves * (2 * tally.instructions + _WAIT * tally.waits),
    )
    return LAUNCH + 0.85 * max(times) + 0.15 * sum(times)  # They overlap, but never wholly.


_Around = tuple[Expr, ...]  # Folds, the outermost first.


@dataclass
class _Reads:
    """Accesses to one buffer, whose indices differ by constants."""

    buffer: Buffer
    around: _Around
    kind: str  # "load", "store" or "atomic".
    strides: list[dict[Expr, float | None]]  # For each axis.
    hidden: frozenset[Expr]  # Variables within a clamp that is only part of an index.
    offsets: set[tuple[int, ...]] = field(default_factory=set)

    @functools.cached_property
    def variables(self) -> set[Expr]:
        return {variable for axis in self.strides for variable in axis}

    @functools.cached_property
    def spreads(self) -> list[int]:
        return [max(each) - min(each) for each in zip(*self.offsets, strict=True)]

    def lengths(self, extents: Mapping[Expr, float]) -> list[float]:
        """Of the box that they reach, when the variables take so many consecutive values."""
        found = []
        for spread, axis in zip(self.spreads, self.strides, strict=True):
            moves = (
                (_FAR if s is None else abs(s)) * (extents.get(v, 1) - 1) for v, s in axis.items()
            )
            found.append(math.ceil(1 + spread + sum(moves)))
        return list(map(float, found))

    def elements(self, extents: Mapping[Expr, float]) -> float:
        apart = len(self.offsets) * math.prod(extents.get(v, 1) for v in self.variables)
        return min(apart, math.prod(self.lengths(extents)))

    def expressions(self, extents: Mapping[Expr, float]) -> float:
        """Reads become one only if their indices are equal as they are written."""
        copies = math.prod(extents.get(v, 1) for v in self.hidden)
        return copies * self.elements({**extents, **dict.fromkeys(self.hidden, 1)})


class Workload:
    def __init__(self, phase: Phase, buffers: Mapping[Key, Buffer], estimates: Estimates) -> None:
        self.phase, self._buffers, self._sizes = phase, buffers, estimates
        self.extents = {v: estimates.extent(span) for v, span in phase.grid.items()}
        self._work: dict[tuple[frozenset[Expr], _Around], float] = collections.defaultdict(float)
        self._reads: dict[object, _Reads] = {}
        self.folds: list[tuple[Expr, _Around]] = []
        self._seen: set[object] = set()
        self._visit(phase.writes, ())

    def _visit(self, roots: Values, around: _Around) -> None:
        for e in walk(roots, lambda e: () if e.op == "fold" else e.args):
            inside = around
            while inside and e.variables.isdisjoint(_loops(inside[-1])):
                inside = inside[:-1]
            if (e, steps := frozenset(f.args[: f.detail[0]] for f in inside)) in self._seen:
                continue
            self._seen.add((e, steps))
            if e.op == "fold":
                fold = Fold.of(e)
                self.folds.append((e, inside))
                self._visit(fold.initial, inside)
                self._visit((*fold.values, fold.where), (*inside, e))
                self._work[e.variables | {*fold.loops}, (*inside, e)] += 0.6 * len(fold.values)
            elif e.op in ("load", "store"):
                self._note(e, inside, steps)
            elif work := _work(e):
                self._work[e.variables, inside] += work

    def _note(self, e: Expr, around: _Around, steps: object) -> None:
        access = e if e.op == "load" else e.args[0]
        kind = "atomic" if e.op == "store" and e.detail else e.op
        index = [linear(i.args[0] if i.op in BOUNDARIES and not i.data else i) for i in access.args]
        key = access.detail, kind, steps, tuple(frozenset(i.terms.items()) for i in index)
        if key not in self._reads:
            strides = [
                {v: None if i.data else stride(i, v) for v in i.variables} for i in access.args
            ]
            atoms = (atom for i in index for atom in i.terms if atom.op in CLAMPS)
            hidden = frozenset[Expr]().union(*(atom.variables for atom in atoms))
            self._reads[key] = _Reads(self._buffers[access.detail], around, kind, strides, hidden)
        self._reads[key].offsets.add(tuple(i.offset for i in index))

    def tiles(self, shape: Shape) -> float:
        pairs = zip(self.extents.values(), shape.tile, strict=True)
        return math.prod(math.ceil(extent / count) for extent, count in pairs)

    def _routes(self, shape: Shape) -> dict[Expr, Route]:
        routes: dict[Expr, Route] = {}
        for e, around in self.folds:
            varies = any(e.variables & {*routes[outer].shared} for outer in around)
            team = 1 if varies and not summary(e).column else shape.team
            routes[e] = route(e, team, shape.vector, self._sizes)
        return routes

    def _unrolled(self, around: _Around, routes: Mapping[Expr, Route]) -> dict[Expr, float]:
        return {c: n for e in around for c, n in routes[e].together.items()}

    def _trips(self, e: Expr, way: Route, team: int) -> tuple[float, float]:
        """Through the steps that are written out at once; and how many of those are in the code."""
        steps = {c: self._sizes.extent(s) / way.together.get(c, 1) for c, s in _loops(e).items()}
        uneven = limited_by_data(Fold.of(e).where)
        steps |= {c: min(steps[c], _STEPS_FROM_DATA) for c in uneven if c in steps}
        shared = math.ceil(
            math.prod(steps.pop(c) for c in way.shared) / (team if way.shared else 1)
        )
        return shared * math.prod(steps.values()), way.turns or 1

    def tally(self, shape: Shape) -> Tally:
        routes, tally = self._routes(shape), Tally(instructions=8 + 5 * len(shape.tile), waits=1)
        tile = dict(zip(self.extents, map(float, shape.tile), strict=True))
        trips = {e: self._trips(e, way, shape.team) for e, way in routes.items()}

        def repeats(around: _Around) -> tuple[float, float]:
            return math.prod(trips[e][0] for e in around), math.prod(trips[e][1] for e in around)

        for (variables, around), work in self._work.items():
            extents = tile | self._unrolled(around, routes)
            work *= math.prod(extents.get(v, 1) for v in variables)
            tally.instructions += work * repeats(around)[0]
            tally.code += work * repeats(around)[1]
        held: dict[_Around, float] = collections.defaultdict(float)
        for reads in self._reads.values():
            extents = tile | self._unrolled(reads.around, routes)
            elements, (times, copies) = reads.expressions(extents), repeats(reads.around)
            width = self._width(reads, extents, {**self.extents, **self._counts(reads.around)})
            requests = elements / width
            lines, sectors = self._touched(reads, self._lanes(reads.around, routes, shape), width)
            tally.instructions += (3 if reads.buffer.role == "input" else 2) * requests * times
            tally.code += requests * copies
            tally.wavefronts += requests * times * lines
            tally.atomics += requests * times * sectors * (reads.kind == "atomic")
            held[reads.around] += elements * copies * (reads.kind == "load")
        loops = set()
        for e, around in self.folds:
            extents, fold = tile | self._unrolled(around, routes), Fold.of(e)
            sums = math.prod(extents.get(v, 1) for v in e.variables) * repeats(around)[1]
            sums *= sum(bits(v.type) / 32 for v in fold.values if v.type != "handle")
            tally.registers += sums
            if routes[e].shared and fold.combine != SPREAD:
                steps = 5 * math.log2(min(shape.team, WARP)) + shape.team // WARP * 2
                tally.instructions += steps * sums * repeats(around)[0] / repeats(around)[1]
            if trips[e][0] > trips[e][1] and (key := (e.args[: e.detail[0]], around)) not in loops:
                loops.add(key)
                times = repeats((*around, e))[0] / repeats((*around, e))[1]
                tally.instructions += 2 * times
                tally.waits += times / (1 if summary(e).nodes * max(sums, 1) > 60 else 3)
        if all(r.buffer.role == "shared" for r in self._reads.values() if r.kind == "load"):
            tally.waits *= _WAIT_FOR_SHARED / _WAIT
        tally.registers += 0 if self.folds else math.prod(shape.tile)
        tally.registers += 0.6 * max(held.values(), default=0)
        return tally

    def _counts(self, around: _Around) -> dict[Expr, float]:
        return {c: self._sizes.extent(span) for e in around for c, span in _loops(e).items()}

    def _width(
        self, reads: _Reads, extents: Mapping[Expr, float], whole: Mapping[Expr, float]
    ) -> int:
        d = dense_axis(reads.buffer)
        if d is None or reads.kind == "atomic":
            return 1
        width = widest_vector(reads.buffer)
        for variable, step in reads.strides[d].items():
            count = extents.get(variable, 1)
            is_whole = count >= whole.get(variable, math.inf)
            if step is None or (not is_whole and (step * count) % 1):
                return 1
            width = width if is_whole else math.gcd(width, int(step * count))
        while width > 1 and reads.lengths(extents)[d] < width:
            width //= 2
        return width

    def _lanes(
        self, around: _Around, routes: Mapping[Expr, Route], shape: Shape
    ) -> list[tuple[Expr | None, int, float]]:
        """The variables that differ across a warp: how many values each has, and how far apart."""
        found: list[tuple[Expr | None, int, float]] = [(None, shape.team, 0)]
        for e in (e for e in around if routes[e].shared):
            found, room = [], shape.team
            for counter in routes[e].shared:
                step = routes[e].together.get(counter, 1)
                count = min(math.ceil(self._sizes.extent(_loops(e)[counter]) / step), room)
                found.append((counter, count, step))
                room = max(room // count, 1)
            found.append((None, room, 0))
        pairs = zip(self.extents.items(), shape.tile, strict=True)
        return found + [(v, math.ceil(extent / count), count) for (v, extent), count in pairs]

    def _touched(
        self, reads: _Reads, lanes: Iterable[tuple[Expr | None, int, float]], width: int
    ) -> tuple[float, float]:
        """The wavefronts and the sectors of one request."""
        pitches = [max(bits(reads.buffer.type) // 8, 1.0)]
        for span in reads.buffer.box:
            pitches.append(pitches[-1] * self._sizes.extent(span))
        addresses = [0.0]
        for variable, count, step in lanes:
            if len(addresses) >= WARP:
                break
            moves = (axis.get(variable, 0) if variable else 0 for axis in reads.strides)
            gap = step * sum(
                p * (_FAR if s is None else s) for p, s in zip(pitches, moves, strict=False)
            )
            addresses = [a + k * gap for k in range(min(count, WARP)) for a in addresses][:WARP]
        if reads.buffer.role == "shared":
            words = {int(a + k * pitches[0]) // 4 for a in addresses for k in range(width)}
            return max(collections.Counter(word % WARP for word in words).values()), 0
        sectors = len({a // _SECTOR for a in addresses}) * len(addresses) / len(set(addresses))
        return len({a // _LINE for a in addresses}), sectors

    def _bytes(self, extents: Mapping[Expr, float]) -> float:
        """That it moves to and from global memory, over so much of the grid."""
        found: dict[object, float] = collections.defaultdict(float)
        for reads in (r for r in self._reads.values() if r.buffer.role != "shared"):
            loops = self._counts(reads.around)
            elements = min(
                reads.elements({**extents, **loops}), self._sizes.points(reads.buffer.box)
            )
            key = reads.buffer.name, reads.kind
            found[key] = max(found[key], max(elements * bits(reads.buffer.type) / 8, _SECTOR))
        return sum(found.values())

    @functools.cached_property
    def memory(self) -> float:
        return self._bytes(self.extents)

    def buffers(self) -> Iterator[tuple[Buffer, str]]:
        return ((reads.buffer, reads.kind) for reads in self._reads.values())

    def cycles(self, shape: Shape, block: int) -> float:
        """As a launch of its own."""
        tally, teams, extents = self.tally(shape), block / shape.team, {}
        for (variable, extent), count in zip(self.extents.items(), shape.tile, strict=True):
            extents[variable] = min(max(teams, 1) * count, extent)
            teams /= math.ceil(extent / count)
        threads = self.tiles(shape) * shape.team
        l2 = self._bytes(extents) * math.ceil(threads / block)
        return cycles(tally, threads, block, self.memory, l2) * (
            1 if tally.fits else 1 + tally.code + tally.registers
        )


@functools.lru_cache(1 << 12)
def _loops(e: Expr) -> dict[Expr, Span]:
    return Fold.of(e).loops
