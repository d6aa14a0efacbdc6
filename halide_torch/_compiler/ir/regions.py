"""Where each stage is needed, and the clamps that keep every access there."""

from collections.abc import Callable
from dataclasses import replace

from .expr import BOUNDARIES, FALSE, INDEX, TRUE, Expr, const, transform
from .folds import all_ranges
from .intervals import ANYWHERE, UNBOUNDED, Analysis, Span
from .program import Box, Program, Stage
from .simplify import linear, simplify
from .tameness import is_tame


def _with_indices(stage: Stage, change: Callable[[str | None, int, Expr], Expr]) -> Stage:
    """`change` gets each index with its buffer, None for the stage itself, and its axis."""

    def access(e: Expr) -> Expr:
        if e.op not in ("load", "self"):
            return e
        name = e.detail[0] if e.op == "load" else None
        return e.with_args(change(name, d, simplify(index)) for d, index in enumerate(e.args))

    if stage.extern:
        return stage
    stage = stage.transform(access)
    if update := stage.update:
        place = tuple(simplify(change(None, d, index)) for d, index in enumerate(update.place))
        stage = replace(stage, update=replace(update, place=place))
    return stage


def _times(program: Program) -> set[Span]:
    """The positions before each scan's steps, and those after. Loops over them must line up."""
    steps = {state.steps for state in program.states.values()}
    return steps | {Span(*(simplify(end + 1) for end in span)) for span in steps}


def with_boxes(program: Program, pinned: Span = ANYWHERE) -> Program:
    """Gives each stage the box that its readers need, and clamps each index that comes from data.

    That clamp is to the range that the index can be shown to have, so it changes no finite value.
    It catches NaN, and shows the range to Halide.
    """
    value_spans: dict[tuple[str, int], Span] = {}

    def span_of_load(load: Expr) -> Span:
        return value_spans.get(load.detail, ANYWHERE)

    for name, stage in program.stages.items():
        for component, value in enumerate(stage.values if stage.is_map else ()):
            value_spans[name, component] = _shallow(Analysis({}, 0, span_of_load).span(value))

    boxes: dict[str, Box] = {}
    plain = Analysis({})

    def visit(stage: Stage) -> Stage:
        analysis = Analysis(stage.ranges, 0, span_of_load)
        stage = _with_indices(stage, lambda _, __, index: tamed(index, analysis))
        if update := stage.update:
            touched = [update.place, *(e.args for e in stage.own_reads())]
            columns = zip(stage.box, *touched, strict=True)
            box = tuple(plain.union(span, *map(analysis.span, rest)) for span, *rest in columns)
            stage = replace(stage, box=box)
            analysis = Analysis(stage.ranges, 0, span_of_load)
        for load in stage.loads():
            name = load.detail[0]
            box = tuple(pinned if stage.extern else analysis.span(index) for index in load.args)
            boxes[name] = tuple(map(plain.union, boxes.get(name, box), box))
        return stage

    def box_of(name: str, stage: Stage) -> Box:
        """A scan's readers stay within its steps, whether or not that can be proven."""
        if name not in timed:
            return boxes[name]
        return tuple(
            had if had in times and plain.union(had, need) != had else need
            for had, need in zip(stage.box, boxes[name], strict=True)
        )

    times, timed = _times(program), program.downstream(program.states)
    program = program.with_roots(visit)
    stages = {
        name: visit(replace(stage, box=box_of(name, stage)))
        for name, stage in reversed(list(program.stages.items()))
    }
    return replace(program, stages=dict(reversed(stages.items())))


def _shallow(span: Span) -> Span:
    """The range of a long chain's last value is of no use to an index, and slow to find."""
    return Span(*(end if end.height < 12 else UNBOUNDED for end in span))


def tamed(index: Expr, analysis: Analysis) -> Expr:
    if is_tame(index) or index.op == "scatter_gather":
        return index
    total = const(linear(index).offset)
    for atom, factor in linear(index).terms.items():
        span = ANYWHERE if is_tame(atom) else analysis.span(atom)
        total += (span.nearest(atom) if span.bounded else atom) * factor
    return total


def without_idle_clamps(index: Expr, analysis: Analysis, facts: tuple[Expr, ...] = ()) -> Expr:
    """Drops the limits that the index cannot pass."""

    def within(low: Expr, high: Expr) -> bool:
        if facts:
            return analysis.proves(low <= high, facts)
        # By intervals, which is as far as Halide's own check of the inputs can follow.
        return analysis.at_most(analysis.span(low).high, analysis.span(high).low)

    def drop(e: Expr) -> Expr:
        if e.type != INDEX or e.data or not e.variables:
            return e
        e = simplify(e)
        if e.op in BOUNDARIES and within(e.args[1], e.args[0]) and within(e.args[0], e.args[2]):
            return e.args[0]
        if e.op in ("min", "max"):
            for a, b in (e.args, e.args[::-1]):
                if within(a, b):
                    return a if e.op == "min" else b
        if e.op in ("div", "mod"):
            dividend, divisor = e.args
            if within(const(0), dividend) and within(dividend, simplify(divisor - 1)):
                return dividend if e.op == "mod" else const(0)
        return e

    return simplify(transform(index, drop))


def tidied_value(value: Expr, analysis: Analysis) -> Expr:
    """Without the tests of indices whose outcome is known."""

    def decide(e: Expr) -> Expr:
        if e.op in ("le", "eq") and e.args[0].type == INDEX and not e.data:
            return TRUE if analysis.proves(e) else FALSE if analysis.proves(~e) else e
        return e

    return simplify(transform(value, decide))


def tidied(stage: Stage) -> Stage:
    """Without the clamps and the tests of indices that its box makes idle."""
    analysis = Analysis(all_ranges(stage))
    stage = _with_indices(stage, lambda _, __, index: without_idle_clamps(index, analysis))
    return stage.map(lambda value: tidied_value(value, analysis))


def confined(program: Program) -> Program:
    """Clamps every access that might leave its buffer.

    A derivative reads outside under a condition that discards the value, but Halide evaluates both
    sides of a select. Sizes are taken to be positive: the run time leaves out empty tensors.
    """
    if program.confined:
        return program
    plain, times = Analysis({}, 1), _times(program)

    def confine(stage: Stage) -> Stage:
        if not all(span.bounded for span in stage.box):
            return stage
        # A clamp can land on a stage's first point even when its box is empty.
        box = tuple(
            s if s in times else Span(s.low, plain.greatest(s.high, s.low)) for s in stage.box
        )
        analysis = Analysis(all_ranges(replace(stage, box=box)), 1)
        pure = stage.update.pure if stage.update else []

        def clamp(name: str | None, axis: int, index: Expr) -> Expr:
            if name is None and axis in pure:
                return index
            low, high = (stage.box if name is None else program.box_of(name))[axis]
            if UNBOUNDED in (low, high):  # An extern stage decides how much it reads.
                return index
            span = analysis.span(index) if is_tame(index) else ANYWHERE
            above_low = plain.at_most(low, span.low)
            below_high = plain.at_most(span.high, plain.greatest(high, low))
            return index if above_low and below_high else Span(low, high).nearest(index)

        return _with_indices(stage, clamp)

    return replace(program.map(confine), confined=True)
