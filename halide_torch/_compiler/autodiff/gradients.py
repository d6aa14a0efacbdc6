"""The vector-Jacobian product of a Program, stage by stage from its outputs."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..._spec.operators import Argument
from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, cast, const, is_const, is_float, load, select, walk
from ..ir.expr import replace as replaced
from ..ir.intervals import Analysis, Ranges, Span
from ..ir.program import (
    Box,
    Builder,
    Input,
    Program,
    Stage,
    State,
    Update,
    Values,
    at,
    identity,
    own,
    rewrite,
)
from ..ir.recurrences import Recurrence, as_recurrence
from ..ir.regions import tidied, tidied_value
from ..ir.scans import with_states
from ..ir.simplify import simplify, substitute
from ..ir.widths import Widths
from .broadcasts import with_broadcasts_staged
from .budget import Budget, without_sparse_stages
from .cotangents import Activity, Cotangent, pull_back, refusal, times, total
from .solving import Flow
from .tape import Move, Tape
from .transposition import Transposer
from .winners import by_winner


def gradients(
    program: Program,
    upstream: Sequence[Argument],
    wanted: Sequence[str],
    estimates: Estimates,
    widths: Widths,
) -> Program:
    """`upstream` has a new input for each floating output, and `wanted` are inputs."""
    budget = Budget(program, estimates, widths)
    program = _with_plain_updates(without_sparse_stages(program, budget), wanted)
    program = with_broadcasts_staged(program, wanted)
    floating = [output for output in program.outputs if is_float(output.values[0].type)]
    sweep, inputs = _Sweep(program, wanted, budget), dict(program.inputs)
    recalled: dict[Expr, Expr] = {}
    several = sum(not argument.saved for argument in upstream) > 1
    for argument, output in zip(upstream, floating, strict=True):
        name, (value,) = argument.name, output.values
        inputs[name] = Input(value.type, output.box)
        if argument.saved:
            recalled[value.args[0] if value.op == "cast" else value] = load(
                name, output.axes, value.type
            )
            continue
        # The run time passes zeros for an output that was not used.
        cotangent = Cotangent(load(name, output.axes, value.type), masked=several)
        sweep.send([(value, cotangent)], output.ranges, output.label)
    # A state's cotangent is a state too, and so has a name before it has a definition.
    mark = f"'{len(inputs)}"
    varied = [name for name in program.states if sweep.enter(name, name + mark)]
    for name in reversed(list(program.stages)):
        sweep.undo(name)
    states = {**program.states, **{name + mark: sweep.adjoint(name, mark) for name in varied}}
    outputs = [sweep.gradient(name) for name in wanted]
    program = replace(program, inputs=inputs, outputs=tuple(outputs), states=states)
    program = replace(program, stages=sweep.builder.stages).with_roots(tidied)
    program = _with_saved_values(program, recalled)
    return rewrite(program, lambda builder, _, stage: builder.define(tidied(stage)))


def _with_saved_values(program: Program, recalled: Mapping[Expr, Expr]) -> Program:
    """Each key is how an output read its stage. A shared stage has no axis for the batch."""
    held = {
        read.detail: (read.args, value)
        for read, value in recalled.items()
        if read.op == "load" and all(index.op == "var" for index in read.args)
    }

    def change(e: Expr) -> Expr:
        if e.op != "load" or e.detail not in held:
            return e
        point, value = held[e.detail]
        moved = dict.fromkeys(value.args, const(0)) | dict(zip(point, e.args, strict=True))
        return cast(e.type, substitute(value, moved))

    return program.map(lambda stage: stage.transform(change)) if held else program


def _with_plain_updates(program: Program, wanted: Sequence[str]) -> Program:
    """Turns folds into scans, and choices into reads of the winner."""

    def awkward(program: Program) -> set[str]:
        own = Activity(program, wanted).own
        return {
            name
            for name, stage in program.stages.items()
            if own[name] and stage.update and not stage.update.combine
            if not (_is_opaque(stage) or as_recurrence(stage))
        }

    def change(builder: Builder, name: str, stage: Stage) -> Values:
        return (name in chosen and by_winner(builder, stage)) or builder.define(stage)

    chosen = awkward(program)
    program = rewrite(program, change)
    # Of the replay that finds a winner only integers are read, so it needs no history.
    folds = {e.detail[0] for s in program.every_stage() for e in s.loads() if is_float(e.type)}
    folds &= awkward(program)
    return with_states(program, lambda name, stage: name in folds and stage.is_pointwise)


def _is_opaque(stage: Stage) -> bool:
    return any(e.op == "scatter_gather" for e in walk(stage.expressions()))


class _Sweep:
    def __init__(self, program: Program, wanted: Sequence[str], budget: Budget) -> None:
        self.builder = Builder(program.stages)
        self._program, self._budget, self._activity = program, budget, Activity(program, wanted)
        self._own = self._activity.own
        self._flows: dict[tuple[str, int], list[Flow]] = collections.defaultdict(list)

    def send(
        self,
        seeds: Iterable[tuple[Expr, Cotangent]],
        ranges: Ranges,
        label: str,
        known: Mapping[Expr, Expr] | None = None,
    ) -> None:
        """Makes flows to other buffers. `known` has a value for each read of the stage itself."""
        seeds, known = list(seeds), known or {}
        varied = self._activity.varied(root for root, _ in seeds)

        def share(value: Expr) -> Expr:
            return self.builder.map(value, ranges, f"{label}'s gradient")

        for read, cotangent in pull_back(seeds, varied, label, known, share).items():
            index = tuple(substitute(i, known) for i in read.args)
            self._flows[read.detail].append(Flow(index, dict(ranges), cotangent))

    def gradient(self, name: str) -> Stage:
        source, label = self._program.inputs[name], f"{name}'s gradient"
        transposer = Transposer(self.builder, self._budget, label)
        gathered = transposer.gathered(self._flows[name, 0], source.box)
        value = gathered.stored().value if gathered else const(0, source.type)
        return Stage(source.box, (value,), label=label)

    def enter(self, name: str, adjoint: str) -> bool:
        """Sends a state's cotangent into its definitions, if it has one."""
        state = self._program.states[name]
        if (name, 0) not in self._activity.buffers or not is_float(state.type):
            return False
        for stage, index in ((state.next, state.after()), (state.initial, state.initial.axes)):
            cotangent = Cotangent(load(adjoint, index, state.type), masked=True)
            self.send([(stage.values[0], cotangent)], stage.ranges, stage.label)
        return True

    def adjoint(self, name: str, mark: str) -> State:
        """What flows into a state at each position, which is a scan the other way."""
        state = self._program.states[name]
        label = f"{state.next.label}'s gradient"
        transposer = Transposer(self.builder, self._budget, label)
        read = Span(*(simplify(end + state.reverse) for end in state.steps))

        def misses_the_last(flow: Flow) -> bool:
            return Analysis(flow.ranges).span(flow.index[state.axis]) == read

        # Only the steps close the cycle, so the last position must not mention their flows.
        parts = []
        for early, box in ((False, state.box), (True, state.along(read))):
            flows = [flow for flow in self._flows[name, 0] if misses_the_last(flow) == early]
            parts.append(transposer.gathered(flows, box))

        def at_index(chosen: Sequence[Cotangent | None], index: Values, box: Box) -> Stage:
            ranges = dict(zip(state.next.axes, box, strict=True))
            moved = [part.map(lambda e: at(e, index)).stored() for part in chosen if part]
            values = [tidied_value(part.value, Analysis(ranges)) for part in moved]
            values = [value for value in values if not is_const(value, 0)] or [const(0, state.type)]
            return Stage(box, (functools.reduce(Expr.__add__, values),), label=label)

        initial = at_index(parts[:1], state.when(state.last), state.along(Span(*[state.last] * 2)))
        steps = at_index(parts, state.before(), state.next.box)
        return State(state.scan + mark, state.depth, state.axis, not state.reverse, initial, steps)

    def undo(self, name: str) -> None:
        stage = self._program.stages[name]
        flows = {i: self._flows[name, i] for i in self._own[name] if self._flows[name, i]}
        if flows and stage.extern:
            raise refusal(f"the extern stage '{stage.extern.function}'")
        if flows and _is_opaque(stage):
            raise refusal(f"the stage '{stage.label}', which uses hl.scatter or hl.gather")
        transposer = Transposer(self.builder, self._budget, f"{stage.label}'s gradient")
        gathered = {i: transposer.gathered(each, stage.box) for i, each in flows.items()}
        cotangents = {i: transposer.stored(c, stage.box) for i, c in gathered.items() if c}
        if not cotangents:
            return
        results = tuple(load(name, stage.axes, v.type, i) for i, v in enumerate(stage.values))
        known: dict[Expr, Expr] = {}
        if not stage.update:
            known = dict(zip(stage.values, results, strict=True))
        elif stage.update.combine:
            cotangents = {0: self._undo_terms(stage, stage.update, results[0], cotangents[0])}
        else:
            floats = [i for i in self._own[name] if is_float(stage.values[i].type)]
            zeros = {i: Cotangent(const(0, stage.values[i].type), masked=True) for i in floats}
            if scan := as_recurrence(stage):
                cotangents = self._undo_scan(scan, results, zeros | cotangents)
            else:
                cotangents = self._undo_steps(stage, stage.update, zeros | cotangents)
        seeds = [(stage.values[i], cotangent) for i, cotangent in cotangents.items()]
        self.send(seeds, dict(zip(stage.axes, stage.box, strict=True)), stage.label, known)

    # Each of these returns the cotangents of the values before the update.

    def _undo_terms(
        self, stage: Stage, update: Update, result: Expr, cotangent: Cotangent
    ) -> Cotangent:
        (term,), (initial,), reaches = update.values, stage.values, update.where
        before = cotangent
        if update.combine != "add":  # The ties share it.
            assert update.combine
            counts = ~(initial < result) & ~(initial > result)
            if initial is identity(update.combine, initial.type):
                counts = ~TRUE
            final = at(result, update.place)
            reaches = simplify(reaches & ~(term < final) & ~(term > final))
            tally = replace(update, values=(const(1),), where=reaches, combine="add")
            start = select(counts, const(1), 0)
            (ties,) = self.builder.define(replace(stage, values=(start,), update=tally))
            ties = select(result.equals(result), cast(result.type, ties), math.nan)
            share = times(cotangent, 1 / ties).value
            cotangent = cotangent._replace(value=self.builder.map(share, stage.ranges, stage.label))
            before = cotangent.within(counts)
        seed = cotangent.map(lambda e: at(e, update.place)).within(reaches)
        self.send([(term, seed)], _step_ranges(stage), stage.label)
        return before

    def _undo_scan(
        self, scan: Recurrence, results: Values, cotangents: dict[int, Cotangent]
    ) -> dict[int, Cotangent]:
        stage, update, components = scan.stage, scan.stage.update, list(cotangents)
        assert update
        # A point that was written earlier is final, and any other still has its initial value.
        found = {
            read: at((results if read in scan.behind else stage.values)[read.detail], read.args)
            for read in stage.own_reads()
        }
        runs = substitute(update.where, found)
        masked = len(components) > 1 or runs is not TRUE or cotangents[components[0]].masked

        def seeds(totals: Sequence[Expr]) -> list[tuple[Expr, Cotangent]]:
            pairs = zip(components, totals, strict=True)
            return [(update.values[i], Cotangent(value, runs, masked)) for i, value in pairs]

        types = [stage.values[i].type for i in components]
        carried = [own(update.place, type_, number) for number, type_ in enumerate(types)]
        varied = self._activity.varied(update.values, components)
        reads = pull_back(seeds(carried), varied, stage.label, found)
        loops, place = scan.backwards()
        parts = {i: [Cotangent(own(place, types[n], n))] for n, i in enumerate(components)}
        for read in (read for read in scan.behind if read in reads):
            reader = [p - offset for p, offset in zip(place, scan.behind[read], strict=True)]
            values, exists = scan.step_at(tuple(reader))
            values |= {e: own(reader, e.type, e.detail) for e in carried}
            moved = reads[read].map(functools.partial(substitute, replacements=values))
            parts[read.detail].append(moved.within(exists))
        totals = tuple(cotangent.value for cotangent in cotangents.values())
        if any(len(each) > 1 for each in parts.values()):
            reverse = Update(loops, place, tuple(total(each).value for each in parts.values()))
            label = f"{stage.label}'s gradient"
            totals = self.builder.define(Stage(stage.box, totals, reverse, label=label))

        # Reads of initial values pass their cotangents on like any other expression.
        initial = {read: value for read, value in found.items() if read not in scan.behind}
        steps = [(replaced(v, initial), c) for v, c in seeds([at(t, update.place) for t in totals])]
        self.send(steps, _step_ranges(stage), stage.label, found)
        values, exists = scan.step_at(stage.axes)
        untouched = simplify(~(exists & substitute(runs, values)))
        pairs = zip(components, totals, strict=True)
        return {i: Cotangent(value, untouched, masked) for i, value in pairs}

    def _undo_steps(
        self, stage: Stage, update: Update, cotangents: dict[int, Cotangent]
    ) -> dict[int, Cotangent]:
        tape, components = Tape(self.builder, stage), list(cotangents)
        found = tape.record()
        runs, slot = substitute(update.where, found), tape.slot(0, 1)
        start = tuple(cotangent.value for cotangent in cotangents.values())

        def seeds(totals: Iterable[Expr]) -> list[tuple[Expr, Cotangent]]:
            pairs = zip(components, totals, strict=True)
            return [(update.values[i], Cotangent(value, runs, True)) for i, value in pairs]

        def address(index: Values) -> Expr:
            return tape.address([replaced(i, found) for i in index])

        # A step takes the cotangent of the point that it overwrote, and hands it to what it read.
        place, zeros = address(update.place), tuple(const(0, v.type) for v in start)
        moves = [Move(slot, tape.held(place, start), runs), Move(place, zeros, runs)]
        varied = self._activity.varied(update.values, components)
        reads = pull_back(seeds(tape.held(slot, start)), varied, stage.label, found)
        for read in (read for read in reads if read.op == "self"):
            held = list(tape.held(address(read.args), start))
            held[components.index(read.detail)] += reads[read].value
            moves.append(Move(address(read.args), tuple(held), reads[read].where))
        played = tape.play(start, moves, 1, backwards=True)
        steps = seeds(tape.read(value, slot) for value in played)
        self.send(steps, _step_ranges(stage), stage.label, found)
        left = (tape.read(value, tape.address(stage.axes)) for value in played)
        return {i: Cotangent(value, masked=True) for i, value in zip(components, left, strict=True)}


def _step_ranges(stage: Stage) -> Ranges:
    assert stage.update
    steps = {*(stage.axes[d] for d in stage.update.pure), *stage.update.counters}
    return {variable: span for variable, span in stage.ranges.items() if variable in steps}
