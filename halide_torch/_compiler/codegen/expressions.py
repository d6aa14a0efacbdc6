"""Turns our expressions into Halide's, with arithmetic that no tensor's contents can upset."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import halide as hl

from ..binding.dtypes import halide_type
from ..binding.math import abs as magnitude
from ..binding.math import as_expr, exp, is_nan, log
from ..errors import BuildError
from ..frontend.generators.idioms import FLOAT32_FUNCTIONS, FLOAT_FUNCTIONS
from ..ir.expr import BOUNDARIES, INDEX, Expr, bits, is_float, limits, walk
from ..ir.magnitudes import is_exact
from ..ir.tameness import is_tame
from . import float_math, vector_math

Outside: TypeAlias = Callable[["Translator", Expr], Any]

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "lt", "le", "eq")},
    **dict.fromkeys(("and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("or", "bitwise_or"), operator.or_),
    "not": hl.logical_not,
    "is_nan": is_nan,
    "bitwise_not": operator.invert,
    "bitwise_xor": operator.xor,
    "div": operator.truediv,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "mux": lambda index, *choices: _chosen(index, choices),
    "promise": hl.unsafe_promise_clamped,
    "hidden": lambda value: value + _opaque_zero(value.type()),
    "opaque": lambda value: _opaque(value),
    "guard": lambda condition: condition,
    **dict.fromkeys(("total", "rounded"), lambda value: value),
    "scatter_gather": lambda *values: hl.gather(list(values)),
    "require": lambda value, condition, *parts: hl.require(condition, value, *map(as_expr, parts)),
    "print": lambda value, condition, *parts: hl.print_when(condition, value, *parts),
}
_UNKNOWN = ("size", "scalar", "stride", "load", "self", "state", "fold")
_WRAPPING = ("add", "sub", "mul")
_ON_32_BITS = ("reinterpret", "popcount", "count_leading_zeros", "count_trailing_zeros")
_EXTREMES = {"max": float_math.maximum, "min": float_math.minimum}


def constant(value: float, type_: str) -> Any:
    if is_float(type_):
        return hl.cast(halide_type(type_), hl.f64(float(value)))
    if abs(value) < 2**31:
        return hl.cast(halide_type(type_), hl.i32(int(value)))
    high, low = (constant(part, "uint64") for part in divmod(int(value) % 2**64, 2**30))
    return hl.cast(halide_type(type_), (high << 30) | low)


def _chosen(index: Any, choices: Sequence[Any]) -> Any:
    """Halide drops steps that it should run from a loop whose condition is a mux of bools."""
    if not choices[0].type().is_bool():
        return hl.mux(index, list(choices))
    *numbered, result = choices
    for number, choice in enumerate(numbered):
        result = ((index == number) & choice) | ((index != number) & result)
    return result


def never() -> Any:
    """False, as LLVM can see and Halide cannot."""
    return hl.strict_float(hl.f32(1) < 0)


def hidden(value: Any, zero: Any) -> Any:
    """The same float, of which LLVM knows nothing."""
    word = hl.Int(value.type().bits())
    return hl.reinterpret(value.type(), hl.reinterpret(word, value) ^ hl.cast(word, zero))


def _opaque_zero(type_: Any) -> Any:
    """Halide's simplifier knows no range for it, while its bounds inference sees one value."""
    zero = hl.cast(type_, never())
    return zero | (0 - zero)


def _opaque(index: Any) -> Any:
    """Hides its range from Halide, which would drop a clamp on the strength of a false proof."""
    # LLVM folds this, and Halide does not. A constant would be moved out of a GPU's kernel.
    always = hl.strict_float(hl.f32(hl.i32(index & 1)) < 2)
    return index ^ hl.cast(index.type(), hl.select(always, 0, -1))


def _is_rounded(e: Expr) -> bool:
    while e.op == "cast" and not is_float(e.args[0].type):
        e = e.args[0]
    return e.op == "cast" and e.type != "bool"


def _saturated(value: Any, source: str, target: str) -> Any:
    """NaN gives 0. LLVM's own conversion of a value out of range is undefined."""
    if bits(source) == 16:
        value, source = hl.f32(value), "float32"
    (low, high), digits = limits(target), 24 if source == "float32" else 53
    below = high >> (spare := max(high.bit_length() - digits, 0)) << spare
    safe = hl.select(is_nan(value), constant(0, source), value)
    safe = hl.clamp(safe, constant(low, source), constant(below, source))
    result = hl.cast(halide_type(target), safe)
    return (
        hl.select(value > constant(below, source), constant(high, target), result)
        if spare
        else result
    )


