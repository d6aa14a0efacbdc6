"""Cuts stages into tiles for the CPU's threads, and computes producers inside their readers'."""

import collections
import functools
import math
from dataclasses import replace
from typing import NamedTuple, TypeAlias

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


def _middle(whole: _Region, tile: _Tile) -> _Region:
    region = []
    for span, wanted in zip(whole, tile, strict=True):
        size = min(wanted or length(span), length(span))
        start = span[0] + (length(span) - size) // 2 // size * size
        region.append((start, start + size - 1))
    return tuple(region)


class _Group(NamedTuple):
    cost: float  # Less what the guests would cost on their own.
    tile: _Tile
    guests: list[str]


def _cost(group: _Group) -> float:
    return group.cost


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
        self._work: dict[str, float] = {}  # For each point, as are the reads of each buffer.
        self._reads: dict[str, dict[str, float]] = {}
        for name, stage in stages.items():
            self._loads[name] = stage.loads()
            self._loops[name] = {v: estimates.range(span) for v, span in all_ranges(stage).items()}
            points, counted = estimates.points(stage.box), list(evaluations(stage, estimates))
            self._work[name] = sum(work(e) * count for e, count in counted) / points
            self._reads[name] = collections.defaultdict(float)
            for e, count in counted:
                if e.op == "load":
                    self._reads[name][e.detail[0]] += count / points
            for load in self._loads[name]:
                self._readers[load.detail[0]].add(name)

    def placements(self) -> dict[str, Placement]:
        for name in reversed(self._stages):
            if self._placements[name].host is None and not self._stages[name].extern:
                best = self._best_group(name)
                self._placements[name] = replace(self._placements[name], tile=best.tile)
                for guest in best.guests:
                    self._placements[guest] = replace(self._placements[guest], host=name)
        return self._placements

    def footprints(self) -> dict[str, float]:
        """The elements that each guest of the given placements holds for one tile."""
        regions: dict[str, dict[str, _Region]] = {}
        held = {}
        for name in reversed(self._stages):
            placement = self._placements[name]
            if placement.host:
                group = regions[placement.host]
                group[name] = self._computed(name, group[name])
                held[name] = _elements(group[name])
            elif not self._stages[name].extern:
                group = regions[name] = {name: _middle(self._whole[name], placement.tile)}
            else:
                continue
            self._spread(name, group, collections.defaultdict(float))
        return held

    def _computed(self, name: str, read: _Region) -> _Region:
        """An update runs all its steps, however little of it is read."""
        update, whole = self._stages[name].update, self._whole[name]
        return tuple(
            all_ if update and d not in update.pure else read[d] for d, all_ in enumerate(whole)
        )

    def _best_group(self, host: str) -> _Group:
        """Changes one axis at a time, from rows and from whole slices."""
        stage, placement = self._stages[host], self._placements[host]
        free = stage.update.pure if stage.update else range(len(stage.box))
        along = placement.axis if placement.width > 1 else None
        choices = {d: _COLUMNS if d == along else _ROWS for d in free}

        @functools.cache
        def group(tile: _Tile) -> _Group:
            return min((self._group(host, tile, fuses) for fuses in (False, True)), key=_cost)

        rank = len(stage.box)
        starts = [
            tuple(1 if d >= whole and 1 in choices.get(d, ()) else None for d in range(rank))
            for whole in range(rank + 1)
        ]
        best = min(map(group, starts), key=_cost)
        for d in [*reversed(choices), *choices]:
            tiles = [(*best.tile[:d], size, *best.tile[d + 1 :]) for size in choices[d]]
            best = min(map(group, tiles), key=_cost)
        return best

    def _group(self, host: str, tile: _Tile, fuses: bool) -> _Group:
        regions = {host: _middle(self._whole[host], tile)}
        tasks = _elements(self._whole[host]) / _elements(regions[host])
        reads: dict[str, float] = collections.defaultdict(float)
        self._spread(host, regions, reads)
        members, saved, held = [host], 0.0, _elements(regions[host])
        each = _TASK + self._padded(host, regions[host]) * self._work[host]
        for name in reversed(self._stages) if fuses else ():
            stage, whole = self._stages[name], self._whole[name]
            if name == host or name not in regions or stage.extern or stage.pinned:
                continue
            if not self._readers[name] <= set(members):
                continue
            region = self._computed(name, regions[name])
            elements, points = self._padded(name, region), _elements(whole)
            inside = elements * (self._work[name] + transfer(elements)) + _ALLOCATION
            apart = points * (self._work[name] + transfer(points)) + _ALLOCATION
            if inside * max(tasks, _TASKS_TO_SPARE) <= apart + points * transfer(points):
                members.append(name)
                regions[name] = region
                self._spread(name, regions, reads)
                sources = (_elements(self._whole[source]) for source in self._reads[name])
                saved += apart + sum(size * transfer(size) for size in sources)
                each, held = each + inside, held + elements
        each += held * min(held / CACHED_ELEMENTS, THROUGH_MEMORY / THROUGH_CACHE)
        for name, region in regions.items():
            if name not in members[1:]:
                elements = _elements(region)
                fetched = elements * (1 + _NEW_ROW / length(region[0]) if region else 1)
                # A gather touches what it reads, and not the whole of its range.
                fetched = min(fetched, reads[name] + _NEW_ROW) if name != host else fetched
                each += fetched * transfer(_elements(self._whole[name]))
        return _Group(each * (tasks + _TASKS_TO_SPARE) - saved, tile, members[1:])

    def _padded(self, name: str, region: _Region) -> float:
        """Its elements, with those that fill up the last vector of each row."""
        placement = self._placements[name]
        if not region:
            return 1
        row = length(region[placement.axis])
        return _elements(region) / row * math.ceil(row / placement.width) * placement.width

    def _spread(self, name: str, regions: dict[str, _Region], reads: dict[str, float]) -> None:
        """Adds what the stage reads for its region, and how often."""
        for source, count in self._reads[name].items():
            reads[source] += count * _elements(regions[name])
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
