"""The functions of torch that are said in the Program's own operations, with torch's gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ...ir.expr import INDEX, Expr, apply, bits, cast, const, is_float, node, select
from ...ir.intervals import Analysis
from ...ir.simplify import simplify
from .values import Value, as_kind, as_value, common_kind, computed, kind_of, tracer

_FLOAT_OPERATIONS = {
    **{name: name for name in "sqrt sin cos tan asin acos atan atan2 sinh cosh tanh".split()},  # noqa: SIM905
    **{name: name for name in ("asinh", "acosh", "atanh", "erf", "sigmoid", "log1p", "expm1")},
    **{"exp": "exp", "log": "log", "true_divide": "div"},
}
_CASTS = {"float": "float32", "double": "float64", "long": "int64", "int": "int32"}
_CASTS |= {"short": "int16", "char": "int8", "byte": "uint8", "bool": "bool"}


def where(condition: Any, input: Any, other: Any) -> Value:
    test = as_value(condition)
    if test.kind != "bool":
        raise TypeError(f"torch.where needs a bool condition, got {test.kind}")
    chosen = computed(lambda a, b: select(test.expr, a, b), input, other)
    return Value(chosen.expr, chosen.kind, chosen.weak and test.weak)


def _arithmetic(op: str, for_bools: str | None = None) -> Callable[[Any, Any], Value]:
    def function(input: Any, other: Any) -> Value:
        a, b = as_value(input), as_value(other)
        if common_kind(a, b) != "bool":
            return computed(functools.partial(apply, op), a, b)
        if a.weak and b.weak:  # Python's bools count.
            return function(as_kind(a, "int64", weak=True), b)
        if for_bools is None:
            raise TypeError("bools cannot be subtracted; use ^ or ~, or .long() first")
        return computed(functools.partial(apply, for_bools), a, b)

    return function


def _with_alpha(function: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    def scaled(input: Any, other: Any, *, alpha: Any = None) -> Value:
        return function(input, other if alpha is None else as_value(other) * alpha)

    return scaled


def _divisor_is_plain(b: Expr) -> bool:
    """Where it is not negative, Halide's quotient and remainder are torch's."""
    while b.op == "cast" and b.args[0].type == INDEX and bits(b.type) >= 32:
        b = b.args[0]
    b = simplify(b)
    if b.op == "const" or b.type != INDEX:
        return b.type.startswith("uint") or (b.op == "const" and b.detail >= 0)
    return Analysis(tracer().scope.hulls).proves(b >= 0)


def _sign_of(b: Expr) -> Expr:
    return select(b < 0, const(-1, b.type), 1)


def _remainder(a: Expr, b: Expr) -> Expr:
    if is_float(a.type) or _divisor_is_plain(b):
        return a % b
    if a.type == INDEX and not (a.data or b.data):  # In this form, its bounds are tight.
        return a * _sign_of(b) % (b * _sign_of(b)) * _sign_of(b)
    return a % b + select((a % b).equals(0), 0, apply("min", b, 0))


def _quotient(a: Expr, b: Expr) -> Expr:
    if is_float(a.type):
        below_zero = ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))
        small = select(below_zero, const(-1, a.type), 0)
        whole = apply("round", (a - a % b) / b)
        return select(b.equals(0), a / b, select(apply("abs", a) < apply("abs", b), small, whole))
    if _divisor_is_plain(b):
        return a // b
    if a.type == INDEX and not (a.data or b.data):
        return a * _sign_of(b) // (b * _sign_of(b))
    return a // b + select((a % b).equals(0), 0, apply("clamp", b, -1, 0))


def fmod(input: Any, other: Any) -> Value:
    a, size = as_value(input), absolute(other)
    if is_float(common_kind(a, size)):
        return where(a < 0, -(-a % size), a % size)
    return where((a < 0) & (a % size != 0), a % size - size, a % size)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    a = as_value(input)
    if rounding_mode == "floor":
        return a // other
    quotient = a.true_divide(other)
    if rounding_mode is None:
        return quotient
    if rounding_mode != "trunc":
        raise ValueError(
            f"div: rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}"
        )
    if is_float(common_kind(a, as_value(other))):
        return quotient.trunc()
    return (a - fmod(a, other)) // other


def power(input: Any, exponent: Any) -> Any:
    base, times = as_value(input), as_value(exponent)
    kind = common_kind(base, times)
    count = times.expr.detail if times.expr.op == "const" else None
    if is_float(kind) or (base.weak and times.weak and count is not None and count < 0):
        return computed(functools.partial(apply, "pow"), base, times, floating=True)
    if base.expr.op == "const" and base.expr.detail == 2 and count is None:
        return as_kind(as_value(1), kind, base.weak) << times
    if count is None or count < 0:
        raise TypeError("an integer's power must be a constant, 0 or more; use a float as the base")
    result = as_kind(as_value(1), kind, base.weak and times.weak)
    for digit in f"{count:b}":
        result = result * result * base if digit == "1" else result * result
    return result


def _on_bits(op: str, for_bools: Callable[..., Expr] | None = None) -> Callable[..., Value]:
    def function(*operands: Any) -> Value:
        values = list(map(as_value, operands))
        if op == "bitwise_not" and values[0].weak and values[0].kind == "bool":
            raise TypeError("~ of a Python bool is -1 or -2; write `flag == 0`")
        if is_float(kind := common_kind(*values)) or (kind == "bool" and not for_bools):
            raise TypeError(f"{op} needs integers, got {kind}")

        def on_integers(*args: Expr) -> Expr:
            first, *others = (cast(kind, arg) for arg in args)
            if not op.startswith("shift"):
                return apply(op, first, *others)
            # Halide shifts the other way by a negative count, and leaves a long one undefined.
            count, longest = others[0], bits(kind) - 1
            shifted = apply(op, first, apply("clamp", count, 0, longest))
            empty = select(first < 0, const(-1, kind), 0) if op == "shift_right" else 0
            return select((count >= 0) & (count <= longest), shifted, empty)

        return computed(for_bools if for_bools and kind == "bool" else on_integers, *values)

    return function


def _differ(a: Expr, b: Expr) -> Expr:
    return (a & ~b) | (~a & b)


def _logical(function: Callable[..., Expr]) -> Callable[..., Value]:
    return lambda *operands: computed(function, *(as_kind(as_value(o), "bool") for o in operands))


def _comparison(function: Callable[[Expr, Expr], Expr]) -> Callable[[Any, Any], Value]:
    def on_numbers(*args: Expr) -> Expr:
        return function(*(cast("uint8", a) if a.type == "bool" else a for a in args))

    return lambda input, other: computed(on_numbers, input, other)


def _extreme(op: str, for_bools: str) -> Callable[..., Value]:
    def chosen(a: Expr, b: Expr) -> Expr:
        return apply(
            for_bools if a.type == "bool" else f"torch_{op}" if is_float(a.type) else op, a, b
        )

    return lambda input, other: computed(chosen, input, other)


def clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise TypeError("clamp needs min or max")
    ends = {op: as_value(end) for op, end in (("max", min), ("min", max)) if end is not None}
    are_numbers = all(end.weak for end in ends.values())

    def clamped(a: Expr, *limits: Expr) -> Expr:
        """At a tie, a number takes the whole gradient and a value half. Crossed ends give `max`."""
        if not is_float(a.type) and len(limits) == 2:
            return apply("clamp", a, apply("min", *limits), limits[1])
        result = a
        for op, limit in zip(ends, limits, strict=True):
            if is_float(a.type) and are_numbers:
                limit = limit if simplify(limit).op == "const" else apply("detach", limit)
            result = apply(
                f"torch_{op}" if is_float(a.type) and not are_numbers else op, result, limit
            )
        if are_numbers or len(limits) == 1:
            return result
        return select(limits[0].equals(limits[1]), apply("clamp", a, *limits), result)

    return computed(clamped, input, *ends.values(), shrinks=True)


def _negative(input: Any) -> Any:
    value = as_value(input)
    return value * -1 if is_float(value.kind) else False - value  # False widens no dtype.


def absolute(input: Any) -> Value:
    def magnitude(a: Expr) -> Expr:
        if a.type == "bool" or a.type.startswith("uint"):
            return a
        return apply("torch_abs", a) if is_float(a.type) else apply("max", a, -a)

    return computed(magnitude, input)


def _of_floats(op: str) -> Callable[[Any], Value]:
    """It leaves an integer as it is."""
    return lambda input: computed(lambda a: apply(op, a) if is_float(a.type) else a, input)


def _floating(op: str) -> Callable[..., Value]:
    return lambda *operands: computed(functools.partial(apply, op), *operands, floating=True)


def _cast_to(kind: str) -> Callable[[Any], Value]:
    return lambda input: as_kind(as_value(input), kind)


def to(input: Any, dtype: Any) -> Value:
    return as_kind(as_value(input), dtype.kind if isinstance(dtype, Value) else kind_of(dtype))


def full_like(input: Any, fill_value: Any) -> Value:
    return as_kind(as_value(fill_value), as_value(input).kind)


def _is(test: Callable[[Expr], Expr], for_integers: bool) -> Callable[[Any], Value]:
    return lambda input: computed(
        lambda a: test(a) if is_float(a.type) else const(for_integers, "bool"), input
    )


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _floating(op) for name, op in _FLOAT_OPERATIONS.items()},
    **{name: _of_floats(name) for name in ("floor", "ceil", "round", "trunc", "detach")},
    **{name: _cast_to(kind) for name, kind in _CASTS.items()},
    **{f.__name__: f for f in (where, clamp, div, fmod, to, full_like)},
    "add": _with_alpha(_arithmetic("add", "or")),
    "sub": _with_alpha(_arithmetic("sub")),
    "mul": _arithmetic("mul", "and"),
    "floor_divide": lambda input, other: computed(_quotient, input, other),
    "remainder": lambda input, other: computed(_remainder, input, other, shrinks=True),
    "pow": power,
    "neg": _negative,
    "positive": as_value,
    "abs": absolute,
    "sign": lambda input: where(
        input > 0, full_like(input, 1), where(input < 0, full_like(input, -1), 0)
    ),
    "square": lambda input: as_value(input) * input,
    "clamp_min": lambda input, min: clamp(input, min),
    "clamp_max": lambda input, max: clamp(input, None, max),
    "maximum": _extreme("max", "or"),
    "minimum": _extreme("min", "and"),
    "lt": _comparison(Expr.__lt__),
    "le": _comparison(Expr.__le__),
    "gt": _comparison(Expr.__gt__),
    "ge": _comparison(Expr.__ge__),
    "eq": _comparison(Expr.equals),
    "ne": _comparison(lambda a, b: ~a.equals(b)),
    "isnan": _is(lambda a: node("is_nan", "bool", (a,)), False),
    "isinf": _is(lambda a: apply("torch_abs", a).equals(math.inf), False),
    "isfinite": _is(lambda a: apply("torch_abs", a) < math.inf, True),
    "logical_and": _logical(Expr.__and__),
    "logical_or": _logical(Expr.__or__),
    "logical_xor": _logical(_differ),
    "logical_not": _logical(Expr.__invert__),
    "bitwise_and": _on_bits("bitwise_and", Expr.__and__),
    "bitwise_or": _on_bits("bitwise_or", Expr.__or__),
    "bitwise_xor": _on_bits("bitwise_xor", _differ),
    "bitwise_not": _on_bits("bitwise_not", Expr.__invert__),
    "bitwise_left_shift": _on_bits("shift_left"),
    "bitwise_right_shift": _on_bits("shift_right"),
    "masked_fill": lambda input, mask, value: where(mask, full_like(input, value), input),
    "type_as": to,
    "zeros_like": lambda input: full_like(input, 0),
    "ones_like": lambda input: full_like(input, 1),
}
