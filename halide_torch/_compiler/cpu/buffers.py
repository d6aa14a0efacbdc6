"""The buffers' layouts, and copies in other layouts for the stages that read them many times."""

import collections
import dataclasses
from typing import NamedTuple

from ..ir.costs import evaluations, size, total_work
from ..ir.estimates import Estimates
from ..ir.expr import Expr, conjuncts, const, every, is_float, load, replace, select, walk
from ..ir.folds import all_ranges
from ..ir.intervals import Analysis, Ranges
from ..ir.program import Box, Program, Stage, axes
from ..ir.simplify import constant_of, simplify
from ..ir.stages import Stages
from ..ir.strides import CLAMPS, FOLDING, stride
from ..rewrites.sums import staged
from ..rewrites.tables import always_reads
from .borders import LARGE_STAGE
from .placement import CpuPlacement

_WORTH_A_COPY = 3  # Reads of each element.
_HEAVY = 100  # Work that counts as one read.
_MOST_INTERLEAVED = 16
_SPARSE = 1000  # Elements of a copy, for each read.
_MOST_PADDING = 4  # Times the row, with a little to spare for short ones.


class _Copy(NamedTuple):
    value: Expr
    axis: int  # The dense one.
    padded: bool


class Buffers:
    """The stages that have been placed so far."""

    def __init__(self, program: Program, estimates: Estimates, lanes: int) -> None:
        self.stages: Stages = {}
        self.placements: dict[str, CpuPlacement] = {}
        self._confined = program.confined
        self._copies: dict[tuple[Stage, int], str] = {}
        self._inputs, self._estimates, self._lanes = program.inputs, estimates, lanes

    def add(self, name: str, stage: Stage, placement: CpuPlacement, regular: bool) -> None:
        """A stage is `regular` if its loads are dense. Masking others takes LLVM minutes."""
        if not regular and placement.width > 1:
            row, step = stage.box[placement.axis], placement.width * placement.phases
            if self._estimates.most(row) >= 4 * step and not self._estimates.divides(step, row):
                placement = dataclasses.replace(placement, scalar_tail=True)
        self.stages[name], self.placements[name] = stage, placement

    def step(self, read: Expr, variable: Expr) -> float | None:
        """In elements, from one lane to the next. None unless it is known when compiling."""
        steps, d = [stride(index, variable) for index in read.args], self._dense_axis(read)
        along, *across = [steps.pop(d), *steps]
        if along is None or any(step != 0 for step in across[1:]) or None in across:
            return None
        if not any(across):
            return abs(along)
        packed = not self.is_input(read) or self._inputs[read.detail[0]].packed
        row = constant_of(self._box(read)[d].extent) if packed else None
        return abs(along + row * (across[0] or 0)) if row and row <= self._lanes else None

    def is_input(self, read: Expr) -> bool:
        return read.detail[0] in self._inputs

    def dense_index(self, read: Expr) -> Expr | None:
        return read.args[self._dense_axis(read)] if read.args else None

    def can_interleave(self, read: Expr, variable: Expr, ranges: Ranges) -> bool:
        """Whether rows of it could be read whole, one for each lane, and shuffled together."""
        index, lanes = self.dense_index(read), self._estimates.known(ranges[variable])
        if not (index and lanes and lanes <= _MOST_INTERLEAVED) or any(i.data for i in read.args):
            return False
        long = self._estimates.extent(self._box(read)[self._dense_axis(read)]) >= self._lanes
        return long and index.op == "var" and index is not variable

    def _with_interleaved(self, stage: Stage, variable: Expr) -> Stage:
        """What would be gathered from a few planes comes from a stage that has it side by side."""
        ranges, rows = all_ranges(stage), dict[Expr, set[Expr | None]]()
        for e in walk(stage.expressions()):
            rows[e] = set().union(*(rows[arg] for arg in e.args))
            if e.op == "load" and variable in e.variables:
                fits = self.can_interleave(e, variable, ranges)
                rows[e] = {self.dense_index(e) if fits else None}
            elif e.op in ("self", "state", "fold", "loop", "guard") or (
                e.op == "load" and not self.is_input(e)
            ):
                rows[e] = {None}

        def is_whole(e: Expr) -> bool:
            if len(rows[e]) != 1 or None in rows[e] or not is_float(e.type):
                return False
            reads = (read for read in walk([e]) if read.op == "load" and variable in read.variables)
            return e.variables == frozenset().union(*(read.variables for read in reads))

        changes = {}
        for e in filter(
            is_whole, walk(stage.expressions(), lambda e: () if is_whole(e) else e.args)
        ):
            (row,) = rows[e]
            assert row
            order = {v: ranges[v] for v in (variable, row, *ranges)}
            holder, (read,) = staged("", [e], order, f"a copy for {stage.label}")
            name = self._copies.setdefault((holder, 0), f"copy{len(self.stages)}")
            self.add(name, holder, CpuPlacement(axis=1, width=self._lanes, written_out=(0,)), True)
            changes[e] = load(name, read.args, read.type)
        return stage.map(lambda value: replace(value, changes))

    def elements(self, read: Expr) -> float:
        return self._estimates.points(self._box(read))

    def transposed_axis(self, read: Expr, variable: Expr, count: float) -> int | None:
        """The axis that a copy should make dense, if one pays for so many reads."""
        moving = [d for d, index in enumerate(read.args) if variable in index.variables]
        if len(moving) != 1 or moving[0] == self._dense_axis(read):
            return None
        index, reused = read.args[moving[0]], count >= _WORTH_A_COPY * self.elements(read)
        return moving[0] if reused and stride(index, variable) == 1 and not index.data else None

    def with_copies(self, stage: Stage, variable: Expr, pads_large: bool) -> Stage:
        """Reads padded or transposed copies where that makes a vector's loads dense."""
        if always_reads(stage, self._confined):
            stage = self._with_interleaved(stage, variable)
        uses: dict[_Copy, dict[Expr, Expr]] = collections.defaultdict(dict)
        reads: dict[_Copy, float] = collections.defaultdict(float)
        covered, points = set(), self._estimates.points(stage.box)
        # LLVM takes long over a masked load that is not dense, so much work pays for a copy too.
        least = total_work(stage, self._estimates) / _HEAVY
        for e, count in reversed(dict(evaluations(stage, self._estimates)).items()):
            found = None if e in covered else _padded(e, variable)
            if found:
                covered.add(_read_in(e))
            elif (
                e.op == "load"
                and (axis := self.transposed_axis(e, variable, max(count, least))) is not None
            ):
                found = _Copy(e.with_args(axes(len(e.args))), axis, padded=False), e
            if found:
                uses[found[0]][e] = found[1]
                reads[found[0]] += count

        analysis, changes = Analysis(all_ranges(stage), 1), {}
        enough = 0 if size(stage) >= LARGE_STAGE else _WORTH_A_COPY * points
        for copy, plain in uses.items():
            # What is read, and not the source's own box, so that a read past its end is reported.
            indices = zip(*(_read_in(e).args for e in plain.values()), strict=True)
            box, d = [analysis.union(*map(analysis.span, each)) for each in indices], copy.axis
            row = self._estimates.extent(self._box(_read_in(copy.value))[d])
            sprawls = self._estimates.extent(box[d]) > _MOST_PADDING * (row + self._lanes)
            large = self._estimates.with_large_ints(end for span in box for end in span)
            sprawls |= large.points(box) > _SPARSE * large.points(all_ranges(stage).values())
            seldom = reads[copy] < _WORTH_A_COPY * self._estimates.points(box) and not pads_large
            if copy.padded and (reads[copy] < enough or sprawls or seldom):
                continue
            holder = Stage(tuple(box), (copy.value,), label=f"a copy for {stage.label}")
            name = self._copies.setdefault((holder, d), f"copy{len(self.stages)}")
            short = constant_of(box[d].extent) or self._lanes
            self.add(
                name, holder, CpuPlacement(axis=d, width=min(short, self._lanes), dense=d), False
            )
            for e, use in plain.items():
                read = _read_in(use)
                changes[e] = replace(use, {read: load(name, read.args, read.type)})
        return stage.map(lambda value: replace(value, changes))

    def _dense_axis(self, read: Expr) -> int:
        return self.placements.get(read.detail[0], CpuPlacement()).dense

    def _box(self, read: Expr) -> Box:
        name = read.detail[0]
        return self.stages[name].box if name in self.stages else self._inputs[name].box


