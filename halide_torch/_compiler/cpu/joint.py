"""Gives several results the same tiles, so that one pass over the data serves them all.

A result that sums over a tiled dimension leaves a partial sum for each tile.
"""

import math
from typing import NamedTuple, TypeAlias

from ..ir.costs import transfer
from ..ir.expr import Expr, const
from ..ir.folds import Fold, all_ranges, outermost_folds, with_results
from ..ir.footprints import elements
from ..ir.intervals import Span
from ..ir.printer import expression_text
from ..ir.program import Program, Stage
from ..ir.stages import Stages, stages_of, with_stages
from ..rewrites.choices import Choices
from ..rewrites.setting import Setting
from ..rewrites.storage import is_a_contraction
from ..rewrites.sums import combined, in_runs, may_regroup, partial_results, staged
from .placement import CpuPlacement
from .tiles import Group, Tiler

_SIZES = (1, 4, 16, 32, 64, 256, 4096)
_MOST_DIMENSIONS, _RIVALS, _ROW = 3, 3, 8
_WORTH_JOINING = 0.05  # Of the whole cost.

Tiling: TypeAlias = dict[Span, int]  # Dimensions are told apart by their spans.
_Sinks: TypeAlias = dict[str, dict[Expr, int]]


class Joint(NamedTuple):
    program: Program
    tiling: Tiling
    sinks: dict[str, dict[int, int]]  # Each one's tile along its shared axes, in their order.


def joined(program: Program, setting: Setting) -> Joint:
    search = _Search(program, setting)
    spans = dict.fromkeys(span for output in program.outputs for span in output.box)
    long = [
        span for span in spans if setting.estimates.least(span) > 0 and span.low is not span.high
    ]
    tried = {
        _text(tiling): tiling for tiling in search.tilings(long if len(program.outputs) > 1 else [])
    }
    if not tried:
        return Joint(program, {}, {})
    best = sorted(tried, key=lambda text: search.estimate(tried[text]))[:_RIVALS]
    costs = {"none": search.total({})} | {text: search.total(tried[text]) for text in best}
    tiling = tried.get(setting.choices.pick("shared tiles", costs), {})
    return _split(program, tiling, search.sinks(tiling)[0] if tiling else {}, setting)


def _text(tiling: Tiling) -> str:
    return ", ".join(f"{expression_text(span.extent)} by {n}" for span, n in tiling.items())


def _variables(stage: Stage, tiling: Tiling, setting: Setting) -> dict[Expr, int] | None:
    """The axis or the counter that runs along each tiled dimension, if all have one."""
    free = stage.update.pure if stage.update else range(len(stage.box))
    found = {stage.box[d]: stage.axes[d] for d in free}
    if stage.extern or stage.pinned or (stage.update and stage.update.combine):
        return None
    if not tiling.keys() <= found.keys() and not stage.update:
        folds = outermost_folds(stage.values)
        if len(folds) != 1 or not may_regroup(fold := Fold.of(folds[0]), setting.derived):
            return None
        # Uneven runs along a row could not be read as whole vectors, so another row must do.
        dense = {v for e in stage.loads() for index in e.args[:1] for v in index.variables}
        if any(setting.estimates.extent(stage.ranges[v]) >= _ROW for v in dense & {*stage.axes}):
            dense = set()
        found = {
            span: counter
            for counter, span in fold.loops.items()
            if counter not in dense or setting.estimates.divides(tiling.get(span, 1), span)
        }
        found |= {stage.ranges[axis]: axis for axis in stage.axes if axis in folds[0].variables}
    if not tiling.keys() <= found.keys():
        return None
    return {found[span]: size for span, size in tiling.items()}


