"""Gives a Python float the precision of what it meets, or else the kernel's.

Halide's binding makes every one a float32, and takes float32 for a function of an integer too.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import halide as hl

from ...binding import hooks

_EXPRESSIONS = (hl.Expr, hl.Var, hl.RVar, hl.RDom, hl.Param, hl.FuncRef, hl.FuncTupleElementRef)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OF_FLOATS = (
    *("sqrt", "exp", "log", "hypot", "atan2", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "floor", "ceil", "round", "trunc"),
)
_OF_NUMBERS = ("min", "max", "clamp", "select", "mux", "lerp", "abs", "absd", "cast")


def _float_bits(value: Any) -> int:
    """0 unless it has a floating type, which a Python number has not."""
    if isinstance(value, tuple | list):
        return max(map(_float_bits, value), default=0)
    with contextlib.suppress(hl.HalideError):  # A Func that is not defined yet.
        if isinstance(value, _EXPRESSIONS[1:]):
            value = hl.Expr(value)
        if isinstance(value, hl.Expr | hl.Func | hl.ImageParam | hl.Buffer):
            value = value.type()
        if isinstance(value, hl.Type) and value.is_float():
            return int(value.bits())
    return 0


def _is_literal(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _with_literals(value: Any, bits: int) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_with_literals(item, bits) for item in value)
    return (hl.f64 if bits == 64 else hl.f32)(float(value)) if _is_literal(value) else value


class Promotion:
    """Stand-ins for Halide's functions. Each takes the original first."""

    def __init__(self, kernel_bits: int) -> None:
        self._kernel_bits = kernel_bits

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {
            **dict.fromkeys(_OF_FLOATS, self._of_floats),
            **dict.fromkeys(_OF_NUMBERS, self._of_numbers),
            "pow": self._power,
            "BoundaryConditions.constant_exterior": self._padded,
        }

    @contextlib.contextmanager
    def in_methods(self) -> Iterator[None]:
        names = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_COMPARISONS]
        methods: dict[str, Callable[..., Any]] = {f"__{name}__": self._operator for name in names}
        methods["__pow__"] = lambda _, base, exponent: hl.pow(base, exponent)
        methods["__rpow__"] = lambda _, exponent, base: hl.pow(base, exponent)
        with contextlib.ExitStack() as stack:
            for owner in _EXPRESSIONS:
                for name, method in methods.items():
                    stack.enter_context(hooks.wrapped(owner, name, method))
            stack.enter_context(hooks.wrapped(hl.Func, "__setitem__", self._definition))
            stack.enter_context(hooks.wrapped(hl.Tuple, "__init__", self._tuple))
            yield

    def _bits(self, values: Iterable[Any]) -> int:
        return _float_bits(list(values)) or self._kernel_bits

    def _operator(self, original: Any, value: Any, other: Any) -> Any:
        return original(value, _with_literals(other, self._bits([value] * _is_literal(other))))

    def _of_numbers(self, original: Any, *values: Any) -> Any:
        bits = self._bits(values)
        if bits == 64 and not isinstance(values[0], hl.Type):
            values = tuple(
                hl.f64(v) if isinstance(v, _EXPRESSIONS) and _float_bits(v) else v for v in values
            )
        return original(*_with_literals(values, bits))

    def _of_floats(self, original: Any, *values: Any) -> Any:
        return original(*(map(hl.f64, values) if self._bits(values) == 64 else values))

    def _power(self, original: Any, base: Any, exponent: Any) -> Any:
        if isinstance(exponent, numbers.Integral):  # Halide multiplies, in the type of the base.
            return original(_with_literals(base, self._kernel_bits), exponent)
        return self._of_floats(original, base, exponent)

    def _padded(self, original: Any, *values: Any, **named: Any) -> Any:
        bits = self._bits([*values[:1], named.get("f")])
        named = {key: _with_literals(value, bits) for key, value in named.items()}
        return original(*(_with_literals(value, bits) for value in values), **named)

    def _tuple(self, original: Any, whole: Any, values: Any) -> None:
        original(whole, _with_literals(values, self._kernel_bits))

    def _definition(self, original: Any, func: Any, place: Any, value: Any) -> None:
        """A Func that has a floating type keeps it."""
        bits = _float_bits(func)
        if isinstance(value, _EXPRESSIONS) and 0 < bits < _float_bits(value) == self._kernel_bits:
            value = hl.cast(func.type(), value)
        original(func, place, _with_literals(value, bits or self._kernel_bits))
