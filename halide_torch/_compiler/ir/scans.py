"""A scan as states, and as one stage's update: each from the other, where that can be done."""

from collections.abc import Callable, Container
from dataclasses import replace

from .expr import TRUE, Expr, apply, const, load, select, transform
from .expr import replace as replaced
from .inlining import inlined_into
from .intervals import Analysis, Span
from .normalize import inlined
from .program import (
    Builder,
    Program,
    Stage,
    State,
    Update,
    Values,
    at,
    axes,
    counters,
    own,
    put,
    sources_of,
    with_values,
    without,
)
from .recurrences import as_recurrence, step_count, unflattened
from .regions import with_boxes
from .simplify import simplify, substitute


def scans_of(program: Program) -> dict[str, dict[str, State]]:
    scans: dict[str, dict[str, State]] = {}
    for name, state in program.states.items():
        scans.setdefault(state.scan, {})[name] = state
    return scans


def outermost_scans(program: Program) -> list[str]:
    """Those in no other's step, producers first."""
    scans, states = scans_of(program), program.states
    reach = {
        scan: {states[name].scan for name in program.upstream(parts) if name in states}
        for scan, parts in scans.items()
    }
    depth = {state.scan: state.depth for state in states.values()}
    free = [s for s in scans if not any(depth[o] < depth[s] and s in reach[o] for o in reach[s])]
    return sorted(free, key=lambda scan: len(reach[scan]))


def step_of(program: Program, scan: str) -> set[str]:
    """The stages, and the inner scans' states, that lie between its states and their `next`."""
    parts = scans_of(program)[scan]
    depth = next(iter(parts.values())).depth
    outer = {name for name, state in program.states.items() if state.depth <= depth}
    needed = program.upstream(sources_of(state.next for state in parts.values()), outer)
    return (set(needed) & program.downstream(parts, outer)) - outer


def is_read_before_its_end(program: Program, scan: str) -> bool:
    """By anything but its own steps."""
    parts = scans_of(program)[scan]
    readers, inside = [*program.outputs], {*parts, *step_of(program, scan)}
    for name in program.upstream([*sources_of(readers), *program.states.keys() - inside], parts):
        if name not in parts and name not in program.inputs:
            state = program.states.get(name)
            readers += [state.initial, state.next] if state else [program.stages[name]]
    reads = ((e, parts.get(e.detail[0])) for reader in readers for e in reader.loads())
    return any(state and e.args[state.axis] is not state.last for e, state in reads)


def one_step(program: Program, scan: str) -> Values | None:
    """Its next states in terms of the present ones, if each point needs only its own."""
    parts, inside = scans_of(program)[scan], step_of(program, scan)
    if len({(state.next.box, state.axis) for state in parts.values()}) > 1:
        return None
    if not all(name in program.stages and program.stages[name].is_map for name in inside):
        return None
    builder = Builder(program.stages)

    def whole(stage: Stage) -> Stage:
        return inlined_into(builder, stage, lambda read: read.detail[0] in inside)

    for name in (name for name in program.stages if name in inside):
        builder.stages[name] = whole(program.stages[name])
    steps = [whole(state.next) for state in parts.values()]
    reads = [e for step in steps for e in step.loads() if e.detail[0] in parts]
    if any(e.args != parts[e.detail[0]].before() for e in reads):
        return None
    return tuple(step.values[0] for step in steps)


def read_back(program: Program, scan: str) -> dict[str, Values]:
    """The stages that are a next state, as reads of that state."""
    found, inside = dict[str, Values](), step_of(program, scan)
    for name, state in scans_of(program)[scan].items():
        (value,) = state.next.values
        stage = program.stages.get(value.detail[0]) if value.op == "load" else None
        if stage and value.detail[0] in inside and len(stage.values) == 1:
            spans = tuple(state.next.ranges.get(index) for index in value.args)
            if spans == stage.box and sorted(value.args, key=id) == sorted(state.next.axes, key=id):
                moved = dict(zip(value.args, stage.axes, strict=True))
                found[value.detail[0]] = (substitute(load(name, state.after(), state.type), moved),)
    return found


def with_updates(program: Program, apart: Container[str] = ()) -> Program:
    """Each scan that one update can hold becomes one, unless it is `apart` and has a history."""
    while True:
        for scan in scans_of(program):
            timed = is_read_before_its_end(program, scan)
            if not (timed and scan in apart) and (values := one_step(program, scan)):
                program = _as_update(program, scan, values, timed)
                break
        else:
            return program


def _as_update(program: Program, scan: str, values: Values, timed: bool) -> Program:
    parts = scans_of(program)[scan]
    state = next(iter(parts.values()))
    point, d, (step,) = state.next.axes, state.axis, counters(1)

    def kept(index: Values) -> Values:
        """Where the last state is all that matters, each step overwrites the one before."""
        return index if timed else without(index, [d])

    moved = dict(zip(kept(point), axes(len(kept(point))), strict=True))
    moved[point[d]] = simplify(state.steps.low + state.steps.high - step) if state.reverse else step
    reads = {
        load(name, state.before(), part.type): own(kept(state.before()), part.type, number)
        for number, (name, part) in enumerate(parts.items())
    }
    update = Update(
        (state.steps,),
        tuple(substitute(index, moved) for index in kept(state.after())),
        tuple(substitute(replaced(value, reads), moved) for value in values),
    )
    moved[point[d]] = state.first
    initial = tuple(substitute(part.initial.values[0], moved) for part in parts.values())
    box = state.box if timed else without(state.box, [d])
    stages = {**program.stages, scan: Stage(box, initial, update, label=state.next.label)}
    for name, each in read_back(program, scan).items() if timed else ():
        stages[name] = replace(stages[name], values=each)
    held = {
        name: (load(scan, kept(point), part.type, number),)
        for number, (name, part) in enumerate(parts.items())
    }
    return with_values(replace(program, stages=stages), held)


