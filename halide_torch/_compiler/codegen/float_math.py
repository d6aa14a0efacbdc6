"""Float functions with torch's values, where Halide's own lose NaN, infinities or precision."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

from ..binding.math import abs as magnitude
from ..binding.math import constant, exp, is_nan, log
from ..ir.expr import Expr

_LOG2_SERIES = [2 / math.log(2) / (2 * k + 1) for k in range(6)]
_EXP2_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(9)]
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves a float64's nearest integer in the low bits.
_BITS_A_STEP = 28  # A quotient this long times a float32 is exact in float64.


def maximum(a: Any, b: Any, b_is_a_number: bool) -> Any:
    """Halide's own gives its second operand if either is NaN."""
    return hl.max(b, a) if b_is_a_number else hl.select(is_nan(b), b, hl.max(b, a))


def minimum(a: Any, b: Any, b_is_a_number: bool) -> Any:
    return hl.min(b, a) if b_is_a_number else hl.select(is_nan(b), b, hl.min(b, a))


def extreme_of_data(op: str, a: Any, b: Any) -> Any:
    """Twice as fast under AVX2, but Halide finds no bounds for it. A float of all ones is NaN."""
    word = hl.Int(b.type().bits())
    ones = hl.select(is_nan(b), hl.cast(word, -1), hl.cast(word, 0))
    return hl.reinterpret(b.type(), hl.reinterpret(word, getattr(hl, op)(b, a)) | ones)


def is_a_number(e: Expr) -> bool:
    return not math.isnan(e.detail) if e.op == "const" else "int" in _source_type(e)


def _source_type(e: Expr) -> str:
    return e.args[0].type if e.op == "cast" else e.type


def power(base: Any, exponent: Any, known: float | None, hide: Callable[[Any], Any]) -> Any:
    """`known` is the exponent, if it is a constant. Torch has the same special cases."""
    if known in (0.5, -0.5, 1, -1, 2, -2, 3):
        assert known
        whole = {0.5: hl.sqrt(base), 1: base, 2: base * base, 3: base * base * base}[abs(known)]
        return whole if known > 0 else constant(1, base) / whole
    if base.type().bits() == 64:  # The C library's.
        return hl.pow(base, exponent)
    size, is_whole = magnitude(base), hl.floor(exponent) == exponent
    is_odd = is_whole & hl.logical_not(hl.floor(exponent * 0.5) * 2 == exponent)
    value = hide(hl.f32(_exp2(hide(hl.f64(exponent)) * _log2(hide(hl.f64(size))))))
    value = hl.select(size == 1, 1, value)
    value = hl.select(is_odd & (hl.reinterpret(hl.Int(32), base) < 0), value * -1, value)
    has_no_root = (base < 0) & (size < math.inf) & hl.logical_not(is_whole)
    return hl.select((exponent == 0) | (base == 1), 1, has_no_root, math.nan, value)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + constant(coefficient, x)
    return total


def _word(x: Any) -> Any:
    return hl.reinterpret(hl.UInt(64), x)


def _log2(x: Any) -> Any:
    """Of a float32 that is not negative, in float64."""
    # The exponent field that leaves a fraction between the square roots of 1/2 and of 2.
    field = _word(x * hl.f64(math.sqrt(2))) >> 52
    fraction = hl.reinterpret(hl.Float(64), _word(x) - ((field - 1023) << 52))
    whole = hl.reinterpret(hl.Float(64), _word(hl.f64(_ROUNDER)) + field) - hl.f64(_ROUNDER + 1023)
    ratio = (fraction - 1) / (fraction + 1)
    value = whole + ratio * polynomial(ratio * ratio, _LOG2_SERIES)
    return hl.select(x == 0, hl.f64(-math.inf), x < math.inf, value, x)


def _exp2(x: Any) -> Any:
    """In float64, over the range of float32."""
    x = minimum(maximum(x, hl.f64(-200), True), hl.f64(200), True)
    rounded = x + hl.f64(_ROUNDER)
    scale = hl.reinterpret(hl.Float(64), (_word(rounded) + 1023) << 52)
    return polynomial(x - (rounded - hl.f64(_ROUNDER)), _EXP2_SERIES) * scale


