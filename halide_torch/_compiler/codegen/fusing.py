"""Fused multiply-add on a CPU, which Halide gives only to arithmetic that is not strict.

So the target is not strict, and every definition is, but for a Func that multiplies and adds. LLVM
takes it that its result is never NaN, and likewise a conversion between floats. So these pass
through a zero that it cannot see, before they are tested or stored.
"""

import functools
import math
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import halide as hl
import numpy as np

from ..ir.costs import is_a_simple_power, work
from ..ir.expr import AS_WRITTEN, Expr, apply, bits, const, is_const, is_float, walk
from ..ir.program import Program
from . import vector_math
from .expressions import Outside, Translator

_SPOILERS = ("absd", "saturating_cast")  # These are left to Halide, which would lose their NaN.
_CONVERTING = ("pow", "mod", "sin", "cos")  # Between floats, inside.
_LONG = (*vector_math.FUNCTIONS, *_CONVERTING, "log", "log1p", "expm1", "erf")
_LARGEST_TREE = 400_000  # hl.strict_float visits a shared node once for each way to it.
_COPIES = {"div": 1, "sqrt": 1, "lerp": 1.5, "scale": 2}  # Ways to its operands.
_PRODUCTS = ("mul", "scale", "meet")
_RING, _EXPONENTIALS = ("add", "sub", "mul", "product"), ("exp", "torch_exp")
_OPAQUE = ("scalar", "load", "self", "result")
_ZEROS = np.zeros(2, np.int32)


def gains_from_fusing(program: Program, target: Any) -> bool:
    stages, sizes = program.every_stage(), dict[Expr, float]()
    for e in walk(e for stage in stages for e in stage.expressions()):
        copies = 1 if work(e) <= 1 or e.op in _LONG else _COPIES.get(e.op, 3)
        sizes[e] = 1 if e.op == "result" else 1 + copies * sum(sizes[arg] for arg in e.args)
    floats = [e for e in sizes if is_float(e.type)]
    return (
        target.has_feature(hl.TargetFeature.FMA)
        and any(e.op in (*_PRODUCTS, "lerp", *vector_math.FUNCTIONS) for e in floats)
        and max(sizes.values()) <= _LARGEST_TREE
        and not any(stage.extern for stage in stages)
        and not any(map(_spoils, floats))
    )


def _spoils(e: Expr) -> bool:
    mixed = e.op == "lerp" and e.args[2].type != e.type
    return e.op in _SPOILERS or "fast_" in e.op or bits(e.type) < 32 or mixed


def _is_ordinary(e: Expr) -> bool:
    """Halide and LLVM would fold a constant 0 or infinity, whatever the other operand is."""
    return e.op != "const" or 0 < abs(e.detail) < math.inf


def _is_product(e: Expr) -> bool:
    return e.op in _PRODUCTS and all(map(_is_ordinary, e.args))


def _is_a_complement(e: Expr) -> bool:
    """LLVM would turn `a * (1 - w) + b * w` into `a + (b - a) * w`."""
    return e.op == "sub" and is_const(e.args[0], 1)


def _factors_in(e: Expr) -> set[Expr]:
    factors = walk([e], lambda each: each.args if each.op in (*_PRODUCTS, "product") else ())
    return {factor for factor in factors if not is_const(factor, -1)}


def _as_a_func(function: Callable[..., Any], count: int, type_: Any) -> Callable[..., Any]:
    """`hl.strict_float` stops at a Func, which Halide inlines later. Its arguments must be ints."""
    shifts, whole = range(0, type_.bits(), 32), hl.UInt(type_.bits())
    func, words = hl.Func(), [[hl.Var() for _ in shifts] for _ in range(count)]

    def joined(parts: list[Any]) -> Any:
        placed = (hl.cast(whole, hl.u32(p)) << s for p, s in zip(parts, shifts, strict=True))
        return hl.reinterpret(type_, functools.reduce(hl.Expr.__or__, placed))

    def call(*values: Any) -> Any:
        parts = (hl.u32(hl.reinterpret(whole, value) >> s) for value in values for s in shifts)
        return hl.Expr(func[tuple(hl.reinterpret(hl.Int(32), part) for part in parts)])

    func[tuple(word for each in words for word in each)] = function(*map(joined, words))
    return call


class Fuser:
    """What the definitions of one pipeline share."""

    def __init__(self) -> None:
        # Its index is strict, which turns LLVM's global assumptions off.
        index = hl.select(hl.strict_float(hl.f32(1) < 0), 1, 0)
        self.zero = hl.Buffer(_ZEROS, "halide_torch_zeros")[index]
        self._funcs: dict[object, Callable[..., Any]] = {}

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(a.type().bits(), lambda a, b, c: a * b + c, a, b, c)

    def call(self, key: object, function: Callable[..., Any], *values: Any) -> Any:
        if key not in self._funcs:
            self._funcs[key] = _as_a_func(function, len(values), values[0].type())
        return self._funcs[key](*values)


