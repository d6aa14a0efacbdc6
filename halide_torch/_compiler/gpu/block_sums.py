"""Gives a GPU's long reductions to many threads."""

from ..ir.expr import Expr, apply, const, walk
from ..ir.folds import Fold, outermost_folds, with_results
from ..ir.program import Stage
from ..ir.stages import Stages
from ..ir.strides import stride
from ..rewrites.setting import Setting
from ..rewrites.sums import (
    across_lanes,
    combined,
    even_share,
    in_runs,
    may_regroup,
    partial_results,
    staged,
)

RUNS = ".runs"  # Ends the name of a stage that is meant to have blocks of its own.
_FEW_THREADS, _SOME_TERMS = 1 << 14, 64
_RUN, _MOST_RUNS = 128, 32
_TERMS_IN_A_PART, _MOST_PARTS = 4, 1024


def with_sums_shared_out(stages: Stages, setting: Setting) -> Stages:
    """Twice, since the sum of the parts may be long too."""
    result: Stages = {}
    for name, stage in stages.items():
        for turn in ("", "a") if stage.is_map and all(s.bounded for s in stage.box) else ():
            for number, e in enumerate(outermost_folds(stage.values)):
                parts, stage = _shared_out(f"{name}.{number}{turn}", stage, e, setting)
                result |= parts
        result[name] = stage
    return result


def _shared_out(name: str, stage: Stage, e: Expr, setting: Setting) -> tuple[Stages, Stage]:
    fold, sizes, label = Fold.of(e), setting.estimates, f"parts of {stage.label}"
    outside = {v: span for v, span in stage.ranges.items() if v in e.variables}
    points, terms = sizes.points(outside.values()), sizes.points(fold.loops.values())
    if not may_regroup(fold, setting.derived) or terms < _SOME_TERMS:
        return {}, stage
    reads = [read for read in walk(fold.values) if read.op == "load"]
    longest = max(fold.loops, key=lambda counter: sizes.extent(fold.loops[counter]))

    def is_dense(variable: Expr) -> bool:
        return any(read.args and stride(read.args[0], variable) == 1 for read in reads)

    rows = [c for c, s in fold.loops.items() if is_dense(c) and sizes.extent(s) >= _SOME_TERMS // 2]
    columns = [v for v, span in outside.items() if is_dense(v) and sizes.extent(span) >= 8]
    # Where many threads read the same terms, a block copies a run of them for all.
    common = all(not r.variables >= outside.keys() for r in reads if longest in r.variables)
    if (
        common
        and points >= _RUN
        and 2 * _RUN <= sizes.most(fold.loops[longest]) <= _RUN * _MOST_RUNS
    ):
        fold, _, run = in_runs(fold, longest, const(_RUN), sizes, clamped=not setting.derived)
        ranges = outside | {run: fold.loops[run]}
        parts, values = staged(name + RUNS, partial_results(fold, [run]), ranges, label)
        values = fold.including_initial(combined(name, fold, [run], values))
        return {name + RUNS: parts}, with_results(stage, e, values)

    if points >= _FEW_THREADS and (columns or not rows):
        return {}, stage
    lane: Expr | None = None
    part: Expr | None = None
    if not columns:  # A warp takes one sum.
        fold, lane = across_lanes(fold, (*rows, longest)[0], setting.machine.lanes, sizes)
        points, terms = points * setting.machine.lanes, terms / setting.machine.lanes
    if points < _FEW_THREADS and terms >= _SOME_TERMS - 1:
        others = [counter for counter in fold.loops if counter is not lane]
        span = fold.loops[longest := max(others, key=lambda c: sizes.extent(fold.loops[c]))]
        fewest = max(round(_TERMS_IN_A_PART * sizes.extent(span) / terms), 1)
        most = int(min(_MOST_PARTS, max(4 * _FEW_THREADS // points, 2)))
        count = even_share(span, apply("clamp", span.extent // fewest, 1, most), sizes)
        fold, _, part = in_runs(fold, longest, count, sizes)
    stages, values = {}, partial_results(fold, (lane, part))
    for counter in filter(None, (lane, part)):
        ranges = {v: fold.loops[v] for v in [lane] if v is counter} | outside
        ranges |= {part: fold.loops[part]} if part else {}
        holder = f"{name}.{'lanes' if counter is lane else 'parts'}"
        stages[holder], reads_back = staged(holder, values, ranges, label)
        values = combined(name, fold, [counter], reads_back)
    return stages, with_results(stage, e, fold.including_initial(values)) if stages else stage
