"""How far from zero an index can be, as a polynomial in the sizes and the scalars.

Nothing cancels in it, so it also bounds every partial result, however Halide regroups the terms.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .expr import BOUNDARIES, Expr, apply, bits, cast, const, is_float, limits, walk

# Its factors with their powers. Each factor counts as its absolute value, and as at least 1.
_Monomial = frozenset[tuple[Expr, int]]

_ROUNDINGS = ("floor", "ceil", "round", "trunc", "rounded")
_LIKE_THEIR_LARGEST = ("min", "max", "abs", "likely", "likely_if_innermost", "hidden")
_LARGEST_TOTAL = 2.0**53


@dataclass(frozen=True)
class Magnitude:
    terms: Mapping[_Monomial, float]

    @staticmethod
    def of_number(number: float) -> "Magnitude":
        return Magnitude({frozenset(): abs(float(number))})

    @staticmethod
    def of_factor(factor: Expr, power: int = 1) -> "Magnitude":
        return Magnitude({frozenset([(factor, power)]): 1.0})

    @staticmethod
    def largest(magnitudes: Iterable["Magnitude"]) -> "Magnitude":
        terms: dict[_Monomial, float] = {}
        for magnitude in magnitudes:
            terms |= {m: max(c, terms.get(m, 0)) for m, c in magnitude.terms.items()}
        return Magnitude(terms)

    def __add__(self, other: "Magnitude") -> "Magnitude":
        sums = {m: c + self.terms.get(m, 0) for m, c in other.terms.items()}
        return Magnitude({**self.terms, **sums})

    def __mul__(self, other: "Magnitude") -> "Magnitude":
        terms: dict[_Monomial, float] = collections.defaultdict(float)
        for first, a in self.terms.items():
            for second, b in other.terms.items():
                powers = collections.Counter(dict(first))
                powers.update(dict(second))
                terms[frozenset(item for item in powers.items() if item[1])] += a * b
        return Magnitude(dict(terms))

    def most(self, limit: Callable[[Expr], float]) -> float:
        """While no factor is past its limit."""
        return sum(
            coefficient * math.prod(max(limit(f), 1.0) for f, n in monomial for _ in range(n))
            for monomial, coefficient in self.terms.items()
            if coefficient
        )

    @property
    def factors(self) -> list[Expr]:
        return sorted({f for monomial in self.terms for f, _ in monomial}, key=lambda f: f.order)

    def expr(self) -> Expr:
        """In float64."""
        total = const(0, "float64")
        for monomial in sorted(self.terms, key=lambda m: sorted((f.order, n) for f, n in m)):
            term = const(self.terms[monomial], "float64")
            for factor, power in sorted(monomial, key=lambda item: item[0].order):
                value = apply("max", apply("abs", cast("float64", factor)), 1)
                for _ in range(abs(power)):
                    term = term * value if power > 0 else term / value
            total += term
        return total


UNKNOWN = Magnitude.of_number(math.inf)
_ONE = Magnitude.of_number(1)


@functools.lru_cache(1 << 16)
def is_exact(e: Expr) -> bool:
    """Whether it is an integer whose arithmetic never wraps around.

    Those are indices, sizes and int arguments, and any value that has been given a bound.
    """
    if e.op in ("abs", "absd"):  # Halide makes these unsigned.
        return all(map(is_exact, e.args))
    if e.type not in ("int32", "int64"):
        return False
    if not e.data or e.op == "total":
        return True
    if e.op in (*BOUNDARIES, "promise", "select", "mod", "mux"):
        return all(map(is_exact, e.args[1:]))
    if e.op == "cast":
        return is_exact(e.args[0]) or bits(e.args[0].type) <= 8
    return e.op in ("add", "sub", "mul", "div", *_LIKE_THEIR_LARGEST) and all(map(is_exact, e.args))


class Magnitudes:
    def __init__(self, of_variable: Callable[[Expr], Magnitude]) -> None:
        self._of_variable = of_variable
        self._known: dict[Expr, Magnitude] = {}

    def __call__(self, root: Expr) -> Magnitude:
        def below(e: Expr) -> Iterable[Expr]:
            return e.args if e not in self._known and _is_followed(e) else ()

        for e in walk([root], below):
            if e not in self._known:
                self._known[e] = self._derive(e) if _is_followed(e) else _of_opaque(e)
        return self._known[root]

    def _derive(self, e: Expr) -> Magnitude:
        if e.op == "var":
            return self._of_variable(e)
        if not e.args:
            return Magnitude.of_number(e.detail) if e.op == "const" else Magnitude.of_factor(e)
        a, *others = (self._known[arg] for arg in e.args)
        if e.op in ("add", "sub", "absd"):
            return a + others[0]
        if e.op == "mul":
            return a * others[0]
        if e.op in ("div", "div_round_to_zero"):
            return a * _reciprocal(e.args[1]) + _ONE
        if e.op in ("mod", "mod_round_to_zero"):
            return others[0]
        if e.op in (*BOUNDARIES, "promise", "select", "mux"):
            return Magnitude.largest(others)
        if e.op in _LIKE_THEIR_LARGEST:
            return Magnitude.largest([a, *others])
        if e.op in (*_ROUNDINGS, "bitwise_not"):
            return a + _ONE
        if e.op == "cast" and (is_float(e.type) or e.args[0].variables or is_exact(e.args[0])):
            known = is_float(e.type) or is_float(e.args[0].type) or is_exact(e.args[0])
            return a if known or bits(e.args[0].type) < bits(e.type) else _of_type(e.type)
        if e.op.startswith(("bitwise", "shift")):
            return self._of_bits(e, a, others[0])
        return _of_opaque(e)

    def _of_bits(self, e: Expr, a: Magnitude, b: Magnitude) -> Magnitude:
        if e.op == "shift_left":
            amount = e.args[1]
            if amount.variables or amount.data or amount.op == "const":
                return a * Magnitude.of_number(2 ** min(b.most(lambda _: math.inf), 62))
            return a * Magnitude.of_factor(apply("pow", 2, cast("float64", amount)))
        masks = [arg for arg in e.args if arg.op == "const" and arg.detail >= 0]
        if e.op == "bitwise_and" and masks:
            return self._known[masks[0]]
        return a if e.op == "shift_right" else Magnitude.largest([a, b]) * Magnitude.of_number(2)


def _is_followed(e: Expr) -> bool:
    """Some floats are, since a hand-written schedule may turn them into indices."""
    if is_float(e.type):
        return e.op == "const" or (bool(e.variables) and e.op not in ("load", "self", "result"))
    return e.op != "total" and (is_exact(e) or (e.op == "cast" and is_float(e.args[0].type)))


def _of_opaque(e: Expr) -> Magnitude:
    if e.op == "total":
        return Magnitude.of_number(_LARGEST_TOTAL)
    if e.type != "handle" and not (e.variables or e.data):
        return Magnitude.of_factor(e)
    return UNKNOWN if is_float(e.type) or e.type == "handle" else _of_type(e.type)


def _of_type(type_: str) -> Magnitude:
    return Magnitude.of_number(limits(type_)[1])


def _reciprocal(divisor: Expr) -> Magnitude:
    if divisor.op == "const" and divisor.detail:
        return Magnitude.of_number(1 / divisor.detail)
    if is_float(divisor.type):
        return UNKNOWN if divisor.variables or divisor.data else Magnitude.of_factor(1 / divisor)
    return Magnitude.of_factor(divisor, -1) if divisor.op in ("size", "scalar") else _ONE
