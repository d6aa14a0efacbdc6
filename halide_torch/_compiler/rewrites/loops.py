"""Puts a Program's scans into loops, with the stages that read them, so that few states are kept.

A loop takes a slice of a parallel axis, a chunk of time, or one step. Each leaves a Program for
its body, one that comes before it and one that comes after, and those are treated in the same way.
"""

import collections
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..ir.costs import CACHED_ELEMENTS
from ..ir.costs import steps as steps_in
from ..ir.estimates import Estimates
from ..ir.expr import INDEX, Expr, apply, const, node, size
from ..ir.intervals import Span
from ..ir.program import Box, Program, State, Values, sources_of
from ..ir.regions import confined
from ..ir.routines import Allocate, Routine, Run, Statement
from ..ir.scans import one_step, outermost_scans, scans_of, with_updates
from ..ir.segments import tables_in_segments
from ..ir.simplify import simplify, substitute
from .alignment import Alignment
from .pieces import first_piece, stored_first
from .setting import Setting
from .storage import dwarfs_the_tensors, is_a_contraction, tensor_elements
from .sums import quotient_up
from .tables import always_reads
from .turns import Cut, Turns

LONGEST_IN_A_TILE = 4096  # Steps. The CPU keeps the history of a shorter update in its tiles.
_SMALL, _LARGE = 1 / 8, 2  # Times the elements of all the tensors.
_FEWEST_STEPS, _FEWEST_IN_AN_UPDATE = 8, 64  # In a chunk.
_BAND, _BAND_ON_A_GPU = 1 << 18, 1 << 22  # Elements.
_FEWEST_ROWS, _COSTLY = 64, 16  # In a band; and the terms of each element.
_STATE_IN_THE_CACHE = 1 << 15
_STATE_IN_A_SLICE, _FEWEST_SLICES, _MOST_SLICES = 1 << 12, 4, 256


def has_a_large_history(box: Box, program: Program, estimates: Estimates) -> bool:
    """Whether every state of a scan is too much to keep."""
    return estimates.points(box) > _LARGE * tensor_elements(program, estimates)


def large_scans(program: Program, estimates: Estimates) -> set[str]:
    return {
        state.scan
        for state in program.states.values()
        if estimates.points(state.box) > CACHED_ELEMENTS
        and has_a_large_history(state.box, program, estimates)
    }


def routine_of(program: Program, places: Values, setting: Setting) -> tuple[Routine, Setting]:
    """The Setting knows the sizes that its loops define."""
    planner = _Planner(program, setting)
    routine = planner.whole(program, places)
    if len(routine) > 1 and setting.derived and not setting.machine.gpu:
        # Within a turn, nothing shows any longer which reads stay in their tensors.
        planner = _Planner(program, setting)
        routine = planner.whole(confined(program), places)
    return routine, replace(
        setting, estimates=planner.sizes, most=planner.most, extremes=planner.extremes
    )


@dataclass(frozen=True)
class _Nest:
    """What the loops around a Program have done to it."""

    sliced: bool = False
    in_a_table: bool = False  # They cut one; and then so finely that they are done.
    banded: bool = False
    chunked: frozenset[str] = field(default_factory=frozenset)


