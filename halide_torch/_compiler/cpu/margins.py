"""Gives a stage margins of zeros, so that a stencil reads it with no test and no clamp.

The gradient of every stencil has such reads. A stage that grows asks its own sources to grow too,
rather than clamp its reads of them; what they hold out there is never used.
"""

import collections
import functools
import math
from dataclasses import replace

from ..ir.costs import total_work
from ..ir.expr import INDEX, Expr, conjuncts, const, every, is_float, load, select, walk
from ..ir.expr import replace as replaced
from ..ir.folds import Fold, all_ranges
from ..ir.intervals import Analysis, Span
from ..ir.program import Box, Program, Stage, axes, put, sources_of
from ..ir.simplify import linear, substitute
from ..ir.stages import Stages
from ..rewrites.setting import Setting
from ..rewrites.tables import always_reads

_READS, _READS_OF_A_COPY = 1.5, 5  # Of each element, for margins to pay.
_MOST_GROWTH = 1.125  # Of an axis. All that it is computed from grows with it.
_MOST_WORK = 256  # For each point of a stage that grows.
_MOST_INPUTS = 2  # That it reads. Each may need a padded copy.
_LINEAR = ("add", "sub", "mul", "scale", "meet", "select", "cast")
_EFFECTS = ("require", "print", "promise")


def with_margins(stages: Stages, program: Program, setting: Setting) -> Stages:
    margins = _Margins(stages, program, setting)
    done: Stages = {}
    for name in reversed([*program.inputs, *stages]):  # Readers go first.
        for each in (_copy_of(name), name):
            if stage := margins.finished(each):
                done[each] = stage
    return dict(reversed(done.items()))


def _copy_of(name: str) -> str:
    return f"{name}.padded"


def _is_a_range_test(e: Expr) -> bool:
    return e.op == "le" and e.args[0].type == INDEX and not e.data


def _within(analysis: Analysis, index: Expr, span: Span, facts: list[Expr]) -> bool:
    return all(analysis.proves(test, facts) for test in (span.low <= index, index <= span.high))


