"""The vector-Jacobian product of a Program, stage by stage from its outputs."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, cast, const, is_float, load, select, walk
from ..ir.expr import replace as replaced
from ..ir.intervals import Ranges
from ..ir.program import Builder, Input, Program, Stage, Update, Values, at, identity, own, rewrite
from ..ir.regions import tidied
from ..ir.simplify import simplify, substitute
from ..ir.widths import Widths
from .budget import Budget, without_sparse_stages
from .cotangents import Activity, Cotangent, pull_back, refusal, times, total
from .recurrences import Scan, as_scan, by_winner, with_history
from .solving import Flow
from .tape import Move, Tape
from .transposition import Transposer


def gradients(
    program: Program,
    upstream: Sequence[str],
    wanted: Sequence[str],
    estimates: Estimates,
    widths: Widths,
) -> Program:
    """`upstream` names a new input for each floating output, and `wanted` are inputs."""
    budget = Budget(program, estimates, widths)
    program = _with_plain_updates(without_sparse_stages(program, budget), wanted)
    floating = [output for output in program.outputs if is_float(output.values[0].type)]
    sweep, inputs = _Sweep(program, wanted, budget), dict(program.inputs)
    for name, output in zip(upstream, floating, strict=True):
        (value,) = output.values
        inputs[name] = Input(value.type, output.box)
        # The run time passes zeros for an output that was not used.
        cotangent = Cotangent(load(name, output.axes, value.type), masked=len(floating) > 1)
        sweep.send([(value, cotangent)], output.ranges, output.label)
    for name in reversed(list(program.stages)):
        sweep.undo(name)
    outputs = [sweep.gradient(name) for name in wanted]
    result = sweep.builder.finish(replace(program, inputs=inputs), map(tidied, outputs))
    return rewrite(result, lambda builder, _, stage: builder.define(tidied(stage)))


def _with_plain_updates(program: Program, wanted: Sequence[str]) -> Program:
    """Turns folds into scans, and choices into reads of the winner."""
    activity = Activity(wanted)
    varied = {name for name, stage in program.stages.items() if activity.note(name, stage)}

    def change(builder: Builder, name: str, stage: Stage) -> Values:
        if name not in varied or not stage.update or stage.update.combine or _is_opaque(stage):
            return builder.define(stage)
        if as_scan(stage):
            return builder.define(stage)
        rewritten = by_winner(builder, stage)
        return rewritten or (with_history if stage.is_pointwise else Builder.define)(builder, stage)

    return rewrite(program, change)


def _is_opaque(stage: Stage) -> bool:
    return any(e.op == "scatter_gather" for e in walk(stage.expressions()))


class _Sweep:
    def __init__(self, program: Program, wanted: Sequence[str], budget: Budget) -> None:
        self.builder = Builder(program.stages)
        self._program, self._budget, self._activity = program, budget, Activity(wanted)
        self._own = {name: self._activity.note(name, s) for name, s in program.stages.items()}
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
            if scan := as_scan(stage):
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
        self, scan: Scan, results: Values, cotangents: dict[int, Cotangent]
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
