"""Restates scans in chunks of time, whose steps a team takes at once. No history is kept.

Each state becomes a `Prefix` from the start of its chunk. The states at those starts come from a
scan of one step for each chunk, whose steps are composed beforehand if they are affine.
"""

import collections
import math
from collections.abc import Callable
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import (
    TRUE,
    Expr,
    apply,
    bits,
    cast,
    const,
    is_const,
    is_float,
    load,
    node,
    select,
    var,
    walk,
)
from ..ir.expr import replace as replaced
from ..ir.folds import Fold
from ..ir.intervals import Analysis, Span, first
from ..ir.program import (
    Program,
    Stage,
    Update,
    Values,
    at,
    axes,
    counters,
    identity,
    own,
    put,
    without,
)
from ..ir.scans import one_step, read_back, scans_of
from ..ir.simplify import simplify, substitute
from ..ir.stages import stages_of
from ..rewrites.alignment import Alignment, Place
from ..rewrites.setting import Setting
from ..rewrites.sums import quotient_up, widened
from .kernels import BLOCK
from .prefixes import Prefix, carried

FEWEST_STEPS = 8
_IN_A_THREAD, _COMPOSED, _RUNS = 8, 16, 32  # Steps; steps; and runs of those in a group.
_FILLS_A_GPU = 1 << 15
_PRODUCTS = ("mul", "product", "scale", "meet")


def slope_of(value: Expr, state: Expr) -> Expr | None:
    """None unless the value is affine in the state."""
    slopes: dict[Expr, Expr] = {state: const(1, state.type)}
    for e in walk([value]):
        found = [slopes.get(arg) for arg in e.args]
        if not any(found):
            continue
        a, b = (slope or const(0, e.type) for slope in found[-2:]) if len(found) > 1 else (e, e)
        if e.op in ("add", "sub"):
            slopes[e] = (
                apply(e.op, a, b) if all(found) else a if found[0] else b if e.op == "add" else -b
            )
        elif e.op == "select" and not found[0]:
            slopes[e] = select(e.args[0], a, b)
        elif e.op in (*_PRODUCTS, "div") and not found[1]:
            slopes[e] = apply("div" if e.op == "div" else "mul", a, e.args[1])
        elif e.op in _PRODUCTS and not found[0]:
            slopes[e] = e.args[0] * b
        else:
            return None
    return simplify(slopes.get(value, const(0, state.type)))


def with_prefixes(program: Program, setting: Setting) -> tuple[Program, dict[str, float]]:
    """Also what a buffer costs for those stages that must have one (0), or should not."""
    sizes, stages = setting.estimates, dict(program.stages)
    scans = [_Scan(program, scan) for scan in scans_of(program)]
    held: dict[str, _Scan] = {}
    for scan in scans:
        alike = [other for other in scans if other.steps == scan.steps]
        stages |= scan.stages(*_chunking(alike, setting), sizes)
        held |= dict.fromkeys(scan.parts, scan)
        stages |= {
            name: replace(stages[name], values=v)
            for name, v in read_back(program, scan.name).items()
        }

    def without_states(stage: Stage) -> Stage:
        analysis = Analysis(stage.ranges)
        return stage.transform(
            lambda e: (
                held[e.detail[0]].read(e, analysis) if e.op == "load" and e.detail[0] in held else e
            )
        )

    program = replace(program, stages=stages, states={}).map(without_states)
    program = replace(
        program,
        stages={
            name: program.stages[name]
            for name in program.upstream(e.detail[0] for o in program.outputs for e in o.loads())
            if name in stages
        },
    )
    costs: dict[str, float] = {name: 0 for scan in scans for name in scan.between_chunks}
    return _with_readers(program, [s for s in scans if s.name in program.stages], costs), costs