def with_states(program: Program, chosen: Callable[[str, Stage], bool]) -> Program:
    """The chosen folds, and the chosen scans that look back by one step along one axis."""
    builder, states = Builder(program.stages), dict(program.states)
    finals: dict[str, tuple[int, Expr, Values]] = {}
    for name, stage in program.stages.items():
        if not (stage.update and not stage.update.combine and chosen(name, stage)):
            continue
        scan = f"@{len(program.inputs)}_{len(states)}"
        names = [f"{scan}.{number}" for number in range(len(stage.values))]
        found = (_fold if stage.is_pointwise else _scan)(program, stage, names)
        if found is None:
            continue
        d, reverse, initial, step = found
        steps, times = builder.define(step), step.box[d]
        start = put(step.box, d, Span(*[simplify(times.high + 1) if reverse else times.low] * 2))
        depth = 1 + max((state.depth for state in program.states.values()), default=-1)
        for part, first, new in zip(names, initial, steps, strict=True):
            definitions = (
                replace(step, box=b, values=(v,)) for b, v in ((start, first), (step.box, new))
            )
            states[part] = State(scan, depth, d, reverse, *definitions)
        last = tuple(load(n, states[n].when(states[n].last), states[n].type) for n in names)
        builder.stages[name] = Stage(stage.box, last if stage.is_pointwise else steps)
        finals[name] = d, times[not reverse], last

    def from_the_end(e: Expr) -> Expr:
        if e.op != "load" or e.detail[0] not in finals:
            return e
        d, time, last = finals[e.detail[0]]
        return at(last[e.detail[1]], e.args) if e.args[d : d + 1] == (time,) else e

    if not finals:
        return program
    program = replace(program, stages=builder.stages, states=states)
    program = with_values(program.map(lambda stage: stage.transform(from_the_end)), {})
    return with_boxes(inlined(program, lambda read: _is_alias(program.stages[read.detail[0]])))


def _with_elements(end: Expr) -> Expr:
    """As it is when no size is 0, which is how its readers spell it."""
    plain = Analysis({}, 1)
    choices = {"min": plain.least, "max": plain.greatest}
    return simplify(transform(end, lambda e: choices[e.op](*e.args) if e.op in choices else e))


def _is_alias(stage: Stage) -> bool:
    return stage.is_map and not stage.label and all(value.op == "load" for value in stage.values)


_Parts = tuple[int, bool, Values, Stage] | None  # The axis, `reverse`, the start, and the step.


def _fold(_: Program, stage: Stage, names: list[str]) -> _Parts:
    """Along a new last axis."""
    update = stage.update
    assert update
    point = axes(len(stage.box) + 1)
    before = [load(name, point, v.type) for name, v in zip(names, stage.values, strict=True)]
    moved = {own(stage.axes, e.type, number): e for number, e in enumerate(before)}
    moved |= dict(zip(update.counters, unflattened(point[-1], update.loops), strict=True))
    pairs = zip(update.values, before, strict=True)
    values = tuple(select(replaced(update.where, moved), replaced(v, moved), b) for v, b in pairs)
    box = (*stage.box, Span(const(0), simplify(apply("sub", step_count(update.loops), 1))))
    return len(stage.box), False, stage.values, Stage(box, values, label=stage.label)


def _scan(program: Program, stage: Stage, names: list[str]) -> _Parts:
    """Every point becomes a step; those that the update skips keep their initial values."""
    update, recurrence = stage.update, as_recurrence(stage)
    assert update
    if not recurrence or len(update.loops) > 1 or len(update.pure) + 1 < len(stage.box):
        return None
    ((d, sign),) = recurrence.walks
    if any(offsets[d] != -sign for offsets in recurrence.behind.values()):
        return None
    earlier = put(stage.axes, d, simplify(stage.axes[d] + (sign < 0)))
    counter, exists = recurrence.step_at(stage.axes)
    reads = {
        read: load(names[read.detail], earlier, read.type)
        if read in recurrence.behind
        else at(stage.values[read.detail], read.args)
        for read in stage.own_reads()
    }
    where, *values = (
        substitute(replaced(e, reads), counter) for e in (update.where, *update.values)
    )
    values = [select(exists & where, *pair) for pair in zip(values, stage.values, strict=True)]
    box = put(stage.box, d, Span(*(_with_elements(end) for end in stage.box[d])))
    step = Stage(box, tuple(map(simplify, values)), label=stage.label)
    analysis = Analysis(step.ranges, 1)
    inside = (
        analysis.proves(span.holds(index))
        for read in step.loads()
        if read.detail[0] not in names
        for index, span in zip(read.args, program.box_of(read.detail[0]), strict=True)
    )
    if exists is TRUE or not all(inside):
        return None
    return d, sign < 0, tuple(const(0, value.type) for value in values), step
