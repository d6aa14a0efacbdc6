"""Carries cotangents down an expression, from its root to what it reads."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import Refusal
from ..ir.expr import (
    FALSE,
    TRUE,
    Expr,
    apply,
    cast,
    conjuncts,
    const,
    every,
    is_const,
    is_float,
    replace,
    select,
    walk,
)
from ..ir.program import Program, Stage
from ..ir.simplify import simplify
from .rules import RULES, STEPS

_READS = ("load", "self")


class Cotangent(NamedTuple):
    value: Expr
    where: Expr = TRUE  # Elsewhere nothing flows, and `value` may be anything.
    # Whether a zero may stand for "nothing flows", as it does once `where` has been stored. Such a
    # zero must stay zero when a slope is NaN or infinite.
    masked: bool = False

    def within(self, condition: Expr) -> "Cotangent":
        return self._replace(where=simplify(self.where & condition))

    def map(self, change: Callable[[Expr], Expr]) -> "Cotangent":
        return self._replace(value=change(self.value), where=change(self.where))

    def stored(self) -> "Cotangent":
        value = simplify(select(self.where, self.value, 0))
        return Cotangent(value, TRUE, self.masked or self.where is not TRUE)


def total(parts: Sequence[Cotangent]) -> Cotangent:
    conditions = [conjuncts(part.where) for part in parts]
    common = [c for c in conditions[0] if all(c in others for others in conditions)]
    rests = [simplify(every(c for c in own if c not in common)) for own in conditions]
    terms = (select(rest, part.value, 0) for rest, part in zip(rests, parts, strict=True))
    covered = any(simplify(~rest) in rests for rest in rests)
    somewhere = TRUE if covered else functools.reduce(operator.or_, rests)
    sure = any(rest is TRUE and not part.masked for rest, part in zip(rests, parts, strict=True))
    masked = not sure and any(part.masked for part in parts)
    value = simplify(functools.reduce(operator.add, terms))
    return Cotangent(value, simplify(every(common) & somewhere), masked)


def refusal(construct: str) -> Refusal:
    return Refusal(
        f"no gradient can be derived through {construct}. For the first derivative, pass "
        "backward= with a hand-written generator. The forward pass still works."
    )


class Activity:
    """Which values depend on the wanted inputs. An integer does if it holds a float's bits."""

    def __init__(self, program: Program, inputs: Iterable[str]) -> None:
        self.buffers = {(name, 0) for name in inputs}
        while True:  # Each stage's varied components.
            self.own = {name: self._note(name, stage) for name, stage in program.stages.items()}
            states = {
                (name, 0)
                for name, state in program.states.items()
                for (value,) in (state.initial.values, state.next.values)
                if value in self.varied([value])
            }
            if states <= self.buffers:
                return
            self.buffers |= states

    def varied(self, roots: Iterable[Expr], own: Iterable[int] = ()) -> set[Expr]:
        """`own` lists the varied components of the stage being updated."""
        found: set[Expr] = set()
        for e in walk(roots):
            if e.op in _READS:
                varies = e.detail in (self.buffers if e.op == "load" else own)
            else:
                rounds = e.op == "cast" and is_float(e.args[0].type) and not is_float(e.type)
                flat = rounds or e.type == "bool" or e.op in STEPS
                operands = e.args[1:] if e.op == "mux" else e.args
                varies = not flat and not found.isdisjoint(operands)
            if varies:
                found.add(e)
        return found

    def _note(self, name: str, stage: Stage) -> list[int]:
        own: list[int] = []
        updates = stage.update.values if stage.update else stage.values
        while True:
            varied = self.varied(stage.expressions(), own)
            pairs = enumerate(zip(stage.values, updates, strict=True))
            now = [i for i, pair in pairs if not varied.isdisjoint(pair)]
            if stage.extern and varied:
                now = [i for i, value in enumerate(stage.values) if is_float(value.type)]
            if now == own:
                self.buffers.update((name, component) for component in own)
                return own
            own = now


def pull_back(
    seeds: Iterable[tuple[Expr, Cotangent]],
    varied: set[Expr],
    label: str,
    known: Mapping[Expr, Expr],
    share: Callable[[Expr], Expr] = lambda value: value,
) -> dict[Expr, Cotangent]:
    """The cotangent of each varied read.

    Slopes use the `known` form of a subexpression. `share` may put a value that goes to several
    reads into a stage, since each of them will want it at another point.
    """
    arriving: dict[Expr, list[Cotangent]] = collections.defaultdict(list)
    for root, cotangent in seeds:
        if root in varied:
            arriving[root].append(cotangent)
    order = list(walk(list(arriving), lambda e: [a for a in _operands(e) if a in varied]))
    reads, points = {}, dict[Expr, set[tuple[Expr, ...]]]()  # Up to two that each node reads.
    for e in order:
        below = [p for a in e.args for p in points.get(a, ())]
        if e.op in _READS:  # A scatter takes it at the point where it is computed.
            moving = tuple(index for index in e.args if index.variables)
            below = [] if any(index.data for index in moving) else [moving]
        points[e] = set(list(dict.fromkeys(below))[:2])
    for e in reversed(order):
        if e not in arriving or (cotangent := total(arriving[e])).where is FALSE:
            continue
        if e.op in _READS:
            reads[e] = cotangent
            continue
        if e.op == "reinterpret" or (e.op == "cast" and not is_float(e.args[0].type)):
            raise refusal(f"the stage '{label}', which computes with a float's bits (reinterpret)")
        if e.op not in RULES:
            raise refusal(f"the stage '{label}', which uses {e.op}")
        if e.op in ("add", "sub") and varied.issuperset(e.args) and len(points[e]) > 1:
            cotangent = cotangent._replace(value=share(cotangent.value))
        partials = RULES[e.op](e, *e.args)
        for position, (arg, slope) in enumerate(zip(e.args, partials, strict=True)):
            if slope is not None and arg in varied:
                slope = replace(slope, known) if isinstance(slope, Expr) else const(slope, e.type)
                by_mask = e.op == "meet" or (e.op == "scale" and position == 1)
                result = times(cotangent, simplify(slope), by_mask)
                arriving[arg].append(result._replace(value=cast(arg.type, result.value)))
    return reads


def _operands(e: Expr) -> Sequence[Expr]:
    return () if e.op in _READS else e.args


def times(cotangent: Cotangent, slope: Expr, slope_is_masked: bool = False) -> Cotangent:
    while slope.op == "select" and is_const(slope.args[2], 0):
        cotangent, slope = cotangent.within(slope.args[0]), slope.args[1]
    value = cotangent.value
    if slope_is_masked:
        product = apply("meet", slope, value) if cotangent.masked else apply("scale", slope, value)
        return Cotangent(product, cotangent.where, masked=True)
    if cotangent.masked and slope.op != "const":
        if value.op == "scale":  # One test serves a whole chain of factors.
            value, slope = value.args[0], value.args[1] * slope
        value = apply("scale", value, slope)
    elif slope.op == "div" and is_const(slope.args[0], 1):
        value = value / slope.args[1]
    else:
        value = value * slope
    return cotangent._replace(value=simplify(value))