class _Margins:
    def __init__(self, stages: Stages, program: Program, setting: Setting) -> None:
        self._stages, self._sizes, self._derived = dict(stages), setting.estimates, setting.derived
        self._boxes = {name: source.box for name, source in program.inputs.items()}
        self._boxes |= {name: stage.box for name, stage in stages.items()}
        self._grown: dict[str, Box] = {}
        self._zeroed = set[str]()
        self._growing = {name for name, stage in stages.items() if self._may_grow(stage)}
        self._reads: dict[str, float] = collections.defaultdict(float)
        for stage in stages.values():
            ranges = all_ranges(stage)
            for e in stage.loads():
                if any(index.op == "clamp" and not index.data for index in e.args):
                    self._reads[e.detail[0]] += self._sizes.points(ranges[v] for v in e.variables)

    def _may_grow(self, stage: Stage) -> bool:
        return (
            stage.is_map
            and len({*sources_of([stage])} - self._stages.keys()) <= _MOST_INPUTS
            and always_reads(stage, self._derived)
            and total_work(stage, self._sizes) <= _MOST_WORK * self._sizes.points(stage.box)
            and not any(e.op in _EFFECTS for e in walk(stage.values))
        )

    def finished(self, name: str) -> Stage | None:
        stage = self._stages.get(name)
        if not (stage and stage.is_map and all(s.bounded for s in all_ranges(stage).values())):
            return stage
        analysis = Analysis(all_ranges(stage), 1)
        stage = stage.transform(functools.partial(self._unguarded, analysis=analysis))
        old, new = (
            stage.ranges,
            dict(zip(stage.axes, self._grown.get(name, stage.box), strict=True)),
        )
        moved = {axis: old[axis].nearest(axis) for axis in old if new[axis] != old[axis]}
        analysis = Analysis(all_ranges(stage) | new, 1)
        stage = stage.transform(lambda e: self._reaching(e, moved, analysis))
        inside = every(old[axis].holds(axis) for axis in moved if name in self._zeroed)
        stage = stage.map(lambda value: select(inside, value, const(0, value.type)))
        return replace(stage, box=tuple(new.values()))

    def _reaching(self, e: Expr, moved: dict[Expr, Expr], analysis: Analysis) -> Expr:
        """Its source grows to hold what it reads, or else it reads as the nearest old point did."""
        if e.op != "load":
            return e
        name, index = e.detail[0], list(e.args)
        for d, (i, span) in enumerate(zip(e.args, self._boxes[name], strict=True)):
            is_moved = not i.variables.isdisjoint(moved)
            if not (is_moved or name in self._zeroed) or _within(analysis, i, span, []):
                continue
            if name in self._growing and _is_affine(i):
                box = self._grown.get(name, self._boxes[name])
                self._grown[name] = put(box, d, analysis.union(box[d], analysis.span(i)))
            else:
                index[d] = substitute(i, moved)
        return e.with_args(index)

    def _unguarded(self, e: Expr, analysis: Analysis) -> Expr:
        if e.op == "select" and e.args[2] is const(0, e.type) and is_float(e.type):
            where, (term,) = self._without_tests(e.args[0], e.args[1:2], analysis)
            return select(where, term, e.args[2])
        if e.op == "fold" and self._derived and (fold := Fold.of(e)).combine == "add":
            where, terms = self._without_tests(fold.where, fold.values, analysis)
            return replace(fold, values=terms, where=where).expr()
        return e

    def _without_tests(
        self, where: Expr, terms: tuple[Expr, ...], analysis: Analysis
    ) -> tuple[Expr, tuple[Expr, ...]]:
        if not (tests := list(filter(_is_a_range_test, conjuncts(where)))):
            return where, terms
        reads = (e for e in self._linear_parts(terms) if e.op == "load")
        changes = {read: self._unclamped(read, tests, analysis) for read in reads}
        changes = {old: new for old, new in changes.items() if new is not old}
        padded = tuple(replaced(term, changes) for term in terms)
        zeroed = self._zeroed | {read.detail[0] for read in changes}
        if not (idle := [test for test in tests if self._vanish(padded, test, zeroed, analysis)]):
            return where, terms
        changes = {old: self._zeroed_read(new) for old, new in changes.items()}
        terms = tuple(replaced(term, changes) for term in terms)
        return every(c for c in conjuncts(where) if c not in idle), terms

    def _linear_parts(self, terms: tuple[Expr, ...]) -> list[Expr]:
        """A formula's own product with a zero might have another sign."""
        return list(walk(terms, lambda e: e.args if self._derived and e.op in _LINEAR else ()))

    def _unclamped(self, read: Expr, tests: list[Expr], analysis: Analysis) -> Expr:
        name, index = read.detail[0], list(read.args)
        box = self._boxes[name]
        if not (all(span.bounded for span in box) and self._pays(name)):
            return read
        for d, (i, span) in enumerate(zip(read.args, box, strict=True)):
            is_near = i.op == "clamp" and self._is_near(i.args[0], span, analysis)
            if is_near and all(
                _within(analysis, i.args[0], s, tests) for s in (span, Span(*i.args[1:]))
            ):
                index[d] = i.args[0]
            elif not _within(analysis, i, span, []):
                return read
        return read.with_args(index)

    def _zeroed_read(self, read: Expr) -> Expr:
        name, component = read.detail
        self._zeroed.add(name := name if name in self._growing else self._copied(name, read))
        return load(name, read.args, read.type, component)

    def _is_near(self, index: Expr, span: Span, analysis: Analysis) -> bool:
        reach = analysis.union(span, analysis.span(index))
        sizes = self._sizes.with_large_ints(reach)
        return _is_affine(index) and sizes.extent(reach) <= _MOST_GROWTH * sizes.extent(span)

    def _pays(self, name: str) -> bool:
        """A stage takes the clamps over from its readers, unless its sources can all grow."""
        reads = self._reads[name] / self._sizes.points(self._boxes[name])
        if name not in self._growing:
            return reads >= _READS_OF_A_COPY
        return reads >= _READS or self._growing.issuperset(sources_of([self._stages[name]]))

    def _copied(self, name: str, read: Expr) -> str:
        box, copy, stage = self._boxes[name], _copy_of(name), self._stages.get(name)
        types = [value.type for value in stage.values] if stage else [read.type]
        values = tuple(load(name, axes(len(box)), type_, i) for i, type_ in enumerate(types))
        self._stages[copy] = Stage(box, values, label=f"{stage.label if stage else name}, padded")
        self._boxes[copy], self._reads[copy] = box, math.inf
        self._growing.add(copy)
        return copy

    def _vanish(
        self, terms: tuple[Expr, ...], test: Expr, zeroed: set[str], analysis: Analysis
    ) -> bool:
        """Whether they are 0 where the test fails. A weight from a tensor may be infinite."""
        zeros = set[Expr]()
        for e in self._linear_parts(terms):
            if e.op == "load" and e.detail[0] in zeroed:
                pairs = zip(e.args, self._boxes[e.detail[0]], strict=True)
                facts = [c for i, span in pairs if not i.data for c in conjuncts(span.holds(i))]
                vanishes = analysis.proves(test, facts)
            elif e.op in ("mul", "scale", "meet"):
                plain = (
                    a in zeros or (a.op == "const" and math.isfinite(a.detail)) for a in e.args
                )
                masks = e.args[: {"mul": 0, "scale": 1, "meet": 2}[e.op]]
                vanishes = not zeros.isdisjoint(e.args if all(plain) else masks)
            else:
                operands = e.args[e.op == "select" :]
                vanishes = e is const(0, e.type) or (e.op in _LINEAR and zeros >= {*operands})
            if vanishes:
                zeros.add(e)
        return zeros >= {*terms}


def _is_affine(index: Expr) -> bool:
    return not index.data and all(a.op == "var" or not a.variables for a in linear(index).terms)
