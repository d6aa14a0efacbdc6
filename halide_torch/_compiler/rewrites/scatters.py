"""Orders a scatter's steps, gives each thread a part of them, and keeps its sums accurate."""

import math
from dataclasses import replace

from ..ir.costs import THROUGH_MEMORY, steps, total_work
from ..ir.expr import Expr, apply, cast, conjuncts, load, var
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, limited_by_data
from ..ir.intervals import first
from ..ir.program import Stage, Update, axes, identity
from ..ir.simplify import simplify
from ..ir.stages import Stages
from .setting import Setting
from .sums import across_lanes, adds_many, even_share, partial_results, quotient_up, widened, within

_TASKS_TO_SPARE, _MOST_PARTS = 4, 32


def with_scatters_arranged(stages: Stages, setting: Setting) -> Stages:
    result: Stages = {}
    for name, stage in stages.items():
        update = stage.update
        if update and update.combine and not stage.pinned and all(s.bounded for s in stage.box):
            stage = with_inner_sum(in_memory_order(stage, update), setting)
            result |= accumulated(name, stage, _parts(name, stage, setting), setting)
        else:
            result[name] = stage
    return result


def in_memory_order(stage: Stage, update: Update) -> Stage:
    """Its loops nest as the dimensions do of the tensors that they index."""
    position: dict[Expr, int] = {}
    for read in sorted(stage.loads(), key=lambda e: len(e.variables)):
        position |= {v: d for d, i in enumerate(read.args) if not i.data for v in i.variables}
    # A range that comes from data lies inside the loops that its ends depend on.
    outer = frozenset[Expr]().union(*limited_by_data(update.where).values())
    order = sorted(update.counters, key=lambda c: (c in outer, position.get(c, -1)))
    moved = replace(update, loops=tuple(stage.ranges[counter] for counter in order))
    names = dict(zip(order, update.counters, strict=True))
    return replace(stage, update=moved).map(lambda value: replaced(value, names))


def with_inner_sum(stage: Stage, setting: Setting) -> Stage:
    """If all the steps of its innermost loop land on one point, they are combined first."""
    update, lanes = stage.update, setting.machine.lanes
    assert update and update.combine
    (inner, *others), span = update.counters, update.loops[0]
    moves = any(inner in e.variables for e in (*update.place, update.where))
    if moves or not others or not setting.derived or not 1 < lanes <= setting.estimates.least(span):
        return stage
    counter = var("inner terms")
    terms = tuple(replaced(value, {inner: counter}) for value in update.values)
    fold = Fold(
        {counter: span},
        tuple(identity(update.combine, t.type) for t in terms),
        terms,
        combine=update.combine,
    )
    values = fold.results()
    if not setting.machine.gpu:
        fold, lane = across_lanes(fold, counter, lanes, setting.estimates)
        values = Fold.over(
            {lane: fold.loops[lane]}, partial_results(fold, [lane]), update.combine, lanes=True
        )
    stage = replace(stage, update=replace(update, loops=update.loops[1:], values=values))
    return stage.map(
        lambda value: replaced(value, dict(zip(others, update.counters, strict=False)))
    )


def _parts(name: str, stage: Stage, setting: Setting) -> int:
    """It follows from the shape, so the result is the same on any number of threads."""
    update, sizes = stage.update, setting.estimates
    assert update
    plain = setting.derived or all(c.op == "guard" for c in conjuncts(update.where))
    if (
        not plain
        or limited_by_data(update.where)
        or math.inf in (sizes.most(s) for d, s in enumerate(stage.box) if d not in update.pure)
    ):
        return 1
    tasks = sizes.points(stage.box[d] for d in update.pure) / setting.machine.lanes
    work, points = total_work(stage, sizes), sizes.points(stage.box)
    most = min(sizes.extent(update.loops[-1]), steps(stage, sizes) / points, _MOST_PARTS)
    costs = {
        parts: work * (1 + _TASKS_TO_SPARE / (parts * max(tasks, 1)))
        + 8 * THROUGH_MEMORY * points * parts
        for parts in (1, 2, 4, 8, 16, 32)
        if parts <= max(most, 1)
    }
    return setting.choices.pick(f"{name} parts", costs)


def accumulated(name: str, stage: Stage, parts: int, setting: Setting) -> Stages:
    """Any number of terms may land on one point, so a long float32 sum is kept in float64."""
    update, totals, types = stage.update, f"{name}.totals", [v.type for v in stage.values]
    assert update and update.combine
    wide = adds_many(update.loops, update.combine, setting.estimates) and "float32" in types
    if parts == 1 and not wide:
        return {name: stage}
    terms = tuple(map(widened, update.values)) if wide else update.values
    nothing = tuple(identity(update.combine, term.type) for term in terms)
    inner = replace(stage, values=nothing, update=replace(update, values=terms))
    loops = {}
    if parts > 1:
        inner = _in_parts(inner, parts, setting)
        loops[var(f"{name}.part")] = inner.box[-1]
    held = (load(totals, (*stage.axes, *loops), t.type, i) for i, t in enumerate(terms))
    sums = zip(types, Fold.over(loops, held, update.combine), strict=True)
    whole = Fold({}, stage.values, (), combine=update.combine)
    values = whole.including_initial(tuple(cast(type_, total) for type_, total in sums))
    return {totals: inner, name: replace(stage, values=tuple(map(simplify, values)), update=None)}


def _in_parts(stage: Stage, parts: int, setting: Setting) -> Stage:
    """A new last axis holds each part of the outermost loop's steps."""
    update = stage.update
    assert update
    counter, span, part = update.counters[-1], update.loops[-1], axes(len(stage.box) + 1)[-1]
    count = even_share(span, parts, setting.estimates)
    index = span.low + part * count + counter
    moved = {counter: within(index, span, setting.estimates)}
    update = stage.map(lambda value: replaced(value, moved)).update
    assert update
    update = replace(
        update,
        loops=(*update.loops[:-1], first(count)),
        place=(*update.place, part),
        where=simplify(update.where & apply("guard", index <= span.high)),
    )
    box = (*stage.box, first(apply("max", quotient_up(span.extent, count), 1)))
    return replace(stage, box=box, update=update)
