"""Each operation's partial derivatives, from its result and then its arguments.

`only(condition, slope)` is a gate and not a product: what it shuts out adds nothing, not NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..ir.expr import Expr, Operand, apply, cast, const, select

Partials: TypeAlias = Sequence["Operand | None"]

# Their results are constant between steps, or are declared to be.
STEPS = ("floor", "ceil", "round", "trunc", "detach")


def only(condition: Expr, slope: Operand, like: Expr) -> Expr:
    return select(condition, slope, const(0, like.type))


def _sign(a: Expr) -> Expr:
    return select(a > 0, const(1, a.type), select(a < 0, const(-1, a.type), 0))


def _share(a: Expr, b: Expr, loses: Expr) -> Expr:
    return only(~loses, select(a.equals(b), const(0.5, a.type), 1), a)


def _maximum(y: Expr, a: Expr, b: Expr) -> Partials:
    return _share(a, b, a < b), _share(b, a, b < a)


def _minimum(y: Expr, a: Expr, b: Expr) -> Partials:
    return _share(a, b, a > b), _share(b, a, b > a)


def _or_threshold(split: Callable[..., Partials]) -> Callable[..., Partials]:
    """Against a constant, Halide's max is relu, which passes nothing at a tie."""

    def rule(y: Expr, a: Expr, b: Expr) -> Partials:
        if {a.op, b.op}.isdisjoint(("const", "detach")):
            return split(y, a, b)
        return only(~y.equals(b), 1, y), only(~y.equals(a), 1, y)

    return rule


def _clamp(y: Expr, a: Expr, low: Expr, high: Expr) -> Partials:
    gates = (a >= low) & (a <= high), (a < low) | (high < low), (a > high) & (low <= high)
    return [only(gate, 1, y) for gate in gates]


def _power(y: Expr, a: Expr, b: Expr) -> Partials:
    by_base = only(~b.equals(0), b * apply("pow", a, b - 1), y)
    return by_base, only(~(a.equals(0) & (b >= 0)), y * apply("log", a), y)


def _lerp(y: Expr, a: Expr, b: Expr, weight: Expr) -> Partials:
    if weight.type == "bool":
        return only(~weight, 1, y), only(weight, 1, y), None
    fraction = apply("lerp", const(0, y.type), const(1, y.type), weight)
    fraction = cast(y.type, weight) if "float" in weight.type else fraction
    return 1 - fraction, fraction, b - a


def _mux(y: Expr, index: Expr, *choices: Expr) -> Partials:
    last = len(choices) - 1  # It also takes every index that is out of range.
    gates = [*(index.equals(i) for i in range(last)), (index < 0) | (index >= last)]
    return [None, *(only(gate, 1, y) for gate in gates)]


def _first_only(y: Expr, *arguments: Expr) -> Partials:
    return [1, *[None] * (len(arguments) - 1)]


def _root(a: Expr) -> Expr:
    return apply("sqrt", a)


RULES: dict[str, Callable[..., Partials]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    **dict.fromkeys(("mul", "product"), lambda y, a, b: (b, a)),
    "div": lambda y, a, b: (1 / b, -(y / b)),
    "mod": lambda y, a, b: (1, -apply("round", (a - y) / b)),
    "select": lambda y, condition, a, b: (None, only(condition, 1, y), only(~condition, 1, y)),
    "mux": _mux,
    "lerp": _lerp,
    "clamp": _clamp,
    "max": _or_threshold(_maximum),
    "min": _or_threshold(_minimum),
    "torch_max": _maximum,
    "torch_min": _minimum,
    "relu": lambda y, a: (only(~(a <= 0), 1, y),),
    "absd": lambda y, a, b: (_sign(a - b), _sign(b - a)),
    "sigmoid": lambda y, a: ((1 - y) * y,),
    "pow": _power,
    "sqrt": lambda y, a: (1 / (y + y),),
    "fast_inverse": lambda y, a: (-(y * y),),
    "fast_inverse_sqrt": lambda y, a: (y * y * y * -0.5,),
    "erf": lambda y, a: (apply("torch_exp", -(a * a)) * (2 / math.sqrt(math.pi)),),
    "log1p": lambda y, a: (1 / (1 + a),),
    "expm1": lambda y, a: (y + 1,),
    "tan": lambda y, a: (1 + y * y,),
    "tanh": lambda y, a: (1 - y * y,),
    "sinh": lambda y, a: (apply("cosh", a),),
    "cosh": lambda y, a: (apply("sinh", a),),
    "asin": lambda y, a: (1 / _root(1 - a * a),),
    "acos": lambda y, a: (-1 / _root(1 - a * a),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "asinh": lambda y, a: (1 / _root(a * a + 1),),
    "acosh": lambda y, a: (1 / _root(a * a - 1),),
    "atanh": lambda y, a: (1 / (1 - a * a),),
    "atan2": lambda y, a, b: [only(a * a + b * b > 0, n / (a * a + b * b), y) for n in (b, -a)],
    **dict.fromkeys(("abs", "torch_abs"), lambda y, a: (_sign(a),)),
    **dict.fromkeys(("exp", "fast_exp", "torch_exp"), lambda y, a: (y,)),
    **dict.fromkeys(("log", "fast_log", "torch_log"), lambda y, a: (1 / a,)),
    **dict.fromkeys(("sin", "fast_sin"), lambda y, a: (apply(y.op.replace("sin", "cos"), a),)),
    **dict.fromkeys(("cos", "fast_cos"), lambda y, a: (-apply(y.op.replace("cos", "sin"), a),)),
    **dict.fromkeys(("cast", "promise", "require", "print"), _first_only),
    # Products that are zero if their first factor is, or if either is; see `Cotangent.masked`.
    **dict.fromkeys(("scale", "meet"), lambda y, a, b: (b, a)),
}
