"""Cuts stages into tiles for the CPU's threads, and computes producers inside their readers'."""

import collections
import math
from dataclasses import replace
from typing import TypeAlias

from ..ir.estimates import Estimates, Interval, length
from ..ir.expr import Expr
from ..ir.folds import all_ranges
from ..ir.program import Program
from .costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY, evaluations, transfer, work
from .plan import Placement, Stages

_Tile: TypeAlias = tuple[int | None, ...]
_Region: TypeAlias = tuple[Interval, ...]

_ROWS, _COLUMNS = (None, 1, 8, 32, 256), (None, 64, 256, 4096)
_TASK, _ALLOCATION, _NEW_ROW = 1000, 3000, 32  # Fixed costs, the last in elements.
_TASKS_TO_SPARE = 6


def _elements(region: _Region) -> float:
    return math.prod(map(length, region))


class Tiler:
    def __init__(
        self,
        program: Program,
        stages: Stages,
        placements: dict[str, Placement],
        estimates: Estimates,
    ) -> None:
        self._stages, self._placements, self._estimates = stages, dict(placements), estimates
        boxes = {name: source.box for name, source in program.inputs.items()}
        boxes |= {name: stage.box for name, stage in stages.items()}
        self._whole = {name: tuple(map(estimates.range, box)) for name, box in boxes.items()}
        self._readers: dict[str, set[str]] = collections.defaultdict(set)
        self._loads: dict[str, list[Expr]] = {}
        self._loops: dict[str, dict[Expr, Interval]] = {}
        self._work: dict[str, float] = {}
        for name, stage in stages.items():
            self._loads[name] = stage.loads()
            self._loops[name] = {v: estimates.range(span) for v, span in all_ranges(stage).items()}
            total = sum(work(e) * count for e, count in evaluations(stage, estimates))
            self._work[name] = total / estimates.points(stage.box)
            for load in self._loads[name]:
                self._readers[load.detail[0]].add(name)

    def placements(self) -> dict[str, Placement]:
        for name in reversed(self._stages):
            if self._placements[name].host is None and not self._stages[name].extern:
                tile = self._best_tile(name)
                self._placements[name] = replace(self._placements[name], tile=tile)
                for guest in self._group(name, tile)[1]:
                    self._placements[guest] = replace(self._placements[guest], host=name)
        return self._placements

    def _best_tile(self, host: str) -> _Tile:
        """Changes one axis at a time, from rows and from whole slices."""
        stage, placement = self._stages[host], self._placements[host]
        free = stage.update.pure if stage.update else range(len(stage.box))
        choices = {
            d: _COLUMNS if d == placement.axis and placement.width > 1 else _ROWS for d in free
        }
        costs: dict[_Tile, float] = {}

        def cost(tile: _Tile) -> float:
            if tile not in costs:
                costs[tile] = self._group(host, tile)[0]
            return costs[tile]

        rank = len(stage.box)
        starts = [
            tuple(1 if d >= whole and 1 in choices.get(d, ()) else None for d in range(rank))
            for whole in range(rank + 1)
        ]
        tile = min(starts, key=cost)
        for d in [*reversed(choices), *choices]:
            tile = min(((*tile[:d], size, *tile[d + 1 :]) for size in choices[d]), key=cost)
        return tile

    def _group(self, host: str, tile: _Tile) -> tuple[float, list[str]]:
        """The producers that are worth computing for each tile; and the cost, less their own."""
        regions, tasks = {}, 1.0
        middle = []
        for (low, high), wanted in zip(self._whole[host], tile, strict=True):
            extent = high - low + 1
            size = min(wanted or extent, extent)
            tasks *= extent / size
            start = low + (extent - size) // 2 // size * size
            middle.append((start, start + size - 1))
        regions[host] = tuple(middle)
        self._spread(host, regions)
        members, saved = [host], 0.0
        each = _TASK + _elements(regions[host]) * self._work[host]
        held = _elements(regions[host])
        for name in reversed(self._stages):
            stage = self._stages[name]
            if name == host or name not in regions or stage.extern or stage.pinned:
                continue
            if not self._readers[name] <= set(members):
                continue
            region, whole = regions[name], self._whole[name]
            if stage.update:  # It runs all its steps, however little of it is read.
                pairs = enumerate(zip(region, whole, strict=True))
                region = tuple(
                    part if d in stage.update.pure else all_ for d, (part, all_) in pairs
                )
            elements, points = self._padded(name, region), _elements(whole)
            inside = elements * (self._work[name] + transfer(elements)) + _ALLOCATION
            apart = points * (self._work[name] + 2 * transfer(points)) + _ALLOCATION
            if inside * max(tasks, _TASKS_TO_SPARE) <= apart:
                members.append(name)
                regions[name] = region
                self._spread(name, regions)
                each, saved, held = each + inside, saved + apart, held + elements
        crowding = min(held / CACHED_ELEMENTS, THROUGH_MEMORY / THROUGH_CACHE)
        each += held * crowding
        for name, region in regions.items():
            if name == host or name not in members:
                # A buffer that is read over and over stays in the cache, if a tile's share fits.
                rows = _elements(region) / length(region[0]) if region else 1
                points, elements = _elements(self._whole[name]), _elements(region)
                each += (elements + rows * _NEW_ROW) * transfer(points)
                if name in self._stages and name != host:
                    saved += points * transfer(points)
        return each * (tasks + _TASKS_TO_SPARE) - saved, members[1:]

    def _padded(self, name: str, region: _Region) -> float:
        """Its elements, with those that fill up the last vector of each row."""
        placement = self._placements[name]
        if not region:
            return 1
        row = length(region[placement.axis])
        return _elements(region) / row * math.ceil(row / placement.width) * placement.width

    def _spread(self, name: str, regions: dict[str, _Region]) -> None:
        """Adds what the stage reads for its region."""
        known = self._loops[name] | dict(zip(self._stages[name].axes, regions[name], strict=True))
        for load in self._loads[name]:
            source, region = load.detail[0], []
            for d, (index, whole) in enumerate(zip(load.args, self._whole[source], strict=True)):
                low, high = self._estimates.interval(index, known)
                if source in regions:
                    low, high = min(low, regions[source][d][0]), max(high, regions[source][d][1])
                low = min(max(low, whole[0]), whole[1])
                region.append((low, max(min(high, whole[1]), low)))
            regions[source] = tuple(region)
