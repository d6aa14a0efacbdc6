"""Computes once, in a table, what a stage would compute again for each value of some variable."""

import collections
import dataclasses
from collections.abc import Callable

from ..ir.costs import evaluations, total_work, work
from ..ir.expr import INDEX, TRUE, Expr, apply, is_float, replace, walk
from ..ir.folds import Fold, all_ranges, limited_by_data, outermost_folds
from ..ir.intervals import ANYWHERE, Analysis, Span
from ..ir.program import Stage
from ..ir.simplify import constant_of
from ..ir.stages import Stages
from ..ir.tameness import is_tame
from .setting import Setting
from .sums import staged

_REPEATS = 3
_LONG_ROW = 128  # LLVM moves what does not change along it out of its loop.
_CASES = 8
_WORTH_A_TABLE = 0.1  # Of the stage's work.
_STAYS = ("self", "state", "fold", "require", "print", "scatter_gather", "guard")


def with_tables(stages: Stages, buffer_cost: Callable[[str], float], setting: Setting) -> Stages:
    result: Stages = {}
    for name, stage in stages.items():
        if always_reads(stage, setting.derived):
            ranges, total = all_ranges(stage), total_work(stage, setting.estimates)
            analysis, changes = Analysis(ranges, 1), {}
            for number, values in enumerate(_repeated(stage, setting)):
                label, table_name = f"a table for {stage.label}", f"{name}.table{number}"
                ordered = {v: ranges[v] for v in _in_memory_order(list(values), list(ranges))}
                table, reads = staged(table_name, values, ordered, label)
                each, uses = sum(map(work, walk(values))), max(values.values())
                stored = len(values) * buffer_cost(table_name)
                gain = uses * (each - len(values))
                gain -= setting.estimates.points(table.box) * (each + stored)
                costs = {False: total, True: total * (1 + _WORTH_A_TABLE) - gain}
                if gain > 0 and setting.choices.pick(table_name, costs):
                    held = []
                    for value, entry, read in zip(values, table.values, reads, strict=True):
                        span = _range_of(value, analysis)
                        changes[value] = apply("promise", read, *span) if span.bounded else read
                        # Halide would clamp each read to any range that it could find.
                        held.append(apply("opaque", entry) if span.bounded else entry)
                    result[table_name] = dataclasses.replace(table, values=tuple(held))
            stage = stage.map(lambda value: replace(value, changes))  # noqa: B023
        result[name] = stage
    return result


def _range_of(value: Expr, analysis: Analysis) -> Span:
    if value.type != INDEX or not is_tame(value):
        return ANYWHERE
    span = analysis.span(value)
    # Halide cannot follow ends that are made of floats.
    return Analysis({}, 1).span(value) if any(is_float(e.type) for e in walk(span)) else span


def always_reads(stage: Stage, confined: bool) -> bool:
    """A table has every point, though a generator's condition may keep some reads in bounds."""
    conditions = [e.args[-1] for e in walk(stage.expressions()) if e.op == "fold"]
    conditions += [stage.update.where] if stage.update else []
    ours = all(condition is TRUE or condition.op == "guard" for condition in conditions)
    bounded = all(span.bounded for span in all_ranges(stage).values())
    is_even = not any(map(limited_by_data, conditions))
    return bounded and is_even and not stage.extern and (confined or ours)


def _in_memory_order(values: list[Expr], variables: list[Expr]) -> list[Expr]:
    position: dict[Expr, int] = {}
    for read in sorted((e for e in walk(values) if e.op == "load"), key=lambda e: len(e.variables)):
        position |= {v: d for d, index in enumerate(read.args) for v in index.variables}
    return sorted(variables, key=lambda variable: position.get(variable, -1))


def _repeated(stage: Stage, setting: Setting) -> list[dict[Expr, float]]:
    """The largest such expressions, by the variables that they use; with how often each runs."""
    ranges, sizes = all_ranges(stage), setting.estimates
    counts = dict(evaluations(stage, sizes))
    folds = [Fold.of(e) for e in outermost_folds(stage.values)]
    if lanes := any(fold.lanes for fold in folds):
        # What all lanes share is computed on scalars, where a table would be filled by vectors.
        counts = {e: n * setting.machine.lanes for e, n in counts.items()}
    indexing = {v for e in stage.loads() for i in e.args if not i.data for v in i.variables}
    cases = {v for v, s in ranges.items() if (constant_of(s.extent) or _CASES + 1) <= _CASES}
    row = stage.axes[0] if stage.is_map and stage.box else None
    moves: dict[Expr, bool] = {}
    for e in walk(stage.expressions()):
        moves[e] = e.op not in _STAYS and all(moves[arg] for arg in e.args)
    _, wide = setting.widths().of_stage(stage)

    def repeats(e: Expr) -> bool:
        if lanes and not e.variables <= {*stage.axes}:  # A table of terms might outgrow the cache.
            return False
        if not (moves[e] and e.variables) or e.variables & cases - indexing or e in wide:
            return False
        outside_the_row = row and row not in e.variables and e.variables <= {*stage.axes}
        if outside_the_row and sizes.extent(stage.box[0]) >= _LONG_ROW:
            return False
        spans = [ranges[variable] for variable in e.variables]
        unknown = not setting.derived and min(map(sizes.least, spans)) <= 0
        return not unknown and counts.get(e, 0) >= _REPEATS * sizes.points(spans)

    groups: dict[frozenset[Expr], dict[Expr, float]] = collections.defaultdict(dict)
    for e in walk(stage.expressions(), lambda e: () if repeats(e) else e.args):
        if repeats(e) and work(e) and e.op != "load":
            groups[e.variables][e] = counts[e]
    return list(groups.values())
