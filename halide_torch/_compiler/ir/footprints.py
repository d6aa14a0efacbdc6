"""What each stage reads and does, for any part of it."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import TypeAlias

from .costs import evaluations, words, work
from .estimates import Estimates, Interval, length
from .expr import Expr, bits
from .folds import all_ranges
from .program import Program
from .stages import stages_of

Region: TypeAlias = tuple[Interval, ...]
Cuts: TypeAlias = Mapping[Expr, int]  # So many values of each of these axes or counters.


def elements(region: Region) -> float:
    return math.prod(map(length, region))


class Footprints:
    def __init__(self, program: Program, estimates: Estimates) -> None:
        self.stages, self._estimates = stages_of(program), estimates
        self.boxes = {name: source.box for name, source in program.inputs.items()}
        self.boxes |= {name: stage.box for name, stage in self.stages.items()}
        self.whole = {name: tuple(map(estimates.range, box)) for name, box in self.boxes.items()}
        self.words = {name: bits(source.type) / 32 for name, source in program.inputs.items()}
        self.words |= {name: words(stage) for name, stage in self.stages.items()}
        self.readers: dict[str, set[str]] = collections.defaultdict(set)
        self.work: dict[str, float] = {}  # For each point, as are the reads of each buffer.
        self.reads: dict[str, dict[str, float]] = {}
        self._order = {name: number for number, name in enumerate(self.stages)}
        self._loads: dict[str, list[Expr]] = {}
        self._ranges: dict[str, dict[Expr, Interval]] = {}
        for name, stage in self.stages.items():
            self._loads[name] = stage.loads()
            self._ranges[name] = {v: estimates.range(s) for v, s in all_ranges(stage).items()}
            points, counted = estimates.points(stage.box), list(evaluations(stage, estimates))
            self.work[name] = sum(work(e) * count for e, count in counted) / points
            self.reads[name] = collections.defaultdict(float)
            for e, count in counted:
                if e.op == "load":
                    self.reads[name][e.detail[0]] += count / points
                    self.readers[e.detail[0]].add(name)

    def size(self, name: str) -> float:
        return elements(self.whole[name]) * self.words[name]

    def tiles(self, name: str, cuts: Cuts) -> float:
        return math.prod(max(length(self._ranges[name][v]) / n, 1) for v, n in cuts.items())

    def middle(self, name: str, cuts: Cuts) -> dict[Expr, Interval]:
        """The variables' ranges in a tile that is far from the borders."""
        ranges = dict(self._ranges[name])
        for variable, wanted in cuts.items():
            size = min(wanted, length(ranges[variable]))
            start = ranges[variable][0] + (length(ranges[variable]) - size) // 2 // size * size
            ranges[variable] = start, start + size - 1
        return ranges

    def region(self, name: str, ranges: Mapping[Expr, Interval]) -> Region:
        return tuple(ranges[axis] for axis in self.stages[name].axes)

    def spread(self, name: str, ranges: Mapping[Expr, Interval], read: dict[str, Region]) -> None:
        """Widens each region in `read` by what the stage reads over these ranges."""
        known = dict(ranges)
        for load in self._loads[name]:
            source, region = load.detail[0], []
            for d, (index, whole) in enumerate(zip(load.args, self.whole[source], strict=True)):
                low, high = self._estimates.interval(index, known)
                if source in read:
                    low, high = min(low, read[source][d][0]), max(high, read[source][d][1])
                low = min(max(low, whole[0]), whole[1])
                region.append((low, max(min(high, whole[1]), low)))
            read[source] = tuple(region)

    def peak(self, sizes: Mapping[str, float]) -> float:
        """The most that these stages hold at once, as each is freed after its last reader."""
        changes = [0.0] * (len(self.stages) + 1)
        for name, size in sizes.items():
            changes[self._order[name]] += size
            changes[1 + max(self._order[reader] for reader in self.readers[name])] -= size
        return max(itertools.accumulate(changes))
