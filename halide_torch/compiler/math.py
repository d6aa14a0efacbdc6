"""`ht.math`. Halide has no custom gradients, so each is written to differentiate correctly.

A value that passes through its bits has no gradient, and a select sends none to the other branch.
"""

import math
from typing import Any, TypeAlias

import halide as hl

Expr: TypeAlias = Any

_plain_max = hl.max  # Bound now, since corrections.py replaces the name.


def constant(value: float, like: Any) -> Expr:
    """`value` in the type of `like`, a type or an expression. A bare 0.1 is always float32."""
    type_ = like if isinstance(like, hl.Type) else _type_of(like)
    return hl.cast(type_, hl.f64(float(value)))


def abs(x: Expr) -> Expr:
    """Like torch.abs: the gradient at 0 is 0."""
    x = as_expr(x)
    return hl.select(_positive(x), x, _positive(-x), -x, _from_bits(_bits(x) & ~_sign(x), x))


def relu(x: Expr) -> Expr:
    """Like torch.relu: NaN passes through, and the gradient at 0 is 0."""
    x = as_expr(x)
    return hl.select(hl.is_nan(x) | _positive(x), x, constant(0, x))


def maximum(a: Expr, b: Expr) -> Expr:
    """Like torch.maximum: NaN wins, and a tie splits the gradient."""
    a, b = _same_type(a, b)
    return _choose(a, b, a > b, b > a)


def minimum(a: Expr, b: Expr) -> Expr:
    """Like torch.minimum: NaN wins, and a tie splits the gradient."""
    a, b = _same_type(a, b)
    return _choose(a, b, a < b, b < a)


def exp(x: Expr) -> Expr:
    """Like torch.exp, for NaN, infinities and overflow too."""
    x = as_expr(x)
    if x.type().bits() == 64:  # The C library's.
        return hl.exp(x)
    # Halide's float32 exp holds for normal results only; halving reaches the ends of the range.
    special = hl.is_nan(x) | (x > 89)
    root = hl.exp(hl.select(special | (x < -104), -160, x) * 0.5)
    slope = hl.select(special, _detached(x) * constant(math.inf, x), 0)
    return root * root + hl.select(special, x, 0) * slope


def log(x: Expr) -> Expr:
    """Like torch.log, for NaN, infinity and subnormals too."""
    x = as_expr(x)
    if x.type().bits() == 64:
        return hl.log(x)
    subnormal = x < 2.0**-126
    scaled = hl.log(x * hl.select(subnormal, 2.0**32, 1.0))
    offset = hl.select(subnormal, constant(-32 * math.log(2), x), 0)
    return scaled + hl.select(hl.is_nan(x) | (x == constant(math.inf, x)), _detached(x), offset)


def sigmoid(x: Expr) -> Expr:
    """Like torch.sigmoid: neither the value nor the gradient overflows."""
    x = as_expr(x)
    exponent = hl.select(x > 0, -x, x)
    floor = constant(-100 if x.type().bits() == 32 else -800, x)  # exp gives 0 below it.
    decay = hl.exp(_plain_max(exponent, floor))
    one = hl.select(hl.is_nan(x), _detached(x), constant(1, x))  # Spoils the gradient too.
    return hl.select(x > 0, 1, decay) * (1 / (one + decay))


def amax(x: Expr) -> Expr:
    """Like torch.amax over the RDom in `x`: NaN wins, and ties split the gradient.

    Halide cannot differentiate hl.maximum.
    """
    x = as_expr(x)
    bits, top = _bits(x), ~_sign(x)
    # Integers that sort as the floats do. The flip is its own inverse.
    rank = hl.select(hl.is_nan(x), top, bits < 0, bits ^ top, bits)
    best = hl.maximum(rank)
    largest = _from_bits(hl.select(best < 0, best ^ top, best), x)
    # The ties' distance from the maximum is zero, but carries the gradient.
    offset = hl.select(hl.is_finite(largest), largest, constant(0, x))
    tied = (x == largest) | hl.is_nan(largest)
    distance = hl.sum(hl.select(tied, x - offset, constant(0, x)))
    ties = hl.cast(x.type(), hl.sum(hl.cast(hl.Int(32), x == largest)))
    return offset + distance * hl.select(hl.is_nan(largest), largest, 1 / ties)


def as_expr(x: Any) -> Expr:
    return x if isinstance(x, hl.Expr) else hl.Expr(x)


def _type_of(x: Expr) -> Any:
    return (x if isinstance(x, hl.ImageParam | hl.Func) else as_expr(x)).type()


def _same_type(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    a = constant(a, b) if isinstance(a, int | float) else as_expr(a)
    return a, constant(b, a) if isinstance(b, int | float) else as_expr(b)


def _choose(a: Expr, b: Expr, a_wins: Expr, b_wins: Expr) -> Expr:
    unordered = hl.is_nan(a) | hl.is_nan(b)
    weight = hl.select(unordered, constant(1, a), constant(0.5, a))
    return hl.select(~unordered & a_wins, a, ~unordered & b_wins, b, a * weight + b * weight)


def _positive(x: Expr) -> Expr:
    # Autodiff simplifies as if there were no NaN, so it is ruled out by name.
    return ~hl.is_nan(x) & (x > 0)


def _bits(x: Expr) -> Expr:
    return hl.reinterpret(hl.Int(x.type().bits()), x)


def _sign(x: Expr) -> Expr:
    return hl.Int(x.type().bits()).min()


def _from_bits(bits: Expr, like: Expr) -> Expr:
    return hl.reinterpret(like.type(), bits)


def _detached(x: Expr) -> Expr:
    """For a positive or NaN `x`. Clearing the sign keeps the two casts from cancelling."""
    return _from_bits(_bits(x) & ~_sign(x), x)
