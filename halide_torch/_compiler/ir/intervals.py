"""Index analysis: the range of an expression, in terms of sizes and scalars."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from .expr import (
    BOUNDARIES,
    INDEX,
    Expr,
    apply,
    cast,
    const,
    is_float,
    limits,
    node,
    select,
)
from .proofs import Prover
from .simplify import linear, simplify

LARGEST_INDEX = 2**30
_INCREASING = ("floor", "ceil", "round", "trunc", "exp", "torch_exp", "atan", "asinh", "sinh")
_KNOWN_RANGES = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), (-1.0, 1.0)),
    "sigmoid": (0.0, 1.0),
    "atan": (-1.571, 1.571),
    "asin": (-1.571, 1.571),
    "acos": (0.0, 3.142),
    "atan2": (-3.142, 3.142),
}


class Span(NamedTuple):
    """Both ends count. It is empty if `high < low`."""

    low: Expr
    high: Expr

    @property
    def extent(self) -> Expr:
        return simplify(self.high - self.low + 1)

    def holds(self, index: Expr) -> Expr:
        return simplify((self.low <= index) & (index <= self.high))

    def nearest(self, index: Expr) -> Expr:
        return apply("clamp", index, self.low, self.high)

    @property
    def bounded(self) -> bool:
        return UNBOUNDED not in self


UNBOUNDED = node("unbounded", INDEX)
ANYWHERE = Span(UNBOUNDED, UNBOUNDED)
Ranges: TypeAlias = Mapping[Expr, Span]


def first(count: Expr | int) -> Span:
    return Span(const(0), simplify(apply("sub", count, 1)))


def _lifted(function: Callable[..., Expr], *ends: Expr) -> Expr:
    """Integers' ends are always indices, so one that is too large for that counts as none."""
    if UNBOUNDED in ends:
        return UNBOUNDED
    end = simplify(function(*ends))
    if end.op == "const" and not abs(end.detail) < (
        LARGEST_INDEX if end.type == INDEX else math.inf
    ):
        return UNBOUNDED
    return end


def may_wrap(e: Expr) -> bool:
    """Whether it is an unsigned product, which no sum of a few indices is large enough to be."""
    return e.op in ("mul", "shift_left") and e.type in ("uint32", "uint64")


