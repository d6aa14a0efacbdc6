"""How an index moves along a vector."""

import math

from .expr import BOUNDARIES, INDEX, Expr, walk
from .program import Stage
from .simplify import linear

CLAMPS = (*BOUNDARIES, "min", "max")
FOLDING = tuple(op for op in BOUNDARIES if op != "clamp")
_LIKE_THEIR_ARGUMENT = (*CLAMPS, "promise", "likely")
_MOST_PHASES = 4


def stride(index: Expr, variable: Expr) -> float | None:
    """On average, and away from the borders. None if it is irregular."""
    total = 0.0
    for atom, factor in linear(index).terms.items():
        if variable not in atom.variables:
            continue
        step = 1.0 if atom is variable else None
        if atom.op in _LIKE_THEIR_ARGUMENT and not any(a.variables for a in atom.args[1:]):
            step = stride(atom.args[0], variable)
        elif _period(atom, variable):
            step = 1 / atom.args[1].detail if atom.op == "div" else 0
        if step is None:
            return None
        total += step * factor
    return total


def _period(e: Expr, variable: Expr) -> int | None:
    divides = e.op in ("div", "mod") and e.type == INDEX and not e.data and e.args[1].op == "const"
    if divides and 1 < e.args[1].detail <= _MOST_PHASES and stride(e.args[0], variable) == 1:
        return int(e.args[1].detail)
    return None


def phases(stage: Stage, variable: Expr) -> int:
    """A vector that takes every so many points sees `x // 2` as dense, and `x % 2` as constant."""
    periods = {_period(e, variable) or 1 for e in walk(stage.expressions())}
    return math.lcm(*periods) if math.lcm(*periods) <= _MOST_PHASES else 1
