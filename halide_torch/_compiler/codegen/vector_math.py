"""float32 functions for the CPU's vectors, where Halide's own are long or call the C library."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import halide as hl

from ..binding.math import abs as magnitude
from .float_math import maximum, minimum, polynomial

MultiplyAdd: TypeAlias = Callable[[Any, Any, Any], Any]

_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB  # Times 2**224.
# 1 / pi in pieces, whose products with a float32 are exact in float64.
_PIECES = [(_TWO_OVER_PI >> 224 - 28 * k) % 2**28 / 2 ** (28 * k + 1) for k in range(1, 8)]
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)]
_TANH_SERIES = [-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
# Within 1e-7 of exp, up to half of log(2) from 0.
_EXP_FIT = [1, 0.999999707, 0.499991492, 0.166676366, 0.0418979754, 0.00829030611]
_LOG_TWO = 355 / 512  # So short that its multiples are exact.
_ROUNDER = 1.5 * 2**23 + 254  # Adding it leaves the nearest integer and two biases in the low bits.


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def _odd_series(x: Any, coefficients: Sequence[float]) -> Any:
    """x + x^3 * (c0 + c1 x^2 + ...)"""
    return x + x * (x * x * polynomial(x * x, coefficients))


def _sine_of_half_turns(x: Any, offset: float) -> Any:
    """sin(x + offset * pi). Whole turns drop out of each piece, so any x keeps its precision."""
    products = [hl.f64(x) * hl.f64(piece) for piece in _PIECES]
    turns = hl.f64(offset)
    for product in products:
        turns = turns + (product - 2 * hl.round(product * 0.5))
    whole = hl.round(turns)
    value = _odd_series(hl.f32((turns - whole) * hl.f64(math.pi)), _SINE_SERIES)
    return hl.select(whole == 2 * hl.round(whole * 0.5), value, value * -1)


def _exp(x: Any, step: MultiplyAdd) -> Any:
    """Its power of two comes as two factors, which reach subnormals and infinity."""
    x = minimum(maximum(x, hl.f32(-105), True), hl.f32(89), True)
    rounded = step(x, hl.f32(1 / math.log(2)), hl.f32(_ROUNDER))
    whole, word = rounded - hl.f32(_ROUNDER), hl.reinterpret(hl.UInt(32), rounded)
    # If both products were fused, Halide would add up their constants.
    rest = step(whole, hl.f32(-_LOG_TWO), x) - whole * hl.f32(math.log(2) - _LOG_TWO)
    fit = functools.reduce(lambda p, c: step(p, rest, c), map(hl.f32, reversed(_EXP_FIT)))
    half = (word >> 1) << 23
    first, second = (hl.reinterpret(hl.Float(32), bits) for bits in (half, (word << 23) - half))
    return fit * first * second


def _sigmoid(x: Any, step: MultiplyAdd) -> Any:
    decay = _exp(magnitude(x) * -1, step)
    return hl.select(x > 0, 1, decay) / (1 + decay)


def _tanh(x: Any, step: MultiplyAdd) -> Any:
    decay = _exp(magnitude(x) * -2, step)
    far = (1 - decay) / (1 + decay)
    near = hl.select(x == 0, x, _odd_series(x, _TANH_SERIES))
    return hl.select(x > hl.f32(0.4), far, x < hl.f32(-0.4), far * -1, near)


FUNCTIONS: dict[str, Callable[[Any, MultiplyAdd], Any]] = {
    "sin": lambda x, _: hl.select(x == 0, x, _sine_of_half_turns(x, 0)),
    "cos": lambda x, _: _sine_of_half_turns(x, 0.5),
    **dict.fromkeys(("exp", "torch_exp"), _exp),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}
