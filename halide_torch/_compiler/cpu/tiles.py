"""Cuts stages into tiles for the CPU's threads, and computes producers inside their readers'."""

import collections
import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..ir.costs import transfer
from ..ir.estimates import Interval, length
from ..ir.expr import Expr
from ..ir.footprints import Cuts, Region, elements
from ..ir.placement import Tile
from ..ir.program import Program
from ..rewrites.choices import Choices
from ..rewrites.setting import Setting
from .footprints import PlacedFootprints
from .placement import CpuPlacement

_ROWS, _COLUMNS = (None, 1, 4, 8, 16, 32, 64, 256), (None, 16, 64, 128, 256, 512, 4096)
_STEPS = (1, 16, 256)
_TASK, _ALLOCATION, _NEW_ROW = 1000, 2000, 256  # Fixed costs, the last in elements.
_TASKS_TO_SPARE, _USUAL_TASKS = 6, 128
_FRESH_PAGES, _OVERSIZE = 1 << 20, 200  # Elements, and the cost of each past the tensors' own.


class Group(NamedTuple):
    cost: float  # Less what its stages would cost on their own.
    guests: list[str]


class _Cut(NamedTuple):
    tile: Tile
    fused: bool
    steps: int | None = None

    def __str__(self) -> str:
        sizes = "x".join(str(size or "all") for size in reversed(self.tile))
        return sizes + " fused" * self.fused + f" by {self.steps} steps" * bool(self.steps)


