"""What must hold of a call's sizes, for a Program's reads to stay in its tensors."""

from typing import NamedTuple

from ..errors import BuildError
from .expr import Expr, conjuncts, every, walk
from .intervals import Analysis, Span
from .program import Program
from .simplify import simplify


class Reach(NamedTuple):
    when: Expr
    tensor: str
    axis: int
    span: Span


def reaches(program: Program, derived: bool) -> list[Reach]:
    """Those that cannot be proved. A derivative needs only an element for its clamps to land on."""
    found: dict[Reach, None] = {}
    plain = Analysis({})
    for stage in program.every_stage():
        box = dict(zip(stage.axes, stage.box, strict=True))
        parts = [(stage.values, box, list[Expr]())]
        if update := stage.update:
            steps = {v: s for v, s in stage.ranges.items() if v not in box or v in update.place}
            facts = conjuncts(update.where)
            parts += [((update.where,), steps, []), ((*update.place, *update.values), steps, facts)]
        for roots, ranges, facts in parts:
            has_points = [simplify(s.low <= s.high) for s in ranges.values() if s.bounded]
            analysis = Analysis(ranges)
            for read in (
                e for e in walk(roots) if e.op == "load" and e.detail[0] in program.inputs
            ):
                name = read.detail[0]
                for axis, (index, whole) in enumerate(
                    zip(read.args, program.box_of(name), strict=True)
                ):
                    span = (
                        Span(whole.low, whole.low) if derived else _reached(index, analysis, facts)
                    )
                    if not (derived or index.data) and analysis.proves(whole.holds(index), facts):
                        continue
                    if not span.bounded:
                        raise BuildError(
                            f"Buffer {name} may be accessed in an unbounded way in dimension {axis}"
                        )
                    if not plain.proves(whole.holds(span.low) & whole.holds(span.high), has_points):
                        found[Reach(simplify(every(has_points)), name, axis, span)] = None
    return list(found)


def _reached(index: Expr, analysis: Analysis, facts: list[Expr]) -> Span:
    """A fact that limits the index itself, or one of its variables, narrows it."""
    plain, ranges = Analysis({}), dict(analysis.ranges)

    def narrowed(e: Expr, span: Span) -> Span:
        for fact in (f for f in facts if f.op in ("le", "lt") and f.args[0].type == e.type):
            slack = simplify(fact.args[1] - fact.args[0] - (fact.op == "lt"))
            low, high = (analysis.span(simplify(e + slack * sign)) for sign in (-1, 1))
            span = plain.intersection(span, Span(low.low, high.high))
        return span

    for variable in index.variables & ranges.keys():
        ranges[variable] = narrowed(variable, ranges[variable])
    return narrowed(index, Analysis(ranges).span(index))
