"""What each stage reads and holds, given its vectors and tiles."""

import collections
from collections.abc import Mapping

from ..ir.estimates import Estimates, Interval
from ..ir.expr import Expr, walk
from ..ir.footprints import Footprints, Region
from ..ir.intervals import Span
from ..ir.program import Program
from ..ir.strides import FOLDING
from .placement import CpuPlacement


class PlacedFootprints(Footprints):
    def __init__(
        self, program: Program, placements: Mapping[str, CpuPlacement], estimates: Estimates
    ) -> None:
        super().__init__(program, estimates)
        self._placements = placements
        # Halide takes it that a mirrored or wrapped index may be anywhere in its axis.
        self._folded = {
            name: {e: estimates.range(Span(*e.args[1:])) for e in walk(loads) if e.op in FOLDING}
            for name, loads in self._loads.items()
        }

    def spread(self, name: str, ranges: Mapping[Expr, Interval], read: dict[str, Region]) -> None:
        super().spread(name, {**ranges, **self._folded[name]}, read)

    def computed(self, name: str, read: Region) -> dict[Expr, Interval]:
        """An update runs all its steps, and a short axis is whole, however little is read."""
        stage, placement = self.stages[name], self._placements[name]
        free = stage.update.pure if stage.update else range(len(read))
        cut = {stage.axes[d]: read[d] for d in free if d not in placement.written_out}
        return self._ranges[name] | cut

    def cuts_of(self, name: str) -> dict[Expr, int]:
        """As its placement has them."""
        stage, placement = self.stages[name], self._placements[name]
        order = placement.shared or range(len(placement.tile))
        cuts = {stage.axes[d]: size for d in order if (size := placement.tile[d])}
        if placement.steps and stage.update:
            cuts[stage.update.counters[-1]] = placement.steps
        return cuts

    def held(self) -> dict[str, Region]:
        """What each guest holds for one tile."""
        read: dict[str | None, dict[str, Region]] = collections.defaultdict(dict)
        leader = next((n for n in reversed(self.stages) if self._placements[n].shared), None)
        held = {}
        for name in reversed(self.stages):
            placement = self._placements[name]
            group = read[placement.owner or (leader if placement.shared else name)]
            if placement.owner:
                ranges = self.computed(name, group[name])
                held[name] = self.region(name, ranges)
            else:
                ranges = self.middle(name, self.cuts_of(name))
            if not self.stages[name].extern:
                self.spread(name, ranges, group)
        return held
