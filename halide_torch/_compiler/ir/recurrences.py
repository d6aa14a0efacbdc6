"""Updates whose steps read what earlier ones wrote, at fixed offsets."""

import functools
import operator
from dataclasses import dataclass

from .expr import Expr, apply, const, every
from .program import Box, Stage, Values, counters
from .simplify import constant_of, linear, simplify, substitute


@dataclass(frozen=True)
class Recurrence:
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


def as_recurrence(stage: Stage) -> Recurrence | None:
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
    return Recurrence(stage, tuple(walks), behind)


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