class _Search:
    def __init__(self, program: Program, setting: Setting) -> None:
        self._program, self._setting, self._stages = program, setting, stages_of(program)
        self._tiler = self._new_tiler()
        self._products = {
            n for n, stage in self._stages.items() if is_a_contraction(stage, setting.estimates)
        }
        self._found: dict[str, tuple[_Sinks, Group]] = {}

    def _new_tiler(self) -> Tiler:
        """Vectors are chosen later, and will suit the tiles."""
        return Tiler(self._program, dict.fromkeys(self._stages, CpuPlacement()), self._setting)

    def tilings(self, spans: list[Span]) -> list[Tiling]:
        """Starts from each dimension, and adds or resizes one at a time."""
        sizes = self._setting.estimates
        tried: list[Tiling] = []

        def most_tiles_last(tiling: Tiling) -> Tiling:
            order = sorted(tiling, key=lambda s: (sizes.extent(s) / tiling[s], spans.index(s)))
            return {span: tiling[span] for span in order}

        def best_with(tiling: Tiling, span: Span) -> Tiling:
            options = [tiling | {span: n} for n in _SIZES if n == 1 or 2 * n <= sizes.extent(span)]
            options = list(map(most_tiles_last, options))
            options = [option for option in options if len(option) <= _MOST_DIMENSIONS]
            tried.extend(option for option in options if self.estimate(option) < math.inf)
            return min([tiling, *options] if tiling else options, key=self.estimate)

        starts = sorted((best_with({}, span) for span in spans), key=self.estimate)
        for tiling in starts[:_RIVALS]:
            for span in [*spans, *tiling] if self.estimate(tiling) < math.inf else ():
                tiling = best_with(tiling, span)
        return tried

    def estimate(self, tiling: Tiling) -> float:
        return self.sinks(tiling)[1].cost

    def total(self, tiling: Tiling) -> float:
        """With the other stages in their own best tiles."""
        sinks, group = self.sinks(tiling) if tiling else ({}, Group(0, []))
        rest = self._new_tiler().place(Choices(), frozenset([*sinks, *group.guests]))
        whole = group.cost + rest + sum(map(self._tiler.alone, self._stages))
        return whole * (1 + _WORTH_JOINING * bool(tiling))

    def sinks(self, tiling: Tiling) -> tuple[_Sinks, Group]:
        if (text := _text(tiling)) not in self._found:
            self._found[text] = self._evaluate(tiling)
        return self._found[text]

    def _evaluate(self, tiling: Tiling) -> tuple[_Sinks, Group]:
        """The sinks are the last stages that can be cut so."""
        prints, sinks, earlier, partial = self._tiler.footprints, _Sinks(), set[str](), 0.0
        for name, stage in reversed(self._stages.items()):
            if not prints.readers[name].isdisjoint({*sinks, *earlier}):
                earlier.add(name)
            elif cuts := _variables(stage, tiling, self._setting):
                sinks[name] = cuts
                summed = {v: size for v, size in cuts.items() if v not in stage.axes}
                size = prints.size(name) * prints.tiles(name, summed) * bool(summed)
                # Memory should grow as the tensors do.
                partial += 2 * size * transfer(size) if size <= self._tiler.tensors else math.inf
        if len(sinks) < 2:
            return sinks, Group(math.inf, [])
        group = self._tiler.group(sinks)
        cramped = sum(self._cramped(name, tiling) for name in (*sinks, *group.guests))
        return sinks, group._replace(cost=group.cost + partial + cramped)

    def _cramped(self, name: str, tiling: Tiling) -> float:
        """What a product of matrices loses, if the tiles leave little room for its registers'."""
        stage, prints = self._stages[name], self._tiler.footprints
        if name not in self._products:
            return 0
        ranges, lanes = all_ranges(stage), self._setting.machine.lanes
        reads = [e.variables for e in stage.loads() if len(e.variables) > 1]
        sides = {span for v, span in ranges.items() if not all(v in read for read in reads)}
        loss = sum(min(lanes / size, 2) for span, size in tiling.items() if span in sides)
        return loss * prints.work[name] * elements(prints.whole[name])


def _split(program: Program, tiling: Tiling, sinks: _Sinks, setting: Setting) -> Joint:
    stages: Stages = {}
    tiles = {}
    for name, stage in stages_of(program).items():
        cuts = sinks.get(name, {})
        if cuts.keys() <= {*stage.axes}:
            tiles[name] = {stage.axes.index(axis): size for axis, size in cuts.items()}
        else:
            (e,), parts, tiled = outermost_folds(stage.values), f"{name}.tiles", {}
            fold = Fold.of(e)
            for variable, size in cuts.items():
                if variable in fold.loops:
                    fold, _, variable = in_runs(fold, variable, const(size), setting.estimates)
                    size = 1
                tiled[variable] = size
            runs = {v: fold.loops[v] for v in tiled if v in fold.loops}
            partial = partial_results(fold, runs)
            ranges, label = stage.ranges | runs, f"parts of {stage.label}"
            stages[parts], reads = staged(parts, partial, ranges, label, kept=tiled)
            tiles[parts] = {reads[0].args.index(variable): size for variable, size in tiled.items()}
            stage = with_results(
                stage, e, fold.including_initial(combined(name, fold, runs, reads))
            )
        stages[name] = stage
    program = with_stages(program, stages)
    return Joint(program, tiling, {name: tile for name, tile in tiles.items() if tile})