def _boundary(op: str, index: Any, low: Any, high: Any, marked: bool) -> Any:
    if op != "clamp":
        last = high - low
        if op == "wrap":
            folded = (index - low) % (last + 1)
        elif op == "mirror":
            folded = (index - low) % (2 * last + 2)
            folded = hl.min(folded, 2 * last + 1 - folded)
        else:
            folded = (index - low) % (2 * last)
            folded = hl.min(folded, 2 * last - folded)
        folded = _opaque(folded)  # The clamp must stay, for Halide's bounds inference is weaker.
        inside = (index >= low) & (index <= high)
        index = hl.select(inside, hl.likely(index), low + folded) if marked else low + folded
    return hl.clamp(hl.likely(index) if marked else index, low, high)


class Translator:
    """`outside` translates whatever is not arithmetic: variables, reads and folds.

    The `wide` nodes are computed in 64 bits, though their type has 32. A `zero` is one that LLVM
    cannot see.
    """

    def __init__(
        self,
        known: Mapping[Expr, Any],
        outside: Outside,
        wide: Container[Expr] = (),
        zero: Any = None,
        on_gpu: bool = False,
    ) -> None:
        self._done, self._outside, self._wide = dict(known), outside, wide
        self._zero, self._on_gpu = zero, on_gpu

    def __call__(self, root: Expr) -> Any:
        """In its own type."""
        value = self.value(root)
        return hl.cast(halide_type(root.type), value) if root in self._wide else value

    def index(self, root: Expr) -> Any:
        """One that is too large stays too large for any buffer, so that Halide reports it."""
        value = self.value(root)
        return hl.i32(hl.clamp(value, 2 - 2**31, 2**31 - 2)) if root in self._wide else value

    def running_sum(self, root: Expr) -> Any:
        return self(root)

    def value(self, root: Expr) -> Any:
        for e in walk([root], self._operands):
            if e not in self._done:
                self._done[e] = self._translate(e)
        return self._done[root]

    def _operands(self, e: Expr) -> tuple[Expr, ...]:
        if e in self._done or e.op == "fold":
            return ()
        return (
            e.args[0].args + e.args[1:]
            if e.op in BOUNDARIES and e.args[0].op == "likely"
            else e.args
        )

    def _translate(self, e: Expr) -> Any:
        if e.op == "var" or e.op in _UNKNOWN:
            return self._outside(self, e)
        if e.op in ("const", "text"):
            type_ = "int64" if e in self._wide else e.type
            return e.detail if e.op == "text" else constant(e.detail, type_)
        operands = self._operands(e) if e.op in BOUNDARIES else e.args
        args = [self._done[arg] for arg in operands]
        if e.op == "result":
            return args[0][e.detail]
        if e.op in _ON_32_BITS:
            args = list(map(self, operands))
        if is_float(e.type):
            return self._float(e, *map(as_expr, args))
        if e.op == "le" and is_float(e.args[0].type):  # Halide's own is true of NaN on x86.
            return (args[0] < args[1]) | (args[0] == args[1])
        if e.op == "cast" and is_float(e.args[0].type) and e.type != "bool":
            return _saturated(args[0], e.args[0].type, e.type)
        if e.op in _ON_32_BITS or not any(each in self._wide for each in (e, *operands)):
            return _integer(e, e.type, args)
        if e.op != "cast":
            types = {each.type for each in (e, *operands) if each in self._wide}
            pairs = zip(operands, args, strict=True)
            args = [hl.i64(arg) if operand.type in types else arg for operand, arg in pairs]
        value = _integer(e, "int64" if bits(e.type) == 32 else e.type, args)
        return value if e in self._wide else hl.cast(halide_type(e.type), value)

    def _hide(self, value: Any) -> Any:
        return value if self._zero is None else hidden(value, self._zero)

    def _float(self, e: Expr, *args: Any) -> Any:
        zero = constant(0, e.type)
        if e.op in ("scale", "meet"):
            vanishes = args[0] == zero if e.op == "scale" else (args[0] == zero) | (args[1] == zero)
            return hl.select(vanishes, zero, args[0] * args[1])
        if e.op == "div" and _may_become_zero(e.args[1], self._on_gpu):
            args = args[0], hl.select(never(), constant(1, e.type), args[1])
        if e.op == "product":
            return self._hide(args[0] * args[1]) if self._on_gpu else args[0] * args[1]
        if e.op in ("promise", "detach"):
            return args[0]
        if e.op in ("log1p", "expm1", "erf"):
            return getattr(float_math, e.op)(*args)
        on_vectors = (
            e.data or e.variables
        ) and not self._on_gpu  # A loop's ends need Halide's own.
        if e.op in vector_math.FUNCTIONS and e.type == "float32" and on_vectors:
            return vector_math.FUNCTIONS[e.op](args[0], vector_math.multiply_add)
        if (op := e.op.removeprefix("torch_")) in _EXTREMES and (op == e.op or _are_data(e.args)):
            # A constant goes second, where it needs no test for NaN.
            (_, a), (last, b) = sorted(zip(e.args, args, strict=True), key=_is_number)
            if _are_data(e.args):
                return float_math.extreme_of_data(op, a, b)
            return _EXTREMES[op](a, b, float_math.is_a_number(last))
        if e.op == "clamp":
            low, high = map(float_math.is_a_number, e.args[1:])
            return float_math.maximum(float_math.minimum(args[0], args[2], high), args[1], low)
        if e.op in ("exp", "log", "pow", "mod"):
            args = tuple(hl.f32(arg) if bits(e.type) == 16 else arg for arg in args)
            known = e.args[-1].detail if e.args[-1].op == "const" else None
            return hl.cast(zero.type(), _LIKE_TORCH[e.op](*args, known, self._hide))
        if e.op == "abs" and bits(e.type) > 16:
            return magnitude(args[0])
        return _plain(e.op, e.type, *args)