def _chunking(scans: list["_Scan"], setting: Setting) -> tuple[int, int]:
    """A chunk's steps, and the threads that share them."""
    sizes, leader = setting.estimates, scans[0]
    if not all(scan.slope and bits(scan.slope.type) >= 32 for scan in scans):
        return _COMPOSED, 1
    steps, inner = sizes.extent(leader.steps), sizes.points(leader.state.box[: leader.state.axis])
    if inner >= FEWEST_STEPS and not any(scan.reads_along_time for scan in scans):
        return _COMPOSED, 1
    exact = sizes.known(leader.steps)
    most = min(sizes.most(leader.steps), 4 * steps)
    # A thread's steps lie side by side, so without vectors they are few, unless one chunk will do.
    is_worth_more = (exact and exact % 4 == 0) or 1 < most / BLOCK / (_IN_A_THREAD // 2) <= 2
    each = _IN_A_THREAD if is_worth_more else _IN_A_THREAD // 2
    team = min(1 << max(math.ceil(math.log2(most / each)), 1), BLOCK)
    options = {
        (each * n, n): abs(math.log2(n / team)) + 1
        for n in (team, team // 2, team // 8)
        if n * each >= _COMPOSED or n == team
    }
    return setting.choices.pick(f"{leader.name} chunks", options)


class _Scan:
    def __init__(self, program: Program, name: str) -> None:
        self.name, self.parts = name, scans_of(program)[name]
        self.state = state = next(iter(self.parts.values()))
        self.steps, self._point, self._time = (
            state.steps,
            state.next.axes,
            state.next.axes[state.axis],
        )
        self._carried = carried(name, [part.type for part in self.parts.values()])
        reads = (load(n, state.before(), part.type) for n, part in self.parts.items())
        moved = dict(zip(reads, self._carried, strict=True))
        self._values = tuple(replaced(value, moved) for value in one_step(program, name) or ())
        is_a_number = len(self.parts) == 1 and state.type != "bool"
        self.slope = slope_of(self._values[0], self._carried[0]) if is_a_number else None
        self._initial = tuple(
            at(part.initial.values[0], state.when(state.first)) for part in self.parts.values()
        )
        sources = program.upstream(e.detail[0] for e in walk(self._values) if e.op == "load")
        tensors = [
            program.inputs[n].box
            for n in sources
            if n in program.inputs and self.steps in program.inputs[n].box
        ]
        self.reads_along_time = bool(tensors) and 2 * sum(
            box[0] == self.steps for box in tensors
        ) > len(tensors)
        self.chunk, self.between_chunks = 0, list[str]()

    def _stage(self, times: Span, values: Values, update: Update | None = None) -> Stage:
        return Stage(self.state.along(times), values, update, label=self.state.next.label).map(
            lambda v: v
        )

    def _loads(self, role: str, time: Expr, types: Values | None = None) -> Values:
        index = self.state.when(time)
        return tuple(
            load(self.name + role, index, v.type, i) for i, v in enumerate(types or self._values)
        )

    def _after(self, before: Values) -> Values:
        return tuple(
            substitute(v, dict(zip(self._carried, before, strict=True))) for v in self._values
        )

    def stages(self, chunk: int, team: int, sizes: Estimates) -> dict[str, Stage]:
        self.chunk, steps, time, reverse = chunk, self.steps, self._time, self.state.reverse
        stages, starts = {}, self._initial
        if sizes.most(steps) > chunk:
            stages = self._starts(team, sizes)
            self.between_chunks = list(stages)
            starts = self._loads(".starts", (time - steps.low) // chunk + reverse)
        slope = self.slope if self.slope and team > 1 else const(0)
        prefix = Prefix(
            self.name, reverse, chunk, team, time, steps.high, slope, starts, self._values
        )
        stages[self.name] = self._stage(steps, prefix.results())
        stages[f"{self.name}.next"] = self._stage(steps, self._after(self._loads("", time)))
        for number, value in enumerate(self._loads(".next", counters(1)[0])):  # As a sum over time.
            point = dict(
                zip(
                    without(self._point, [self.state.axis]), axes(len(self._point) - 1), strict=True
                )
            )
            (step,), value = counters(1), substitute(value, point)
            combine = "max" if value.type == "bool" else "add"
            update = Update(
                (steps,),
                tuple(point.values()),
                (value,),
                simplify(step.equals(steps[not reverse])),
                combine,
            )
            box = without(self.state.box, [self.state.axis])
            stages[f"{self.name}.last{number}"] = Stage(
                box, (const(0, value.type),), update, label=self.state.next.label
            )
        return stages

    def read(self, e: Expr, analysis: Analysis) -> Expr:
        """What stands for a read of a state."""
        state, number = self.state, list(self.parts).index(e.detail[0])
        position, initial = e.args[state.axis], at(self._initial[number], e.args)
        if position is state.last:
            last = load(f"{self.name}.last{number}", without(e.args, [state.axis]), e.type)
            return select(self.steps.low <= self.steps.high, last, initial)
        before, after = (
            put(e.args, state.axis, simplify(position - s))
            for s in (state.reverse, not state.reverse)
        )
        if analysis.proves(self.steps.holds(before[state.axis])):
            return load(self.name, before, e.type, number)
        later = load(f"{self.name}.next", after, e.type, number)
        return (
            later
            if analysis.proves(self.steps.holds(after[state.axis]))
            else select(position.equals(state.first), initial, later)
        )

    def _in_order(
        self, name: str, piece: Expr, count: int, total: Expr
    ) -> tuple[dict[Expr, Span], Expr, Expr]:
        """A loop over that piece of so many items: the item, and whether there is one."""
        counter = var(self.name + name)
        item = simplify(piece * count + (count - 1 - counter if self.state.reverse else counter))
        return {counter: first(count)}, item, simplify(item < total)

    def _through(self, name: str, piece: Expr, count: int, start: Values) -> Values:
        """The state after that piece of so many steps."""
        loops, item, exists = self._in_order(name, piece, count, self.steps.extent)
        fold = Fold(loops, start, (), exists)
        moved = {
            self._time: self.steps.low + item,
            **dict(zip(self._carried, fold.states(), strict=True)),
        }
        return replace(fold, values=tuple(substitute(v, moved) for v in self._values)).results()

    def _summary(self, count: int) -> Values:
        """So many steps as one: what they make of 0, and their slope. See `_product`."""
        assert self.slope
        loops, item, exists = self._in_order(".run", self._time, count, self.steps.extent)
        type_ = self.state.type
        probe = const(math.nan if is_float(type_) else 0, type_)
        fold = Fold(loops, (const(0, type_), probe, widened(const(1, type_))), (), exists)
        *states, slope = fold.states()
        time = {self._time: self.steps.low + item}
        values = [substitute(self._values[0], time | {self._carried[0]: state}) for state in states]
        values.append(slope * widened(substitute(self.slope, time)))
        offset, probed, slope = replace(fold, values=tuple(values)).results()
        if not is_float(type_):
            return offset, slope
        return offset, select(node("is_nan", "bool", (probed,)), _not_zero(slope), 0)

    def _starts(self, team: int, sizes: Estimates) -> dict[str, Stage]:
        name, extent = self.name, self.steps.extent
        parallel = sizes.points(self.state.next.box) / sizes.extent(self.steps)
        is_a_sum = self.slope is not None and any(
            is_const(s, 1) for s in (self.slope, *self.slope.args[1:2])
        )
        if not self.slope or (team == 1 and parallel >= _FILLS_A_GPU and not is_a_sum):
            return {
                f"{name}.starts": self._carry(
                    quotient_up(extent, self.chunk),
                    lambda n, h: self._through(".step", n, self.chunk, h),
                )
            }
        run = min(self.chunk, _IN_A_THREAD if team > 1 else _COMPOSED)
        summary = self._summary(run)
        stages = {f"{name}.by{run}": self._stage(first(quotient_up(extent, run)), summary)}
        while run < self.chunk:
            stages |= self._composed(run, run := min(run * _COMPOSED, self.chunk))
        most = sizes.most(self.steps)
        levels = 1 if most == math.inf else int(math.log(max(most / self.chunk / 2, 1), _RUNS))
        return stages | self._leaps(".starts", self.chunk, levels)

    def _leaps(self, role: str, length: int, levels: int) -> dict[str, Stage]:
        """The state at every so many steps. With `levels`, from the same for groups of those."""
        count, time, reverse = (
            quotient_up(self.steps.extent, length),
            self._time,
            self.state.reverse,
        )
        if not levels:
            return {self.name + role: self._carry(count, lambda n, h: self._leap(length, n, h))}
        stages = self._composed(length, length * _RUNS) | self._leaps(
            f"{role}.far", length * _RUNS, levels - 1
        )
        group = (time - reverse) // _RUNS
        loops, item, exists = self._in_order(f"{role}.fill", group, _RUNS, count)
        behind = item >= time if reverse else item < time
        fold = Fold(
            loops, self._loads(f"{role}.far", group + reverse), (), simplify(exists & behind)
        )
        filled = replace(fold, values=self._leap(length, item, fold.states())).results()
        box = Span(const(reverse), simplify(count - (not reverse)))
        return stages | {self.name + role: self._stage(box, filled)}

    def _composed(self, short: int, long: int) -> dict[str, Stage]:
        """A summary of so many steps, from those of fewer."""
        extent, type_ = self.steps.extent, self.state.type
        loops, item, exists = self._in_order(
            f".into{long}", self._time, long // short, quotient_up(extent, short)
        )
        fold = Fold(loops, (const(0, type_), widened(const(1, type_))), (), exists)
        (offset, slope), (_, further) = (
            fold.states(),
            self._loads(f".by{short}", item, fold.initial),
        )
        values = (*self._leap(short, item, (offset,)), _product(slope, further))
        return {
            f"{self.name}.by{long}": self._stage(
                first(quotient_up(extent, long)), replace(fold, values=values).results()
            )
        }

    def _leap(self, length: int, piece: Expr, start: Values) -> Values:
        """Over that piece of so many steps, by their summary."""
        (state,) = start
        offset, slope = self._loads(f".by{length}", piece, (state, widened(state)))
        moved = apply("meet" if is_float(state.type) else "mul", slope, widened(state))
        return (cast(state.type, moved + widened(offset)),)

    def _carry(self, count: Expr, step: Callable[[Expr, Values], Values]) -> Stage:
        (turn,), reverse = counters(1), self.state.reverse
        piece = simplify(count - 1 - turn) if reverse else turn
        before = self.state.when(piece + reverse)
        values = step(piece, tuple(own(before, v.type, i) for i, v in enumerate(self._values)))
        update = Update((first(count),), self.state.when(piece + (not reverse)), values)
        return self._stage(Span(const(0), count), self._initial, update)


def _product(a: Expr, b: Expr) -> Expr:
    """Of two slopes. They are float64, and 0 only for steps that discard the state, even a NaN."""
    return select(a.equals(0) | b.equals(0), 0, _not_zero(a * b)) if is_float(a.type) else a * b


def _not_zero(slope: Expr) -> Expr:
    is_negative = node("reinterpret", "int64", (slope,)) < 0
    least = select(is_negative, const(-math.ulp(0), slope.type), math.ulp(0))
    return select(slope.equals(0), least, slope)


def _with_readers(program: Program, scans: list[_Scan], costs: dict[str, float]) -> Program:
    """A prefix may be computed only in a stage with one time, as an axis or a sum's counter."""
    stages, times = stages_of(program), collections.defaultdict[str, set[tuple[Place, int]]](set)
    alignments = [Alignment(program, s.steps, {s.name: s.state.axis}, ()) for s in scans]
    for scan, alignment in zip(scans, alignments, strict=True):
        lined = {name: Place(axes(d + 1)[d], shift) for name, (d, shift) in alignment.axes.items()}
        for name, place in (lined | alignment.sums).items():
            times[name].add((place, scan.chunk))
    for alignment in alignments:
        costs |= {name: costs.get(name, math.inf) for name in alignment.axes}
        for name, stage in stages.items():
            is_lined = stage.is_pointwise and (name in alignment.axes or name in alignment.sums)
            variables = [place.variable for place, _ in times[name]]
            for read in (e for e in stage.loads() if e.detail[0] in alignment.axes):
                others = without(read.args, [alignment.axes[read.detail[0]][0]])
                if (
                    not is_lined
                    or len(variables) > 1
                    or any(variables[0] in i.variables for i in others)
                ):
                    costs[read.detail[0]] = 0
    result = {}
    for name, stage in program.stages.items():
        if len(times[name]) == 1 and stage.is_pointwise:
            ((place, chunk),) = times[name]
            if place.variable not in stage.axes:
                result[parts := f"{name}.chunks"], stage = _in_chunks(
                    f"{name}.chunks", stage, place.variable, chunk
                )
                costs[parts] = 0
        result[name] = stage
    return replace(program, stages=result)


def _in_chunks(name: str, stage: Stage, time: Expr, chunk: int) -> tuple[Stage, Stage]:
    """A sum over time: for each chunk and each step of its other loops, and then over those."""
    update = stage.update
    assert update and update.combine
    span, (column,) = stage.ranges[time], counters(1)
    loops = put(update.loops, update.counters.index(time), first(quotient_up(span.extent, chunk)))
    point = axes(len(stage.box) + len(loops))
    moved = dict(zip(update.counters, point[len(stage.box) :], strict=True))
    moved[time] = span.low + moved[time] * chunk + column
    where, *terms = (
        substitute(e, moved) for e in (update.where & (time <= span.high), *update.values)
    )
    nothing = tuple(identity(update.combine, term.type) for term in terms)
    parts = Stage(
        (*stage.box, *loops),
        nothing,
        Update((first(chunk),), point, tuple(terms), where, update.combine),
        label=stage.label,
    )
    held = tuple(
        load(name, (*stage.axes, *update.counters), t.type, i) for i, t in enumerate(terms)
    )
    return parts, replace(stage, update=replace(update, loops=loops, values=held, where=TRUE))
