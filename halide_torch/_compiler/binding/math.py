"""`ht.math`. Each expands to plain Halide, which a hand-written schedule compiles as it is.

idioms.py recognizes the expansions, and autodiff/rules.py has their derivatives.
"""

import math
from typing import Any, TypeAlias

import halide as hl

Expr: TypeAlias = Any

ABSENT = "absent_input_"  # Starts the name of what stands in for one.


def constant(value: float, like: Any) -> Expr:
    """`value` in the type of `like`, a type or an expression. A bare 0.1 is always float32."""
    type_ = like if isinstance(like, hl.Type) else _type_of(like)
    return hl.cast(type_, hl.f64(float(value)))


def given(buffer: Any) -> bool:
    """Whether the call passed this optional input. One that it did not pass reads as zeros."""
    if not isinstance(buffer, hl.ImageParam | hl.Func):
        raise TypeError(f"ht.math.given takes an input, such as self.bias, got {buffer!r}")
    return not buffer.name().startswith(ABSENT)


def abs(x: Expr) -> Expr:
    """Like torch.abs: the gradient at 0 is 0."""
    x = as_expr(x)
    return hl.reinterpret(x.type(), _bits(x) & _magnitude_mask(x))


def relu(x: Expr) -> Expr:
    """Like torch.relu: NaN passes through, and the gradient at 0 is 0."""
    x = as_expr(x)
    return hl.select(is_nan(x) | (x > 0), x, constant(0, x))


def maximum(a: Expr, b: Expr) -> Expr:
    """Like torch.maximum: NaN wins, and a tie splits the gradient."""
    a, b = _same_type(a, b)
    return hl.select(is_nan(b) | (b > a), b, a)


def minimum(a: Expr, b: Expr) -> Expr:
    """Like torch.minimum: NaN wins, and a tie splits the gradient."""
    a, b = _same_type(a, b)
    return hl.select(is_nan(b) | (b < a), b, a)


def exp(x: Expr) -> Expr:
    """Like torch.exp, for NaN, infinities and overflow too."""
    x = as_expr(x)
    if x.type().bits() == 64:  # The C library's.
        return hl.exp(x)
    # Halide's float32 exp holds for normal results only; halving reaches the ends of the range.
    root = hl.exp(hl.clamp(x, -160, 90) * 0.5)
    return hl.select(is_nan(x), x, root * root)


def log(x: Expr) -> Expr:
    """Like torch.log, for NaN, infinity and subnormals too."""
    x = as_expr(x)
    if x.type().bits() == 64:
        return hl.log(x)
    subnormal = x < 2.0**-126
    scaled = hl.log(x * hl.select(subnormal, 2.0**32, 1.0))
    offset = hl.select(subnormal, constant(-32 * math.log(2), x), 0)
    return scaled + hl.select(is_nan(x) | (x == constant(math.inf, x)), x, offset)


def sigmoid(x: Expr) -> Expr:
    """Like torch.sigmoid: neither the value nor the gradient overflows."""
    x = as_expr(x)
    floor = constant(-100 if x.type().bits() == 32 else -800, x)  # exp gives 0 below it.
    decay = hl.exp(hl.max(-hl.abs(x), floor))
    return hl.select(is_nan(x), x, hl.select(x > 0, 1, decay) / (1 + decay))


def amax(x: Expr) -> Expr:
    """Like torch.amax over the RDom in `x`: NaN wins, and ties split the gradient."""
    return unrank(hl.maximum(rank(as_expr(x))))


def rank(x: Expr) -> Expr:
    """An integer that sorts as the float does, with NaN on top."""
    bits, top = _bits(x), _magnitude_mask(x)
    return hl.select(is_nan(x), top, bits < 0, bits ^ top, bits)


def unrank(ranked: Expr) -> Expr:
    flipped = hl.select(ranked < 0, ranked ^ _magnitude_mask(ranked), ranked)
    return hl.reinterpret(hl.Float(ranked.type().bits()), flipped)


def is_nan(x: Expr) -> Expr:
    """hl.is_nan copies all that lies below it, as a tree. Every kernel's tests are strict."""
    return x != x


def as_expr(x: Any) -> Expr:
    return x if isinstance(x, hl.Expr) else hl.Expr(x)


def _type_of(x: Expr) -> Any:
    return (x if isinstance(x, hl.ImageParam | hl.Func) else as_expr(x)).type()


def _same_type(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    a = constant(a, b) if isinstance(a, int | float) else as_expr(a)
    b = constant(b, a) if isinstance(b, int | float) else as_expr(b)
    common = (a + b).type()
    return hl.cast(common, a), hl.cast(common, b)


def _bits(x: Expr) -> Expr:
    return hl.reinterpret(hl.Int(x.type().bits()), x)


def _magnitude_mask(x: Expr) -> Expr:
    return hl.Int(x.type().bits()).max()