def _read_in(e: Expr) -> Expr:
    return e.args[1] if e.op == "select" else e


def _padded(e: Expr, variable: Expr) -> tuple[_Copy, Expr] | None:
    """If `e` reads through a boundary condition: a copy that applies it, and `e` without it."""
    read = _read_in(e)
    moving = [d for d, index in enumerate(read.args) if variable in index.variables]
    if read.op != "load" or len(moving) != 1 or (e is not read and e.args[2].op != "const"):
        return None
    (d,), point = moving, list(axes(len(read.args)))
    index, axis = read.args[d], point[d]
    if index.op not in CLAMPS or index.data or not stride(index, variable):
        return None
    inner, unfolded = index.args[0], list(read.args)
    for each, i in enumerate(read.args):  # A tile that reads a mirror would need all of its axis.
        if each == d or (i.op in FOLDING and not i.data and i.variables == i.args[0].variables):
            point[each], unfolded[each] = i.with_args((point[each], *i.args[1:])), i.args[0]
    value, plain = read.with_args(point), read.with_args(unfolded)
    if e is not read:  # Tests of the same index move into the copy.
        moved = {c: _in_terms_of(axis, inner, c) for c in conjuncts(e.args[0])}
        value = select(every(filter(None, moved.values())), value, e.args[2])
        plain = select(every(c for c, test in moved.items() if not test), plain, e.args[2])
    return _Copy(simplify(value), d, padded=True), simplify(plain)


def _in_terms_of(axis: Expr, index: Expr, condition: Expr) -> Expr | None:
    if condition.op == "le" and condition.args[0] is const(0):
        for sign in (1, -1):
            rest = simplify(condition.args[1] - index * sign)
            if not (rest.variables or rest.data):
                return axis * sign + rest >= 0
    return None
