"""Indices as numbers: typical ones, to choose by, and limits, to rely on."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from ..._spec.sizes import ANY, SizeClass
from .expr import BOUNDARIES, Expr, walk
from .intervals import Span, first
from .program import Program

Interval: TypeAlias = tuple[float, float]
EVERYWHERE: Interval = (-math.inf, math.inf)

_LONG, _SHORT, _SCALAR = 256, 16, 4


class Estimates:
    """Typical values of the sizes, and `limits` that some are sure to lie within.

    They are `informed` if calls have shown them, and otherwise a guess.
    """

    def __init__(
        self, sizes: Mapping[str, int], limits: Mapping[str, Interval] = {}, informed: bool = False
    ) -> None:
        self.sizes, self.limits, self.informed = sizes, limits, informed
        self._fixed: dict[Expr, Interval] = {}

    @staticmethod
    def of_class(
        program: Program, size_class: SizeClass, typical: Mapping[str, int] = {}
    ) -> "Estimates":
        """Where the class is silent, the main input's sizes and the outputs' are long."""
        main = max((source.box for source in program.inputs.values()), key=len, default=())
        spans = [*main, *(span for output in program.outputs for span in output.box)]
        sizes = {s.extent.detail: _LONG for s in spans if s.extent.op == "size"}
        sizes |= typical
        sizes |= {s: max(least, most * 3 // 4) for s, least, most in size_class if most < ANY}
        limits = {s: (least, most if most < ANY else math.inf) for s, least, most in size_class}
        return Estimates(sizes, limits, bool(typical))

    @property
    def bounded(self) -> set[str]:
        return {symbol for symbol, (_, most) in self.limits.items() if most < math.inf}

    @property
    def exact(self) -> dict[str, int]:
        return {s: int(low) for s, (low, high) in self.limits.items() if 0 < low == high}

    def stretched(self, program: Program) -> Iterator["Estimates"]:
        """With each pair of the sizes that have no limits made very long, in turn."""
        extents = (span.extent for source in program.inputs.values() for span in source.box)
        free = sorted({e.detail for e in extents if e.op == "size"} - self.bounded)
        for pair in itertools.combinations_with_replacement(free, 2):
            yield Estimates({**self.sizes, **dict.fromkeys(pair, _LONG**3)})

    def with_large_ints(self, roots: Iterable[Expr]) -> "Estimates":
        """An int argument that is not compiled in may have any value."""
        names = (e.detail for e in walk(roots) if e.op == "scalar")
        return Estimates({**self.sizes, **dict.fromkeys(names, _LONG**3)})

    def range(self, span: Span) -> Interval:
        low, high = self.interval(span.low, {})[0], self.interval(span.high, {})[1]
        return (low, max(high, low)) if math.isfinite(high - low) else (0, _LONG - 1)

    def is_empty(self, span: Span) -> bool:
        return self.interval(span.high, {})[1] < self.interval(span.low, {})[0]

    def extent(self, span: Span) -> float:
        return length(self.range(span))

    def points(self, box: Iterable[Span]) -> float:
        return math.prod(map(self.extent, box))

    def least(self, span: Span) -> float:
        return self._possible_extents(span)[0]

    def most(self, span: Span) -> float:
        return self._possible_extents(span)[1]

    def known(self, span: Span) -> int | None:
        """Its extent, if that is certain."""
        least, most = self._possible_extents(span)
        return int(least) if least == most else None

    def divides(self, divisor: Expr | int, span: Span) -> bool:
        count = divisor if isinstance(divisor, int) else self.known(first(divisor))
        extent = self.known(span)
        return count == 1 or bool(count and extent and extent % count == 0)

    def _possible_extents(self, span: Span) -> Interval:
        if not span.bounded:
            return EVERYWHERE
        leaves = (e for e in walk([span.extent]) if e.op in ("size", "scalar"))
        known = {
            e: self.limits.get(e.detail, EVERYWHERE) if e.op == "size" else EVERYWHERE
            for e in leaves
        }
        # Rounding is followed well enough for an estimate, but not for a promise.
        known |= {e: EVERYWHERE for e in walk([span.extent]) if e.op == "cast"}
        return Estimates({}).interval(span.extent, known)

    def interval(self, e: Expr, known: dict[Expr, Interval]) -> Interval:
        """`known` holds the variables' intervals, and collects the rest."""
        if e in known:
            return known[e]
        memo = known if e.variables or e.data else self._fixed
        if e not in memo:
            low, high = self._derive(e, known)
            memo[e] = EVERYWHERE if math.isnan(low) or math.isnan(high) else (low, high)
        return memo[e]

    def _derive(self, e: Expr, known: dict[Expr, Interval]) -> Interval:
        if e.op in ("const", "size", "scalar"):
            guess = _SCALAR if e.op == "scalar" else _SHORT
            value = e.detail if e.op == "const" else self.sizes.get(e.detail, guess)
            return value, value
        if e.op not in _FOLLOWED:
            return EVERYWHERE
        a, *others = (self.interval(arg, known) for arg in e.args)
        if e.op in ("select", "mux"):
            return min(low for low, _ in others), max(high for _, high in others)
        if not others or e.op == "promise":
            return a
        b = others[0]
        if e.op in BOUNDARIES:
            low, high = b[0], max(others[1][1], b[0])
            inside = e.op == "clamp" or low <= a[0] <= a[1] <= high
            return (min(max(a[0], low), high), max(min(a[1], high), low)) if inside else (low, high)
        if e.op == "mod" and a[0] == a[1] < math.inf and 0 < b[0] == b[1] < math.inf:
            return a[0] % b[0], a[0] % b[0]
        if e.op == "mod":
            return 0, max(abs(b[0]), abs(b[1]), 1) - 1
        if e.op == "div" and (b[0] <= 0 <= b[1] or not all(map(math.isfinite, (*a, *b)))):
            return EVERYWHERE
        corners = [_CORNERS[e.op](p, q) for p in a for q in b]
        return EVERYWHERE if any(map(math.isnan, corners)) else (min(corners), max(corners))


_CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": lambda p, q: p + q,
    "sub": lambda p, q: p - q,
    "mul": lambda p, q: p * q,
    "div": lambda p, q: p // q,
    "min": min,
    "max": max,
}
_FOLLOWED = {*_CORNERS, *BOUNDARIES, "mod", "select", "mux", "promise", "likely", "cast", "ceil"}


def length(interval: Interval) -> float:
    return interval[1] - interval[0] + 1