def log1p(x: Any) -> Any:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = 1 + x
    corrected = log(rounded) * (x / (rounded - 1))
    return hl.select((rounded == 1) | (x == constant(math.inf, x)), x, corrected)


def expm1(x: Any) -> Any:
    grown = exp(x)
    corrected = (grown - 1) * (x / log(grown))
    return hl.select(grown == 1, x, magnitude(x) < 1, corrected, grown - 1)


def erf(x: Any) -> Any:
    """Halide's own is for float32 alone, and gives NaN for a large argument."""
    near = minimum(maximum(x, constant(-6, x), True), constant(6, x), True)
    if x.type().bits() == 32:
        return hl.erf(near)
    # No term of this series is negative, so none cancels.
    total = hl.f64(1)
    for odd in range(241, 1, -2):
        total = 1 + total * (near * near) * hl.f64(2 / odd)
    value = total * near * hl.exp(near * near * -1) * hl.f64(2 / math.sqrt(math.pi))
    return hl.select(x > hl.f64(5.9), hl.f64(1), x < hl.f64(-5.9), hl.f64(-1), value)


def remainder(a: Any, b: Any, known: float | None) -> Any:
    """Exact, with the sign of `b`. `known` is `b`, if it is a constant."""
    size, divisor = magnitude(a), magnitude(b)
    if a.type().bits() == 64:
        left = _float64_remainder(size, divisor)
    else:
        left = _float32_remainder(size, divisor, abs(known or 0))
    left = hl.select(size < divisor, size, left)
    signed = hl.select(hl.reinterpret(hl.Int(a.type().bits()), a) < 0, left * -1, left)
    crosses = (left > 0) & ((a < 0) != (b < 0))
    is_defined = (size < math.inf) & (divisor > 0)
    return hl.select(is_defined, hl.select(crosses, signed + b, signed), constant(math.nan, a))


def _float32_remainder(a: Any, b: Any, known: float) -> Any:
    """Long division in float64, by as many digits as the quotient can have."""
    digits = 128 - (math.frexp(known)[1] - 1 if 0 < known < math.inf else -149)
    left, divisor = hl.f64(a), hl.f64(b)
    inverse = hl.f64(1) / divisor
    for step in reversed(range(max(math.ceil(digits / _BITS_A_STEP), 1))):
        scale = 2.0 ** (step * _BITS_A_STEP)
        quotient = hl.round(left * (inverse * hl.f64(1 / scale)))
        left = left - quotient * (divisor * hl.f64(scale))
    return hl.f32(hl.select(left < 0, left + divisor, left))


def _float64_remainder(a: Any, b: Any) -> Any:
    """Of the integers m * 2**k and n, with the power of two taken modulo n by squaring."""
    (m, high), (n, low) = _mantissa_and_exponent(a), _mantissa_and_exponent(b)
    n, gap = hl.max(n, 1), hl.max(high - low, 0)

    def product(p: Any, q: Any) -> Any:
        # The quotient is off by a few at most, so the difference survives wrapping around.
        quotient = hl.u64(hl.i64(hl.f64(p) * hl.f64(q) / hl.f64(n)))
        return hl.reinterpret(hl.Int(64), hl.u64(p) * hl.u64(q) - quotient * hl.u64(n)) % n

    factor = (hl.i64(1) << hl.u64(gap >> 6)) % n
    for bit in reversed(range(6)):
        factor = product(factor, factor << hl.u64((gap >> bit) & 1))
    # In two steps, since 2**(low - 1075) may be subnormal.
    half = hl.u64(low) >> 1
    scales = (hl.reinterpret(hl.Float(64), e << 52) for e in (half + 486, hl.u64(low) - half + 485))
    return hl.f64(product(m % n, factor)) * next(scales) * next(scales)


def _mantissa_and_exponent(x: Any) -> tuple[Any, Any]:
    word = hl.reinterpret(hl.Int(64), x)
    exponent = hl.max(word >> 52, 1)
    return word - ((exponent - 1) << 52), exponent
