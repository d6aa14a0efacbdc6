"""One operation of a Program in C++, given its operands. csrc/arithmetic.h has the helpers."""

import math
from collections.abc import Sequence

from ..errors import Refusal
from ..ir.expr import BOUNDARIES, INDEX, Expr, bits, is_float, limits
from ..ir.tameness import is_tame

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_RING = {"add": "+", "sub": "-", "mul": "*", "product": "*"}
_BITWISE = {"and": "&", "or": "|", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_UNCHANGED = "promise hidden guard total rounded detach likely likely_if_innermost current".split()  # noqa: SIM905
_HELPERS = (
    *("min", "max", *BOUNDARIES, "div_round_to_zero", "mod_round_to_zero", "sigmoid"),
    *("shift_left", "shift_right", "popcount", "count_leading_zeros", "count_trailing_zeros"),
)
_LIBRARY = ["sqrt", "exp", "log", "log1p", "expm1", "erf", "pow", "floor", "ceil", "trunc", "fma"]
_LIBRARY += ["sin", "cos", "tan", "asin", "acos", "atan", "atan2"]
_LIBRARY += ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
_RENAMED = {"round": "rint", "abs": "fabs"}
_OF_FLOATS = {
    "div": "{0} / {1}",
    "mod": "ht::remainder({0}, {1})",
    "scale": "{0} == 0 ? 0 : {0} * {1}",
    "meet": "{0} == 0 || {1} == 0 ? 0 : {0} * {1}",
    "relu": "{0} <= 0 ? 0 : {0}",
    "absd": "fabs({0} - {1})",
    "inverse": "1 / {0}",
    "inverse_sqrt": "1 / sqrt({0})",
}
_OF_ANY_TYPE = {
    "select": "{0} ? {1} : {2}",
    "not": "!{0}",
    "is_nan": "{0} != {0}",
    "is_inf": "{0} == {0} && {0} - {0} != 0",
    "is_finite": "{0} - {0} == 0",
    "bitwise_not": "~{0}",
    "undef": "0",
}


class Arithmetic:
    """`index` is the C++ type of an int32 that no data decides."""

    def __init__(self, index: str = "int32_t") -> None:
        self._index = index

    def type_of(self, e: Expr) -> str:
        return self._index if e.type == INDEX and not e.data else type_name(e.type)

    def constant(self, value: float, type_: str) -> str:
        if type_ == "bool":
            return str(bool(value)).lower()
        if not is_float(type_):
            if type_ == INDEX and self._index == "int32_t" and abs(value) < 2**31:
                return str(value) if value >= 0 else f"({value})"
            if type_ == "uint32":
                return f"{value}u"
            name = self._index if type_ == INDEX else type_name(type_)
            return f"{name}({value})" if abs(value) < 2**31 else f"{name}({int(value) % 2**64}ull)"
        if not math.isfinite(value):
            word = 0x7FC00000 if math.isnan(value) else 0x7F800000 + (value < 0) * 2**31
            return f"{type_name(type_)}(ht::bits_as<float>({word:#x}u))"
        text = repr(float(value)) if bits(type_) == 64 else f"{float(f'{value:.9g}')!r}f"
        return f"({text})" if text.startswith("-") else text

    def operation(self, e: Expr, args: Sequence[str]) -> str:
        op, name = e.op.removeprefix("torch_").removeprefix("fast_"), self.type_of(e)
        if op in _UNCHANGED:
            return args[0]
        if op in _COMPARISONS:
            return f"{args[0]} {_COMPARISONS[op]} {args[1]}"
        if op in _BITWISE:
            return f"{args[0]} {_BITWISE[op]} {args[1]}"
        if op in _OF_ANY_TYPE:
            return _OF_ANY_TYPE[op].format(*args)
        if op == "mux":
            *numbered, last = args[1:]
            return "".join(f"{args[0]} == {i} ? {arg} : " for i, arg in enumerate(numbered)) + last
        if op in ("cast", "saturating_cast"):
            return self._converted(e, args[0])
        if op in ("reinterpret", "rank", "unrank"):
            helper = "bits_as" if op == "reinterpret" else op
            return f"ht::{helper}<{type_name(e.type)}>({type_name(e.args[0].type)}({args[0]}))"
        if op == "lerp":
            return self._interpolated(e, *args)
        if is_float(e.type):
            return self._of_floats(e, _RENAMED.get(op, op), args)
        return self._of_integers(e, op, args, name)

    def _of_floats(self, e: Expr, op: str, args: Sequence[str]) -> str:
        known = e.args[-1].detail if e.args[-1].op == "const" else None
        if op in _RING:
            return f"{args[0]} {_RING[op]} {args[1]}"
        if op in _OF_FLOATS:
            return _OF_FLOATS[op].format(*args)
        if op == "pow" and known in (0.5, -0.5, 1, -1, 2, -2, 3):  # Torch has the same cases.
            assert known
            whole = " * ".join([args[0]] * int(abs(known))) or f"sqrt({args[0]})"
            return whole if known > 0 else f"1 / ({whole})"
        if op in (*_LIBRARY, "rint", "fabs"):
            return f"{op}{'f' * (bits(e.type) < 64)}({', '.join(args)})"
        return _helper(op, f"<{type_name(e.type)}>", args)

    def _of_integers(self, e: Expr, op: str, args: Sequence[str], name: str) -> str:
        if op in _RING:
            if e.type in ("uint32", "uint64") or (
                e.type in (INDEX, "int64") and all(map(is_tame, e.args))
            ):
                return f"{args[0]} {_RING[op]} {args[1]}"
            unsigned = "uint64_t" if "64" in name else "uint32_t"  # It may wrap around.
            return f"{name}({unsigned}({args[0]}) {_RING[op]} {unsigned}({args[1]}))"
        if op in ("div", "mod"):
            divisor = e.args[1].detail if e.args[1].op == "const" else 0
            if divisor > 0 and divisor.bit_count() == 1:
                shift = divisor.bit_length() - 1
                return f"{args[0]} >> {shift}" if op == "div" else f"{args[0]} & {divisor - 1}"
            return f"ht::{op}<{name}>({args[0]}, {args[1]})"
        if op in ("abs", "absd"):
            a, b = (*args, "0")[:2]
            return f"{name}({a} < {b} ? uint64_t({b}) - {a} : uint64_t({a}) - {b})"
        return _helper(_RENAMED.get(op, op), f"<{name}>", args)

    def _converted(self, e: Expr, value: str) -> str:
        source = e.args[0].type
        if e.type == "bool":
            return f"{value} != 0"
        if bits(e.type) == 16 and is_float(e.type):
            return f"ht::rounded_to_{e.type}({value})"
        if is_float(e.type) or not (is_float(source) or e.op == "saturating_cast"):
            wraps = e.type == INDEX and source.startswith("uint")
            return f"{'int32_t' if wraps else self.type_of(e)}({value})"
        low, high = limits(e.type)
        if not is_float(source):
            low, high = max(low, limits(source)[0]), min(high, limits(source)[1])
        ends = ", ".join(self.constant(end, "int64") for end in (low, high))
        return f"ht::saturated<{type_name(e.type)}>({value}, {ends})"

    def _interpolated(self, e: Expr, a: str, b: str, weight: str) -> str:
        kind = e.args[2].type
        if kind == "bool":
            return f"{weight} ? {b} : {a}"
        real = type_name(e.type) if is_float(e.type) else "double"
        part = f"{real}({weight})" + ("" if is_float(kind) else f" / {limits(kind)[1]}u")
        mixed = f"{a} * (1 - {part}) + {b} * ({part})"
        return mixed if is_float(e.type) else f"{type_name(e.type)}(floor({mixed} + 0.5))"


def _helper(op: str, types: str, args: Sequence[str]) -> str:
    if op not in _HELPERS:
        raise Refusal(f"Halide's {op} needs a schedule of the generator's own on this device")
    return f"ht::{op}{types}({', '.join(args)})"


def type_name(type_: str) -> str:
    """A half type's values are held as floats."""
    if is_float(type_):
        return "double" if bits(type_) == 64 else "float"
    return type_ if type_ == "bool" else f"{type_}_t"