class Analysis:
    """What is known while each variable is within its range."""

    def __init__(
        self,
        ranges: Ranges,
        smallest_size: int = 0,
        span_of_load: Callable[[Expr], Span] = lambda _: ANYWHERE,
    ) -> None:
        self.ranges, self._span_of_load = ranges, span_of_load
        self._spans: dict[Expr, Span] = {}
        self._prover = Prover(self._ends, smallest_size)

    def _ends(self, atom: Expr) -> tuple[Expr | None, Expr | None]:
        low, high = (None if end is UNBOUNDED else end for end in self.span(atom))
        return low, high

    def proves(self, condition: Expr, facts: Iterable[Expr] = ()) -> bool:
        return self._prover.proves(condition, facts)

    def at_most(self, a: Expr, b: Expr) -> bool:
        return UNBOUNDED not in (a, b) and self.proves(a <= b)

    def least(self, a: Expr, b: Expr) -> Expr:
        if a is b or self.at_most(a, b):
            return a
        return b if self.at_most(b, a) else _lifted(lambda *ends: apply("min", *ends), a, b)

    def greatest(self, a: Expr, b: Expr) -> Expr:
        if a is b or self.at_most(b, a):
            return a
        return b if self.at_most(a, b) else _lifted(lambda *ends: apply("max", *ends), a, b)

    def union(self, *spans: Span) -> Span:
        low, high = spans[0]
        for span in spans[1:]:
            low, high = self.least(low, span.low), self.greatest(high, span.high)
        return Span(low, high)

    def intersection(self, a: Span, b: Span) -> Span:
        lows = [end for end in (a.low, b.low) if end is not UNBOUNDED] or [UNBOUNDED]
        highs = [end for end in (a.high, b.high) if end is not UNBOUNDED] or [UNBOUNDED]
        return Span(self.greatest(lows[0], lows[-1]), self.least(highs[0], highs[-1]))

    def span(self, e: Expr) -> Span:
        if e.type == "handle":
            return ANYWHERE
        if e not in self._spans:
            span = self._derive(e)
            if may_wrap(e) and span.high.op != "const":
                span = ANYWHERE
            self._spans[e] = (
                span if is_float(e.type) or e.type == INDEX else self._fit(span, e.type)
            )
        return self._spans[e]

    def _fit(self, span: Span, type_: str) -> Span:
        """Arithmetic that leaves its type wraps around, and then can be anywhere in it."""
        whole = Span(
            *(const(end) if abs(end) < LARGEST_INDEX else UNBOUNDED for end in limits(type_))
        )
        fits_below = whole.low is UNBOUNDED or self.at_most(whole.low, span.low)
        fits_above = whole.high is UNBOUNDED or self.at_most(span.high, whole.high)
        return span if fits_below and fits_above else whole

    def _derive(self, e: Expr) -> Span:
        if not (e.variables or e.data):
            if e.op == "const" and not is_float(e.type) and abs(e.detail) >= LARGEST_INDEX:
                return ANYWHERE
            end = _lifted(lambda: e if is_float(e.type) else cast(INDEX, e))
            return Span(end, end)
        if e.op == "var":
            return self.ranges.get(e, ANYWHERE)
        if e.op == "load":
            return self._span_of_load(e)
        if e.op in ("self", "state", "result") or e.type == "bool":
            return ANYWHERE
        if e.type == INDEX and e.op in ("add", "sub", "mul") and e not in linear(e).terms:
            return self._of_sum(e)
        if e.op in ("select", "mux"):
            return self.union(*map(self.span, e.args[1:]))
        if e.op == "scatter_gather":
            return self.union(*map(self.span, e.args))
        if e.op in _KNOWN_RANGES:
            return Span(*(const(end, e.type) for end in _KNOWN_RANGES[e.op]))
        spans = list(map(self.span, e.args))
        choice = self._of_choice(e, *spans)
        if choice is not None:
            return choice
        result = self._of_arithmetic(e, *spans)
        # With one end open, an integer may have wrapped around to the other.
        return result if is_float(e.type) or result.bounded else ANYWHERE

    def _of_sum(self, e: Expr) -> Span:
        low = high = const(linear(e).offset)
        for atom, factor in linear(e).terms.items():
            least, most = self.span(atom)[:: 1 if factor > 0 else -1]
            if UNBOUNDED in (least, most) or any(
                end.op == "const" and abs(end.detail * factor) >= LARGEST_INDEX
                for end in (least, most)
            ):
                return ANYWHERE
            low, high = low + least * factor, high + most * factor
        return Span(simplify(low), simplify(high))

    def _of_choice(self, e: Expr, a: Span = ANYWHERE, *others: Span) -> Span | None:
        """Operations that cannot overflow."""
        zero = const(0, e.type if is_float(e.type) else INDEX)
        if e.op in ("min", "torch_min"):
            return Span(self.least(a.low, others[0].low), self.intersection(a, others[0]).high)
        if e.op in ("max", "torch_max", "relu"):
            b = others[0] if others else Span(zero, zero)
            return Span(self.intersection(a, b).low, self.greatest(a.high, b.high))
        if e.op in ("clamp", "promise"):
            lower, upper = others
            capped = Span(self.least(a.low, upper.low), self.intersection(a, upper).high)
            return Span(
                self.intersection(capped, lower).low, self.greatest(capped.high, lower.high)
            )
        if e.op in BOUNDARIES:
            return Span(others[0].low, self.greatest(others[0].high, others[1].high))
        if e.op in ("abs", "torch_abs"):
            return Span(zero, self.greatest(_lifted(Expr.__neg__, a.low), a.high))
        if e.op == "mod":
            b = others[0]
            largest = self.greatest(_lifted(Expr.__neg__, b.low), b.high)
            if is_float(e.type):
                return Span(self.least(zero, b.low), self.greatest(zero, b.high))
            return Span(zero, self.greatest(_lifted(lambda end: end - 1, largest), zero))
        if e.op == "bitwise_and":
            masks = [span.high for span in (a, *others) if self.at_most(zero, span.low)]
            known = [mask for mask in masks if mask is not UNBOUNDED]
            return Span(zero, self.least(known[0], known[-1])) if known else ANYWHERE
        if e.op == "cast" and (is_float(e.type) or is_float(e.args[0].type)):
            return Span(*(_lifted(lambda end: cast(zero.type, end), end) for end in a))
        if e.op in ("require", "print", "likely", "likely_if_innermost", "detach"):
            return a
        return None

    def _of_arithmetic(self, e: Expr, a: Span = ANYWHERE, b: Span = ANYWHERE, *rest: Span) -> Span:
        def at(*ends: Expr, op: str = e.op) -> Expr:
            if not is_float(e.type) and all(end.op == "const" for end in ends) and op == "mul":
                return const(min(abs(p := ends[0].detail * ends[1].detail), LARGEST_INDEX)) * (
                    1 if p >= 0 else -1
                )
            return apply(op, *ends)

        if e.op == "cast":
            return a
        if e.op in ("add", "sub"):
            low, high = b if e.op == "add" else b[::-1]
            return Span(_lifted(at, a.low, low), _lifted(at, a.high, high))
        if e.op in _INCREASING:
            low = const(0, e.type) if "exp" in e.op and a.low is UNBOUNDED else _lifted(at, a.low)
            return Span(low, _lifted(at, a.high))
        if e.op in ("sqrt", "log", "torch_log"):
            inside = self.intersection(a, Span(const(0, e.type), UNBOUNDED))
            return Span(_lifted(at, inside.low), _lifted(at, inside.high))
        if e.op == "lerp" and is_float(e.type) and e.args[2].type == e.type:
            return self.span(e.args[0] * (1 - e.args[2]) + e.args[1] * e.args[2])
        op = "mul" if e.op == "product" else e.op
        if op in ("shift_left", "shift_right") and b.low is b.high and b.low.op == "const":
            if not 0 <= b.low.detail < 30:
                return ANYWHERE
            op, factor = "mul" if op == "shift_left" else "div", const(1 << b.low.detail)
            b = Span(factor, factor)
        if op not in ("mul", "div", "div_round_to_zero") or not (a.bounded and b.bounded):
            return ANYWHERE
        if b.low is b.high and b.low.op == "const" and b.low.detail > 0:
            return Span(*(_lifted(lambda end: at(end, b.low, op=op), end) for end in a))
        corners = {_lifted(lambda p, q: at(p, q, op=op), p, q): None for p in a for q in b}
        result = self.union(*(Span(corner, corner) for corner in corners))
        if op == "mul" or b.low is b.high or self.proves(b.low > 0) or self.proves(b.high < 0):
            return result
        if is_float(e.type):
            return ANYWHERE
        magnitude = self.greatest(simplify(-a.low), a.high)  # The divisor may pass through 1.
        straddles = (b.low <= 0) & (b.high >= 0)
        widest = Span(simplify(-magnitude), magnitude)
        return Span(
            *(simplify(select(straddles, *ends)) for ends in zip(widest, result, strict=True))
        )