class _Planner:
    def __init__(self, program: Program, setting: Setting) -> None:
        self.sizes, self.most, self._machine = (
            setting.estimates,
            dict(setting.most),
            setting.machine,
        )
        self._setting, self._tensors = setting, tensor_elements(program, self.sizes)
        self._numbers, self.extremes = itertools.count(), dict[Expr, Expr]()
        steps = {state.scan: self.sizes.extent(state.steps) for state in program.states.values()}
        large = large_scans(program, self.sizes)
        self.large = {
            scan
            for scan in large
            if steps[scan] >= 2 * self._chunk(program, scan)
            if self._machine.gpu or steps[scan] > LONGEST_IN_A_TILE or not one_step(program, scan)
        }

    def whole(self, program: Program, places: Values) -> list[Statement]:
        """Small products of matrices that a step needs, and that need no state, are found once."""
        stepwise = [s for s in program.states.values() if not one_step(program, s.scan)]
        needed = set(program.upstream(sources_of(state.next for state in stepwise)))
        needed -= program.downstream(program.states)
        early = [
            name
            for name, stage in program.stages.items()
            if name in needed and is_a_contraction(stage, self.sizes)
            if self.sizes.points(stage.box) <= _SMALL * self._tensors
        ]
        statements, program = (
            stored_first(program, early, "halide_torch_early") if early else ([], program)
        )
        return statements + self.lowered(program, places, _Nest())

    def lowered(self, program: Program, places: Values, nest: _Nest) -> list[Statement]:
        if not program.outputs:
            return []
        if not self._outgrows_the_cache(program) or not self._parallel_axes(
            program, tuple(scans_of(program))
        ):
            program = with_updates(program, self.large - nest.chunked)
        if not program.states:
            return self._in_bands(program, places, nest) or self._in_pieces(program, places)
        scans = outermost_scans(program)
        stepwise = not all(one_step(program, scan) for scan in scans)
        if (stepwise and not nest.sliced) or self._outgrows_the_cache(program):
            for chosen in dict.fromkeys([tuple(scans), tuple(scans[-1:])]):
                if found := self._parallel_axes(program, chosen):
                    return self._in_slices(program, places, nest, found)
        return self._in_time(program, places, nest, scans)

    def _in_pieces(self, program: Program, places: Values) -> list[Statement]:
        statements, derived = list[Statement](), self._setting.derived
        if not self._machine.gpu and all(always_reads(s, derived) for s in program.every_stage()):
            while names := first_piece(program, self.sizes):
                prefix = f"halide_torch_piece{next(self._numbers)}"
                piece, program = stored_first(program, names, prefix)
                statements += piece
        return [*statements, Run.of(program, places)]

    def _turns(self, span: Span, length: int, parallel: bool, reverse: bool = False) -> Turns:
        name = f"halide_torch_{'slice' if parallel else 'turn'}{next(self._numbers)}"
        counter, start = (node("scalar", INDEX, detail=name + part) for part in ("", "_start"))
        count, held = quotient_up(span.extent, length), const(length)
        number = simplify(count - 1 - counter) if reverse else counter
        leaves = {start: simplify(span.low + number * length)}
        for leaf, most in ((counter, count), (start, apply("max", -span.low, span.high))):
            self.extremes[leaf] = substitute(most, self.extremes)
        if not self.sizes.divides(length, span):
            self.extremes[held := size(symbol := f"{name}_length")] = const(length)
            leaves[held], self.most[held] = apply("min", span.high + 1 - start, length), length
            sizes, limits = self.sizes.sizes, self.sizes.limits
            self.sizes = Estimates({**sizes, symbol: length}, {**limits, symbol: (1, length)})
        return Turns(counter, count, parallel, leaves, number, start, held)

    def _outgrows_the_cache(self, program: Program) -> bool:
        """Products of matrices around a large state run best on one slice of it at a time."""
        each = max(map(self._points_in_a_step, program.states.values()), default=0)
        products = (is_a_contraction(stage, self.sizes) for stage in program.stages.values())
        return not self._machine.gpu and each > _STATE_IN_THE_CACHE and any(products)

    def _parallel_axes(
        self, program: Program, scans: tuple[str, ...]
    ) -> list[tuple[Span, Alignment]]:
        """The outermost two along which no step reads a neighbour."""
        found: list[tuple[Span, Alignment]] = []
        states = {name: state for name, state in program.states.items() if state.scan in scans}
        widest = max(reversed(states.values()), key=lambda state: len(state.box))
        for d, span in reversed(list(enumerate(widest.box))):
            if d == widest.axis or self.sizes.most(span) < 2 or len(found) == 2:
                continue
            seeds: dict[str, int] = {}
            for name, state in states.items():
                alike = [e for e, its in enumerate(state.box) if its == span and e != state.axis]
                seeds |= (
                    {name: d if d in alike and state.box == widest.box else alike[-1]}
                    if alike
                    else {}
                )
            if (alignment := Alignment(program, span, seeds, seeds)).holds:
                found.append((span, alignment))
        return found

    def _in_slices(
        self, program: Program, places: Values, nest: _Nest, axes: list[tuple[Span, Alignment]]
    ) -> list[Statement]:
        sizes, (span, alignment) = self.sizes, axes[0]
        states = (s for name, s in program.states.items() if name in alignment.axes)
        each = sum(map(self._points_in_a_step, states)) / sizes.extent(span)
        length = min(_STATE_IN_A_SLICE / each, sizes.extent(span) / _FEWEST_SLICES)
        length = max(length, sizes.extent(span) / _MOST_SLICES, 1)
        if any(axis == 0 for name, (axis, _) in alignment.axes.items() if name in program.states):
            length = max(length, 2 * self._machine.lanes)
        # If its slices are cut again, the threads go to whichever loop has more turns.
        turns = [sizes.extent(each_span) for each_span, _ in axes]
        again = each > _STATE_IN_THE_CACHE and self._outgrows_the_cache(program)
        parallel = not nest.sliced and not (again and turns[0] < min(turns[-1], _FEWEST_SLICES))
        cut = Cut(program, span, self._turns(span, 1 << int(math.log2(length)), parallel))
        after = cut.follow(alignment, places, lambda _: True)
        return self._assembled(
            cut, alignment, after, nest, replace(nest, sliced=nest.sliced or parallel)
        )

    def _in_bands(self, program: Program, places: Values, nest: _Nest) -> list[Statement]:
        """A costly table of pairs is computed a band of rows at a time, with all that reads it.

        The CPU's tiles do that by themselves, unless the table is read along both of its axes.
        """
        setting, sizes = self._setting, self.sizes
        if nest.banded or not (setting.derived or self._machine.gpu):
            return []
        room = max(self._tensors / 2, _BAND_ON_A_GPU) if self._machine.gpu else _BAND
        huge = {n for n, s in program.stages.items() if dwarfs_the_tensors(s, program, sizes)}
        tables = {
            name
            for name, stage in program.stages.items()
            if name in huge or (nest.in_a_table and sizes.points(stage.box) > 2 * room)
        } - tables_in_segments(program)
        costly: dict[Box, list[str]] = collections.defaultdict(list)
        for name, stage in program.stages.items():
            if (
                name in tables
                and stage.update
                and stage.is_pointwise
                and not self._is_read_once(program, name)
            ):
                costly[stage.box] += [name] * (sizes.points(stage.update.loops) >= _COSTLY)
        for box, names in costly.items():
            bounded = all(span.bounded for span in box)
            if not (names and bounded) or math.prod(map(sizes.most, box)) <= room:
                continue
            for d in (d for d in reversed(range(len(box))) if sizes.most(box[d]) > 1):
                alignment = Alignment(program, box[d], dict.fromkeys(names, d), names)
                if not alignment.holds:
                    alignment = Alignment(program, box[d], {names[0]: d}, names[:1])
                length = room / sizes.points(box) * sizes.extent(box[d])
                is_last = bool(alignment.sums) or length >= 1 or d < 2
                length = max(length, _FEWEST_ROWS if is_last else 1)
                if sizes.most(box[d]) <= length:
                    continue
                cut = Cut(program, box[d], self._turns(box[d], 1 << int(math.log2(length)), False))
                # A sum of a tensor's size is kept, or the table would be computed again for it.
                never_kept = tables - (alignment.sums.keys() - huge)
                after = cut.follow(alignment, places, lambda _: True, never_kept)
                if cut.has_results:
                    return self._assembled(
                        cut, alignment, after, nest, replace(nest, banded=is_last, in_a_table=True)
                    )
        return []

    def _is_read_once(self, program: Program, name: str) -> bool:
        """By a reduction, which then computes it where it is needed."""
        readers = [s for s in program.every_stage() for source in sources_of([s]) if source == name]
        points = self.sizes.points(program.stages[name].box)
        return (
            len(readers) == 1
            and bool(readers[0].update)
            and steps_in(readers[0], self.sizes) <= points
        )

    def _points_in_a_step(self, state: State) -> float:
        return self.sizes.points(state.next.box) / self.sizes.extent(state.steps)

    def _chunk(self, program: Program, scan: str) -> int:
        """The states that are kept and those in a chunk are fewest at the square root."""
        parts = list(scans_of(program)[scan].values())
        steps = max(math.sqrt(self.sizes.extent(parts[0].steps)) / 2, _FEWEST_STEPS)
        if one_step(program, scan):
            fitting = 8 * CACHED_ELEMENTS / sum(map(self._points_in_a_step, parts))
            steps = max(steps, fitting, _FEWEST_IN_AN_UPDATE)
        return 1 << int(math.log2(steps))

    def _family(self, program: Program, scans: list[str]) -> tuple[list[str], Alignment]:
        """The last scan, after the others whose steps can be taken again beside its own."""
        parts = scans_of(program)
        span = next(iter(parts[scans[-1]].values())).steps
        alike = [s for s in scans if next(iter(parts[s].values())).steps == span]
        for family in (alike, scans[-1:]):
            seeds = {name: state.axis for scan in family for name, state in parts[scan].items()}
            if (alignment := Alignment(program, span, seeds, parts[scans[-1]])).holds:
                break
        assert alignment.holds, "a step reads a state at another time"
        return family, alignment

    def _in_time(
        self, program: Program, places: Values, nest: _Nest, scans: list[str]
    ) -> list[Statement]:
        family, alignment = self._family(program, scans)
        large, chunk = [scan for scan in family if scan in self.large], 1
        long = [scan for scan in large if scan not in nest.chunked]
        if long and (len(family) > 1 or one_step(program, family[0])):
            chunk = min(self._chunk(program, scan) for scan in long)
        cut = self._cut(program, family[-1], chunk)
        in_a_turn = chunk * sum(map(self._points_in_a_step, program.states.values()))
        # What reads a small history runs faster afterwards, over all the steps at once.
        after = cut.follow(
            alignment if large else None, places, lambda box: self.sizes.points(box) <= in_a_turn
        )
        return self._stepped(cut, family, alignment, chunk, after, nest, {})

    def _cut(self, program: Program, scan: str, chunk: int) -> Cut:
        state = next(iter(scans_of(program)[scan].values()))
        return Cut(
            program, state.steps, self._turns(state.steps, chunk, False, state.reverse), scan
        )

    def _stepped(
        self,
        cut: Cut,
        family: list[str],
        alignment: Alignment,
        chunk: int,
        after: tuple[Program, Values] | None,
        nest: _Nest,
        kept: dict[str, Mapping[str, Allocate]],
    ) -> list[Statement]:
        """`kept` names the buffers of the scans that have left a state for each chunk."""
        program, statements = cut.program, list[Statement]()
        for scan in cut.restarted(family[:-1]):
            if scan not in kept:
                earlier = self._cut(program, scan, chunk)
                kept[scan] = earlier.carry(slots="chunks")
                upstream = program.upstream(kept[scan])
                own = [s for s in family if not scans_of(program)[s].keys().isdisjoint(upstream)]
                own, its = self._family(program, own)
                statements += self._stepped(earlier, own, its, chunk, None, nest, kept)
            cut.resume(scan, kept[scan])
        inner = replace(nest, chunked=nest.chunked | set(family))
        return statements + self._assembled(cut, alignment, after, nest, inner)

    def _assembled(
        self,
        cut: Cut,
        alignment: Alignment,
        after: tuple[Program, Values] | None,
        outer: _Nest,
        inner: _Nest,
    ) -> list[Statement]:
        body = cut.body(alignment)
        return [
            *cut.allocations,
            *self.lowered(*cut.before(), outer),
            cut.turns.around(self.lowered(*body, inner)),
            *(self.lowered(*after, outer) if after else ()),
        ]