class Tiler:
    def __init__(
        self, program: Program, placements: Mapping[str, CpuPlacement], setting: Setting
    ) -> None:
        self.placements = dict(placements)
        self.footprints = PlacedFootprints(program, self.placements, setting.estimates)
        self._stages, self._lanes = self.footprints.stages, setting.machine.lanes
        tensors = [*program.inputs, *(self._stages.keys() - program.stages.keys())]
        self.tensors = max(sum(map(self.footprints.size, tensors)), _FRESH_PAGES)
        self.alone = functools.cache(self._alone)

    def place(self, choices: Choices, taken: frozenset[str] = frozenset()) -> float:
        """Places all but the taken stages, and returns the cost beyond computing each alone."""
        sinks = {n: self.footprints.cuts_of(n) for n, p in self.placements.items() if p.shared}
        cost = 0.0
        if sinks:
            cost, guests = self.group(sinks)
            self._adopt(list(sinks)[-1], guests)
        for name in reversed(self._stages):
            placement = self.placements[name]
            if not (
                name in taken or placement.owner or placement.shared or self._stages[name].extern
            ):
                groups = self._groups(name)
                guests = min(groups.values(), key=lambda group: group.cost).guests
                whole = self.alone(name) + sum(map(self.alone, guests))
                costs = {cut: group.cost + whole for cut, group in groups.items()}
                cut = choices.pick(f"{name} tiles", costs)
                self.placements[name] = replace(placement, tile=cut.tile, steps=cut.steps)
                self._adopt(name, groups[cut].guests)
                cost += groups[cut].cost
        return cost

    def _adopt(self, owner: str, guests: list[str]) -> None:
        for guest in guests:
            self.placements[guest] = replace(self.placements[guest], owner=owner)

    def _groups(self, owner: str) -> dict[_Cut, Group]:
        """Changes one axis at a time, from rows and from whole slices."""
        stage, placement = self._stages[owner], self.placements[owner]
        update, groups = stage.update, {}
        free = update.pure if update else range(len(stage.box))
        along = placement.axis if placement.width > 1 else None
        sizes = {
            d: [
                size
                for size in (_COLUMNS if d == along else _ROWS)
                if not size or size < length(self.footprints.whole[owner][d])
                if not (size and d == along and size < placement.width * placement.phases)
            ]
            for d in free
            if d not in placement.written_out
        }
        # A scatter touches its buffer at random, so its tiles stay large and its steps are cut.
        stepped = update and update.combine and not any(value.data for value in stage.values)

        def cost(tile: Tile) -> float:
            cuts = {axis: size for axis, size in zip(stage.axes, tile, strict=True) if size}
            tried = [_Cut(tile, fused=False), _Cut(tile, fused=True)]
            if stepped and all(tile[d] == 1 or sizes[d] == [None] for d in sizes if d != along):
                tried += [_Cut(tile, True, steps) for steps in _STEPS]
            for cut in tried:
                if cut not in groups:
                    inner = {update.counters[-1]: cut.steps} if update and cut.steps else {}
                    groups[cut] = self.group({owner: cuts}, cut.fused, inner)
            if not groups[tried[1]].guests:
                groups[tried[1]] = Group(math.inf, [])
            return min(groups[cut].cost for cut in tried)

        rank = len(stage.box)
        starts = [
            tuple(1 if d >= whole and 1 in sizes.get(d, ()) else None for d in range(rank))
            for whole in range(rank + 1)
        ]
        # A scan needs all of one axis, and narrow tiles of the others.
        narrow = [min(filter(None, sizes.get(d, ())), default=None) for d in range(rank)]
        starts += [(*narrow[:d], None, *narrow[d + 1 :]) for d in range(rank)]
        best = min(starts, key=cost)
        for d in [*reversed(sizes), *sizes]:
            best = min(((*best[:d], size, *best[d + 1 :]) for size in sizes[d]), key=cost)
        return {cut: group for cut, group in groups.items() if group.cost < math.inf}

    def group(
        self, sinks: Mapping[str, Cuts], fused: bool = True, steps: Mapping[Expr, int] = {}
    ) -> Group:
        """The sinks have equally many tiles. `steps` cut a lone sink further, but only in turn."""
        prints, first = self.footprints, next(iter(sinks))
        tasks = prints.tiles(first, sinks[first])
        turns = tasks * prints.tiles(first, steps)
        # Of shared tiles, only the outermost loop is parallel.
        last = dict([*sinks[first].items()][-1:])
        at_once = prints.tiles(first, last) if len(sinks) > 1 else tasks
        read: dict[str, Region] = {}
        uses: dict[str, float] = collections.defaultdict(float)
        each, own, members = float(_TASK * len(sinks)), 0.0, {*sinks}
        alive: dict[str, float] = {}  # The guests' sizes.

        def compute(name: str, ranges: dict[Expr, Interval], points: float) -> float:
            prints.spread(name, ranges, read)
            for source, count in prints.reads[name].items():
                uses[source] += count * points
            region = prints.region(name, ranges)
            return points * self._work(name) * self._padded(name, region) / elements(region)

        for name, cuts in sinks.items():
            ranges = prints.middle(name, {**cuts, **steps})
            each += compute(name, ranges, elements(prints.whole[name]) / turns)
            region = prints.region(name, ranges)
            each += self._fetch(name, region, math.inf) * tasks / turns
            own += elements(region) * prints.words[name] * bool(self._stages[name].update)
        for name in reversed(self._stages) if fused else ():
            stage = self._stages[name]
            if name in sinks or name not in read or stage.extern or stage.pinned:
                continue
            if self.placements[name].shared or not prints.readers[name] <= members:
                continue
            ranges = prints.computed(name, read[name])
            region = prints.region(name, ranges)
            size = elements(region) * prints.words[name]
            inside = self._padded(name, region) * self._work(name) + size * transfer(size)
            reading = prints.size(name) * transfer(prints.size(name))
            if (
                inside * max(turns, _TASKS_TO_SPARE)
                <= self.alone(name) + reading + _ALLOCATION * turns
            ):
                members.add(name)
                each += compute(name, ranges, elements(region)) + _ALLOCATION
                alive[name] = size
        held = own + prints.peak(alive)
        each += 2 * sum(alive.values()) * transfer(held)
        for name, region in read.items():
            if name not in members:
                each += self._fetch(name, region, uses[name])
                # What is read again must still be at hand.
                size = elements(region) * prints.words[name]
                each += min(max(uses[name] - size, 0), size) * transfer(held + size)
        each += sum(map(self._oversize, sinks)) / turns
        cost = each * turns * (1 + _TASKS_TO_SPARE / at_once) - sum(map(self.alone, members))
        return Group(cost, [name for name in self._stages if name in members - sinks.keys()])

    def _alone(self, name: str) -> float:
        prints = self.footprints
        points, cost = elements(prints.whole[name]), float(_TASKS_TO_SPARE * _TASK + _ALLOCATION)
        for source, count in (*prints.reads[name].items(), (name, math.inf)):
            cost += self._fetch(source, prints.whole[source], count * points)
        cost += self._padded(name, prints.whole[name]) * self._work(name)
        return (cost + self._oversize(name)) * (1 + _TASKS_TO_SPARE / _USUAL_TASKS)

    def _oversize(self, name: str) -> float:
        """Memory should grow as the tensors do, so each reader may have to compute it again."""
        size, readers = self.footprints.size(name), len(self.footprints.readers[name])
        return size * max(_OVERSIZE, readers * self._work(name)) if size > self.tensors else 0

    def _fetch(self, name: str, region: Region, uses: float) -> float:
        """A gather touches what it reads, and not the whole of its range."""
        prints, run = self.footprints, 1.0
        for part, whole in zip(region, prints.whole[name], strict=True):
            run *= length(part)
            if part != whole:
                break
        fetched = elements(region) * prints.words[name] * (1 + _NEW_ROW / run)
        return min(fetched, uses + _NEW_ROW) * transfer(prints.size(name))

    def _work(self, name: str) -> float:
        return self.footprints.work[name] + 1

    def _padded(self, name: str, region: Region) -> float:
        """Its elements, with those that fill up the last vector of each row."""
        placement = self.placements[name]
        if not region:
            return 1
        row = length(region[placement.axis])
        # A masked vector takes longer, and so does the way into and out of a row.
        ends = 1.5 if row % placement.width else 0.25 * (row > placement.width > 1)
        return elements(region) / row * (math.ceil(row / placement.width) + ends) * placement.width