class FusingTranslator(Translator):
    """The `counters` are variables that a vector's lanes share."""

    def __init__(
        self,
        known: Mapping[Expr, Any],
        outside: Outside,
        wide: Container[Expr],
        fuser: Fuser,
        counters: Collection[Expr],
    ) -> None:
        super().__init__(known, outside, wide, fuser.zero)
        self._fuser, self._counters = fuser, counters
        self._loose: dict[Expr, Any] = {}  # Values that LLVM trusts, before they are hidden.
        self._in_sums: dict[Expr, set[Expr]] = {}  # The factors of their terms.
        # Those in which LLVM can find no choice, root or quotient.
        self._plain = {e for e in known if e.op == "state"}

    def __call__(self, root: Expr) -> Any:
        """LLVM may see through a small buffer, so what is stored is hidden too."""
        value = super().__call__(root)
        is_safe = root in self._plain or root in self._loose or not is_float(root.type)
        return hl.strict_float(value if is_safe else self._hide(value))

    def index(self, root: Expr) -> Any:
        return hl.strict_float(super().index(root))

    def running_sum(self, root: Expr) -> Any:
        """Its reader hides it once it is whole, unless unrolled steps would share a factor."""
        value, factors = self.value(root), root.args[1].args if root in self._in_sums else ()
        if all(factor.variables.issuperset(self._counters) for factor in factors):
            value = self._unhidden(root)
        return hl.strict_float(value) if is_float(root.type) else self(root)

    def _translate(self, e: Expr) -> Any:
        value = super()._translate(e)
        if (
            e.op in _OPAQUE
            or e in self._in_sums
            or (e.op == "const" and math.isfinite(e.detail))
            or (e.op in _EXPONENTIALS and e.type == "float32" and e.data)
            or (e.op in _RING and self._plain.issuperset(e.args) and not _is_a_complement(e))
        ):
            self._plain.add(e)
        return value

    def _float(self, e: Expr, *args: Any) -> Any:
        if e.op == "lerp":
            return self._interpolated(e, *e.args)
        # The ends of a loop may not call a Func, and Halide must be able to follow them.
        varies = bool(e.data or e.variables)
        if e.op in _LONG and varies:
            constants = tuple(arg if arg.op == "const" else None for arg in e.args)
            key = e.op, e.type, e.detail, constants
            return self._fuser.call(key, functools.partial(self._long_function, e), *args)
        converts = e.op in _CONVERTING or (e.op == "cast" and is_float(e.args[0].type))
        if (converts and not is_a_simple_power(e)) or (varies and _is_a_complement(e)):
            self._plain.add(e)
            return self._hide(super()._float(e, *args))
        if e.op in ("add", "sub") and e.data and (value := self._fused(e)) is not None:
            return self._trusted(e, value)
        is_loose = e.op in _RING and not self._loose.keys().isdisjoint(e.args)
        if is_loose and all(map(_is_ordinary, e.args)):
            return self._trusted(e, super()._float(e, *map(self._unhidden, e.args)))
        return super()._float(e, *args)

    def _interpolated(self, e: Expr, a: Expr, b: Expr, weight: Expr) -> Any:
        op = "product" if e.detail == AS_WRITTEN else "mul"
        value = self.value(expanded := apply(op, a, 1 - weight) + apply(op, b, weight))
        if expanded in self._in_sums:
            self._in_sums[e] = self._in_sums[expanded]
        return self._trusted(e, self._loose[expanded]) if expanded in self._loose else value

    def _long_function(self, e: Expr, *args: Any) -> Any:
        if e.op in vector_math.FUNCTIONS and e.type == "float32" and e.detail != AS_WRITTEN:
            value = vector_math.FUNCTIONS[e.op](args[0], self._fuser.multiply_add)
        else:
            value = super()._float(e, *args)
        return hl.strict_float(self._hide(value) if e.op in _CONVERTING else value)

    def _trusted(self, e: Expr, value: Any) -> Any:
        self._loose[e] = value
        return self._hide(value)

    def _unhidden(self, e: Expr) -> Any:
        return self._loose.get(e, self._done[e])

    def _operand(self, e: Expr, must_hide: bool = False) -> Any:
        """Of a fused operation, which would drop a choice's infinity, or cancel `x / y * y`."""
        value = self._unhidden(e)
        return self._hide(value) if must_hide or e not in self._plain else value

    def _fused(self, e: Expr) -> Any:
        side = next((side for side in (1, 0) if _is_product(e.args[side])), None)
        if side is None or not _is_ordinary(rest := e.args[1 - side]):
            return None
        factors, earlier = _factors_in(e.args[side]), self._in_sums.get(rest) or _factors_in(rest)
        gathers = not factors.isdisjoint(earlier)  # LLVM would take out what the terms share.
        self._in_sums[e] = factors if gathers else factors | earlier
        (a, b), c = self._factors(e.args[side]), self._operand(rest, gathers)
        if e.op == "sub":
            a, c = (a * -1, c) if side else (a, c * -1)
        return self._fuser.multiply_add(a, b, c)

    def _factors(self, product: Expr) -> tuple[Any, Any]:
        """A mask goes on the other factor, so that the product is a plain one."""
        a, b = product.args
        first = self._masked(a, b) if product.op == "meet" else self._factor(a, b)
        return first, self._factor(b, a) if product.op == "mul" else self._masked(b, a)

    def _factor(self, e: Expr, other: Expr) -> Any:
        multiplies_out = other.op == "const" and e in self._loose
        return self._operand(e, multiplies_out or (e is not other and other in _factors_in(e)))

    def _masked(self, value: Expr, by: Expr) -> Any:
        """LLVM would jump on a test that all lanes share, so each lane gets a 0 of its own."""
        free = sorted(value.variables - {*self._counters}, key=lambda variable: variable.order)
        zero, test = self._fuser.zero, self._done[by]
        word = hl.cast(hl.Int(bits(by.type)), zero & sum(map(self, free), zero))
        vanishes = test == hl.reinterpret(test.type(), word)
        return hl.select(vanishes, self.value(const(0, value.type)), self._operand(value))
