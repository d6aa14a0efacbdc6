"""Runs reductions that have work in common in one loop."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.costs import THROUGH_CACHE, transfer, visits, work
from ..ir.estimates import Estimates
from ..ir.expr import Expr, apply, conjuncts, load, node, var, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, outermost_folds, with_results
from ..ir.intervals import first
from ..ir.program import Stage, Values, at, axes, needed
from ..ir.simplify import constant_of, substitute
from ..ir.stages import Stages
from .setting import Setting
from .storage import is_a_contraction
from .sums import may_restate, quotient_up, staged, with_terms_chosen

MOST_SUMS = 9  # In one loop.
_LATENCY = 2
_WORTH_SHARING = 0.2  # Of a fold's work.


def _together(folds: Sequence[Fold]) -> Fold:
    """They have the same loops and guards."""
    common = set.intersection(*(set(conjuncts(fold.where)) for fold in folds))
    folds = [
        with_terms_chosen(f, [c for c in conjuncts(f.where) if c not in common]) for f in folds
    ]
    initial = tuple(value for fold in folds for value in fold.initial)
    return replace(folds[0], initial=initial, values=tuple(v for f in folds for v in f.values))


def _guards(fold: Fold) -> frozenset[Expr]:
    return frozenset(condition for condition in conjuncts(fold.where) if condition.op == "guard")


def _renamed(fold: Fold, names: dict[Expr, Expr]) -> Fold:
    def each(values: Iterable[Expr]) -> Values:
        return tuple(substitute(value, names) for value in values)

    loops = {names.get(counter, counter): span for counter, span in fold.loops.items()}
    where = substitute(fold.where, names)
    return replace(
        fold, loops=loops, initial=each(fold.initial), values=each(fold.values), where=where
    )


class _Member(NamedTuple):
    reader: str
    original: Expr
    variables: Values
    fold: Fold  # In terms that its family shares.
    operations: set[Expr]


def with_siblings_merged(stages: Stages, outputs: Sequence[str], setting: Setting) -> Stages:
    merged = dict(stages)
    for number, family in enumerate(_families(stages, setting)):
        while family:
            name, leader = f"siblings{number}.{len(family)}", family[0]
            group = _sharing(name, family, stages[leader.reader], setting)
            family = [member for member in family if member not in group]
            if len(group) > 1:
                _merge(name, group, merged)
    order = needed(merged, [merged[name] for name in outputs])
    return {name: merged[name] for name in (*order, *outputs)}


def _families(stages: Stages, setting: Setting) -> Iterable[list[_Member]]:
    """Folds with equally many others before them cannot depend on one another."""
    depth: dict[str, int] = collections.defaultdict(int)
    families: dict[Hashable, list[_Member]] = collections.defaultdict(list)
    for name, stage in stages.items():
        folds = outermost_folds(stage.values)
        before = max((depth[read.detail[0]] for read in stage.loads()), default=0)
        depth[name] = before + bool(folds or stage.update)
        for e in folds if stage.is_map and all(span.bounded for span in stage.box) else ():
            if may_restate(fold := Fold.of(e), setting.derived):
                level = max((depth[r.detail[0]] for r in walk([e]) if r.op == "load"), default=0)
                variables = tuple(axis for axis in stage.axes if axis in e.variables)
                names = dict(zip(variables, axes(len(variables)), strict=True))
                names |= {c: var(f"siblings.r{i}") for i, c in enumerate(fold.loops)}
                fold, box = _renamed(fold, names), tuple(stage.ranges[v] for v in variables)
                inside = walk([*fold.values, fold.where])
                operations = {o for o in inside if not o.variables.isdisjoint(fold.loops)}
                key = (
                    level,
                    box,
                    tuple(fold.loops.values()),
                    fold.combine,
                    fold.ordered,
                    _guards(fold),
                )
                families[key].append(_Member(name, e, variables, fold, operations))
    return families.values()


def _sharing(name: str, family: list[_Member], stage: Stage, setting: Setting) -> list[_Member]:
    """The first, with those that gain by joining it."""
    group, sizes = family[:1], setting.estimates
    terms = sizes.points(family[0].fold.loops.values())
    points = sizes.points(stage.ranges[v] for v in family[0].variables)
    for number, member in enumerate(family[1:]):
        own = sum(map(work, member.operations))
        shared = sum(map(work, member.operations & set().union(*(m.operations for m in group))))
        if shared and sum(len(m.fold.values) for m in (*group, member)) <= MOST_SUMS:
            together = terms * (own * (1 + _WORTH_SHARING) - shared) + 2 * THROUGH_CACHE
            costs = {False: points * terms * own, True: points * together}
            if setting.choices.pick(f"{name} joined by {number}", costs):
                group.append(member)
    return group


def _merge(name: str, group: list[_Member], stages: Stages) -> None:
    leader, results = group[0], _together([member.fold for member in group]).results()
    if len({(member.reader, member.variables) for member in group}) > 1:
        reader = stages[leader.reader]
        box = tuple(reader.ranges[variable] for variable in leader.variables)
        label = " and ".join(dict.fromkeys(stages[member.reader].label for member in group))
        stages[name] = Stage(box, results, label=f"sums for {label}")
        results = tuple(load(name, axes(len(box)), r.type, i) for i, r in enumerate(results))
    for member in group:
        count = len(member.fold.values)
        own, results = tuple(at(r, member.variables) for r in results[:count]), results[count:]
        stages[member.reader] = with_results(stages[member.reader], member.original, own)


def neighbours_to_join(
    name: str, stage: Stage, e: Expr, vector: Expr | None, setting: Setting
) -> tuple[int, int] | None:
    """An axis along which several points should take their sums in one loop, and how many."""
    fold, sizes = Fold.of(e), setting.estimates
    if not may_restate(fold, setting.derived):
        return None
    points, costs = sizes.points(stage.box), {}
    for o, count in visits([e], points, sizes):
        # A load from afar is dear, and what a whole vector shares is cheap.
        distance = transfer(
            sizes.points(map(stage.ranges.__getitem__, o.variables & {*stage.axes}))
        )
        effort = work(o) + distance / THROUGH_CACHE * (o.op == "load")
        costs[o] = effort * count / (4 if vector and vector not in o.variables else 1)
    options: dict[tuple[int, int] | None, float] = {None: math.fsum(costs.values())}
    for d, (axis, span) in enumerate(zip(stage.axes, stage.box, strict=True)):
        count = constant_of(span.extent) or math.inf
        count = int(count) if count * len(fold.values) <= MOST_SUMS else 4
        guarded = any(axis in guard.variables for guard in _guards(fold))
        fits = 1 < count <= min(sizes.extent(span), MOST_SUMS // len(fold.values))
        fits &= sizes.least(span) > 0
        if axis in e.variables and axis is not vector and fits and not guarded:
            shared = math.fsum(cost for o, cost in costs.items() if axis not in o.variables)
            copying = points * (count + THROUGH_CACHE)
            spare = math.ceil(sizes.extent(span) / count) * count / sizes.extent(span)
            rest = options[None] * (1 + _WORTH_SHARING / 2) - shared * (1 - 1 / count)
            options[d, count] = rest * spare + copying
    if is_a_contraction(stage, sizes):  # Each of its sums would wait for its own last addition.
        options[None] *= _LATENCY
    return setting.choices.pick(f"{name} neighbours", options)


def with_neighbours_joined(
    name: str, stage: Stage, e: Expr, d: int, count: int, estimates: Estimates
) -> tuple[Stage, Stage]:
    """A stage with a component for each neighbour's sum, and `stage` as it reads that."""
    fold, axis, span = Fold.of(e), stage.axes[d], stage.box[d]
    groups, whole = first(quotient_up(span.extent, count)), estimates.divides(count, span)
    start = span.low + axis * (count if groups.low is not groups.high else 0)
    places = (start + k if whole else apply("min", start + k, span.high) for k in range(count))
    sums = _together([_renamed(fold, {axis: place}) for place in places]).results()
    joined, reads = staged(name, sums, stage.ranges | {axis: groups}, f"sums for {stage.label}")
    offset, each = axis - span.low, len(fold.values)
    reads = tuple(replaced(read, {axis: offset // count}) for read in reads)
    chosen = (node("mux", reads[i].type, (offset % count, *reads[i::each])) for i in range(each))
    return joined, with_results(stage, e, tuple(chosen))
