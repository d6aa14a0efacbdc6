"""Finds the maxima that only keep an exponential in range, as softmax's does.

No result depends on such a shift, so it needs no gradient, and no search for its winner.
"""

import math
from typing import NamedTuple

from ..ir.expr import Expr, apply, const, is_const, is_float, walk
from ..ir.program import Program, Stage, Values, at
from .ties import is_extreme

_EXPONENTIALS, _LOGARITHMS = ("exp", "torch_exp"), ("log", "torch_log")


class _Effect(NamedTuple):
    """On a value, if `c` is added to the maximum at `place`: it gains `rate * c`."""

    place: Values
    rate: float
    units: tuple[Expr, ...] = ()  # The rate's other factors, such as a temperature.
    of_logarithm: bool = False  # Then the value is multiplied by the exponential of that.


class _MattersError(Exception):
    """The shift has an effect that nothing later could undo."""


def with_shifts_detached(program: Program) -> Program:
    names = {
        name
        for name, stage in program.stages.items()
        if is_extreme(stage) and stage.is_pointwise and _cancels(program, name)
    }

    def detached(e: Expr) -> Expr:
        return apply("detach", e) if e.op == "load" and e.detail[0] in names else e

    return program.map(lambda stage: stage.transform(detached)) if names else program


def _cancels(program: Program, name: str) -> bool:
    effects = {name: _Effect(program.stages[name].axes, 1)}
    later = program.downstream([name]) - {name}
    try:
        for reader in (each for each in program.stages if each in later):
            if effect := _on_stage(program.stages[reader], effects):
                effects[reader] = effect
        return not any(_on_stage(root, effects) for root in program.roots())
    except _MattersError:
        return False


def _on_stage(stage: Stage, effects: dict[str, _Effect]) -> _Effect | None:
    found: dict[Expr, _Effect | None] = {}
    for e in walk(stage.expressions()):
        found[e] = _on_node(e, [found[arg] for arg in e.args], effects)
    changed = [effect for e in stage.expressions() if (effect := found[e])]
    if not changed or (stage.is_map and len(stage.values) == 1):
        return found[stage.values[0]]
    update, effect = stage.update, changed[0]
    if update and update.combine == "add" and stage.is_pointwise and is_const(stage.values[0], 0):
        used = frozenset().union(*(e.variables for e in (*effect.place, *effect.units)))
        if effect.of_logarithm and used.isdisjoint(update.counters):
            return effect
    raise _MattersError


def _on_node(e: Expr, args: list[_Effect | None], effects: dict[str, _Effect]) -> _Effect | None:
    if e.op == "load" and not any(args) and (own := effects.get(e.detail[0])):
        place, units = (tuple(at(each, e.args) for each in part) for part in (own.place, own.units))
        return own._replace(place=place, units=units)
    if not (some := next(filter(None, args), None)):
        return None
    if e.op in ("rank", "unrank") or (e.op == "cast" and is_float(e.type)):
        return some
    if e.op in (_LOGARITHMS if some.of_logarithm else _EXPONENTIALS):
        return some._replace(of_logarithm=not some.of_logarithm)
    if e.op in (("mul", "div") if some.of_logarithm else ("add", "sub")):
        return _together(args[0], args[1], -1 if e.op in ("sub", "div") else 1)
    if e.op in ("mul", "div") and not (args[1] and (args[0] or e.op == "div")):
        factor = e.args[bool(args[0])]
        if factor.op == "const" and factor.detail in (1, -1):
            return some._replace(rate=some.rate * factor.detail)
        return some._replace(units=(*some.units, factor if e.op == "mul" else 1 / factor))
    if e.op in ("add", "sub") and args[0] == args[1]:
        return some
    if e.op == "select" and not args[0]:
        unmoved = const(0 if some.of_logarithm else -math.inf, e.type)
        if all(args[side] == some or e.args[side] is unmoved for side in (1, 2)):
            return some
    raise _MattersError


def _together(a: _Effect | None, b: _Effect | None, sign: int) -> _Effect | None:
    b = b and b._replace(rate=b.rate * sign)
    if not (a and b):
        return a or b
    if a._replace(rate=0) != b._replace(rate=0):
        raise _MattersError
    return a._replace(rate=a.rate + b.rate) if a.rate + b.rate else None