_LIKE_TORCH: dict[str, Callable[..., Any]] = {
    "exp": lambda x, *_: exp(x),
    "log": lambda x, *_: log(x),
    "pow": float_math.power,
    "mod": lambda a, b, known, _: float_math.remainder(a, b, known),
}


def _may_become_zero(divisor: Expr, on_gpu: bool) -> bool:
    """Halide refuses to divide by a constant 0, which a CPU's unrolled step may make of it."""
    if divisor.op == "const":
        return not divisor.detail
    if divisor.variables:
        return not on_gpu
    return not any(e.op in _UNKNOWN for e in walk([divisor]))


def _are_data(operands: Sequence[Expr]) -> bool:
    return all(e.data for e in operands) and not any(map(float_math.is_a_number, operands))


def _is_number(operand: tuple[Expr, Any]) -> bool:
    return float_math.is_a_number(operand[0])


def _integer(e: Expr, type_: str, args: list[Any]) -> Any:
    """`e`, computed in that type."""
    wild = e.type in (INDEX, "int64") and not all(map(is_tame, e.args))
    if (wild and e.op in _WRAPPING) or (e.op == "cast" and e.type.startswith("uint")):
        # Halide would convert a float straight to the unsigned type, and lose its sign.
        args = [_opaque(a) if _is_rounded(x) else a for x, a in zip(e.args, args, strict=True)]
    if wild and e.op in _WRAPPING:  # Signed overflow would be undefined.
        unsigned = (hl.reinterpret(hl.UInt(bits(type_)), arg) for arg in args)
        return hl.reinterpret(halide_type(type_), _OPERATORS[e.op](*unsigned))
    if wild and e.op in (*BOUNDARIES, "mod"):
        args[0] = _opaque(args[0])
    if e.op == "mod" and not wild and is_exact(e) and e.variables and e.args[1].op != "const":
        return _remainder(*args)
    if e.op == "cast" and e.type == INDEX and _may_not_fit(e.args[0]):
        return _opaque(hl.i32(args[0])) if type_ == INDEX else hl.i64(_opaque(hl.i32(args[0])))
    if e.op in BOUNDARIES:
        return _boundary(e.op, *args, marked=e.args[0].op == "likely")  # type: ignore[misc]
    return _plain(e.op, type_, *args)


def _remainder(a: Any, b: Any) -> Any:
    """Halide's simplifier knows that it cannot pass a positive `a`. This tells its bounds too."""
    return hl.min(a % b, hl.max(a, hl.clamp(0 - a, 0, 1) * hl.max(b, 0 - b)))


def _may_not_fit(e: Expr) -> bool:
    """Halide takes it that a cast to int32 keeps the value, and finds no fault with [0, -1]."""
    shrinks = e.op in (*BOUNDARIES, "mod", "min", "div", "shift_right", "bitwise_and", "cast")
    return e.type in ("uint32", "uint64") and not (shrinks or is_exact(e))


def _plain(op: str, type_: str, *args: Any) -> Any:
    if op in ("cast", "reinterpret", "saturating_cast", "undef"):
        return getattr(hl, op)(halide_type(type_), *args)
    function = (_OPERATORS | FLOAT_FUNCTIONS | FLOAT32_FUNCTIONS).get(op) or getattr(hl, op, None)
    if function is None:
        raise BuildError(f"Halide's {op} needs a schedule of the generator's own")
    return hl.cast(halide_type(type_), function(*args))
