"""Updates whose steps read what earlier ones wrote, at fixed offsets: scans, and folds."""

import functools
import operator
from dataclasses import dataclass, replace

from ..ir.expr import INDEX, TRUE, Expr, apply, const, every, select, walk
from ..ir.expr import replace as replaced
from ..ir.intervals import Span, first
from ..ir.program import Box, Builder, Stage, Update, Values, at, counters, own
from ..ir.simplify import constant_of, linear, simplify, substitute


@dataclass(frozen=True)
class Scan:
    """Each loop walks an axis of its own, so no point is written twice."""

    stage: Stage
    walks: tuple[tuple[int, int], ...]  # Each loop's axis, and its direction.
    # How far each read lies from the place, for those that an earlier step may have written.
    behind: dict[Expr, tuple[int, ...]]

    def step_at(self, point: Values) -> tuple[dict[Expr, Expr], Expr]:
        """The counters of the step that writes a point, and whether there is one."""
        update = self.stage.update
        assert update
        values = {
            counter: simplify((point[d] - (update.place[d] - counter * sign)) * sign)
            for counter, (d, sign) in zip(update.counters, self.walks, strict=True)
        }
        inside = [span.holds(v) for span, v in zip(update.loops, values.values(), strict=True)]
        on_place = [
            p.equals(substitute(i, values)) for p, i in zip(point, update.place, strict=True)
        ]
        return values, simplify(every((*inside, *on_place)))

    def backwards(self) -> tuple[Box, Values]:
        """Loops and a place that visit the whole box in the opposite order."""
        place = list(self.stage.axes)
        for counter, (d, sign) in zip(counters(len(self.walks)), self.walks, strict=True):
            low, high = self.stage.box[d]
            place[d] = simplify(low + high - counter) if sign > 0 else counter
        return tuple(self.stage.box[d] for d, _ in self.walks), tuple(place)


def as_scan(stage: Stage) -> Scan | None:
    update = stage.update
    assert update
    moving = {d: i for d, i in enumerate(update.place) if d not in update.pure}
    walks = []
    for counter in update.counters:
        found = [d for d, index in moving.items() if index.variables == {counter}]
        terms = linear(moving[found[0]]).terms if len(found) == 1 else {}
        if [abs(c) for atom, c in terms.items() if atom.variables] != [1] or counter not in terms:
            return None
        walks.append((found[0], terms[counter]))
    fixed = [d for d in moving if d not in dict(walks)]
    if any(i.data for i in moving.values()) or any(moving[d].variables for d in fixed):
        return None
    behind = {}
    for read in stage.own_reads():
        offsets = [constant_of(i - p) for i, p in zip(read.args, update.place, strict=True)]
        steps = tuple(offset for offset in offsets if offset is not None)
        if len(steps) < len(offsets):
            return None
        in_time = [steps[d] * sign for d, sign in reversed(walks)]
        if in_time < [0] * len(walks) and not any(steps[d] for d in fixed):
            behind[read] = steps
    return Scan(stage, tuple(walks), behind)


def step_count(loops: Box) -> Expr:
    lengths = (apply("max", span.extent, 0) for span in loops)
    return simplify(functools.reduce(operator.mul, lengths, const(1)))


def unflattened(number: Expr, box: Box) -> Values:
    """The point with that number, counting along the first axis first."""
    point = []
    for span in box[:-1]:
        point.append(span.low + number % span.extent)
        number = number // span.extent
    return tuple(map(simplify, (*point, *(span.low + number for span in box[-1:]))))


def flattened(point: Values, box: Box) -> Expr:
    number = const(0)
    for index, span in reversed(list(zip(point, box, strict=True))):
        number = number * span.extent + (index - span.low)
    return simplify(number)


def with_history(builder: Builder, stage: Stage) -> Values:
    """A fold's values, as the end of a scan along a new axis that holds every state."""
    update = stage.update
    assert update
    (step,), steps = counters(1), step_count(update.loops)
    before = [own((*stage.axes, step), v.type, i) for i, v in enumerate(stage.values)]
    moved = {own(stage.axes, e.type, e.detail): e for e in before}
    moved |= dict(zip(update.counters, unflattened(step, update.loops), strict=True))
    values = (
        select(replaced(update.where, moved), replaced(value, moved), old)
        for value, old in zip(update.values, before, strict=True)
    )
    scan = Update((first(steps),), (*stage.axes, step + 1), tuple(values))
    history = replace(stage, box=(*stage.box, Span(const(0), steps)), update=scan)
    return tuple(at(value, (*stage.axes, steps)) for value in builder.define(history))


def by_winner(builder: Builder, stage: Stage) -> Values | None:
    """If each step either overwrites a point or leaves it, as in argmin: the last one's values."""
    update = stage.update
    assert update
    olds = [own(update.place, v.type, i) for i, v in enumerate(update.values)]
    wins, news = set(), []
    for value, old in zip(update.values, olds, strict=True):
        if value.op == "select" and old in value.args[1:]:
            condition, then, otherwise = value.args
            wins.add(condition if otherwise is old else simplify(~condition))
            news.append(then if otherwise is old else otherwise)
        else:
            wins.add(TRUE)
            news.append(value)
    if len(wins) > 1 or any(e.op == "self" for e in walk(news)):
        return None
    # The steps are replayed with their counters as further components.
    (win,), count = wins, len(olds)
    marks = (*update.counters, const(1))
    noted = [select(win, m, own(update.place, INDEX, count + i)) for i, m in enumerate(marks)]
    replay = replace(
        stage,
        values=(*stage.values, *[const(0)] * len(marks)),
        update=replace(update, values=(*update.values, *noted)),
    )
    *winner, won = builder.define(replay)[count:]
    last = {c: s.nearest(w) for c, s, w in zip(update.counters, update.loops, winner, strict=True)}
    return tuple(
        builder.map(select(won > 0, replaced(new, last), initial), stage.ranges, stage.label)
        for new, initial in zip(news, stage.values, strict=True)
    )
