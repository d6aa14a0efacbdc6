"""Cuts a long reduction into parts, where its results are too few to fill a GPU."""

import math

from ..ir.expr import Expr, apply, const
from ..ir.folds import Fold, limited_by_data, outermost_folds, with_results
from ..ir.program import Stage
from ..ir.stages import Stages
from ..rewrites.setting import Setting
from ..rewrites.sums import combined, even_share, in_runs, partial_results, staged
from .groups import prefixes_in
from .kernels import BLOCK, WARP
from .routes import summary

_FILLS_A_GPU = 1 << 17  # Threads.
_SHORT_ROW = 1 << 14  # Terms, which one team takes soon enough however few the rows are.
_TERMS_IN_A_THREAD, _MOST_PARTS, _POINTS_IN_A_THREAD = 16, 1024, 4


def with_sums_in_parts(stages: Stages, setting: Setting) -> Stages:
    result: Stages = {}
    for name, stage in stages.items():
        for number, e in enumerate(outermost_folds(stage.values) if stage.is_map else ()):
            if found := _in_parts(f"{name}.parts{number}", stage, e, setting):
                result[f"{name}.parts{number}"], stage = found
        result[name] = stage
    return result


def _in_parts(name: str, stage: Stage, e: Expr, setting: Setting) -> tuple[Stage, Stage] | None:
    fold, sizes, facts = Fold.of(e), setting.estimates, summary(e)
    if not fold.combine or fold.ordered or facts.column or limited_by_data(fold.where):
        return None
    outside = {v: span for v, span in stage.ranges.items() if v in e.variables}
    terms, points = sizes.points(fold.loops.values()), sizes.points(outside.values())
    is_a_row = facts.is_dense or not outside
    team = (BLOCK if terms >= 4 * BLOCK else WARP) if is_a_row and not prefixes_in(stage) else 1
    threads = points * team if team > 1 else points / _POINTS_IN_A_THREAD
    for prefix in prefixes_in(stage)[:1]:
        threads *= prefix.team / prefix.chunk
    counter = max(
        reversed(fold.loops),
        key=lambda c: sizes.extent(fold.loops[c]) * (1 if c is facts.order[0] else BLOCK),
    )
    span = fold.loops[counter]
    # Steps in a part. Each part costs a store, which a lone thread needs more terms to repay.
    fewest = math.ceil(_TERMS_IN_A_THREAD * max(team, 2) * sizes.extent(span) / terms)
    is_known = sizes.most(span) < math.inf and all(
        sizes.most(s) < math.inf for s in outside.values()
    )
    parts = min(_FILLS_A_GPU / threads, sizes.extent(span) / fewest, _MOST_PARTS)
    if parts < 3 and (is_known or (sizes.informed and is_a_row and terms <= _SHORT_ROW)):
        return None
    if is_known:
        count = const(1 << math.ceil(math.log2(sizes.extent(span) / parts)))
    elif sizes.most(span) == math.inf and len(outside) <= 1:  # The call's own sizes decide.
        results = apply("max", next((s.extent for s in outside.values()), const(1)), 1)
        room = apply("min", (_FILLS_A_GPU // team) // results, _MOST_PARTS)
        count = even_share(
            span,
            apply("clamp", span.extent // (_TERMS_IN_A_THREAD * team), 1, apply("max", room, 1)),
            sizes,
        )
    else:
        return None
    fold, _, part = in_runs(fold, counter, count, sizes, clamped=False)
    ranges = outside | {part: fold.loops[part]}
    holder, values = staged(name, partial_results(fold, [part]), ranges, f"parts of {stage.label}")
    return holder, with_results(
        stage, e, fold.including_initial(combined(name, fold, [part], values))
    )
