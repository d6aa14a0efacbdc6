"""Decides which integers are computed in 64 bits, so that every index has its true value.

A kernel computes in 32 bits whatever fits at the sizes that it expects. Where its class of sizes
does not prove that, it checks each call, and the run time takes a call that fails to the *wide*
kernel: the same formula, expecting any sizes and ints.
"""

import math
from collections.abc import Iterable, Mapping

from ..._spec.operators import TOO_NARROW
from .expr import Expr, bits, cast, const, every, is_float, limits, node, walk
from .folds import all_ranges
from .intervals import Span
from .magnitudes import UNKNOWN, Magnitude, Magnitudes, is_exact
from .program import Program, Requirement, Stage
from .tameness import is_tame

_RING = ("add", "sub", "mul")
_GROWING = (*_RING, "shift_left")
_WIDE_SIZE = 2.0**30
_COMMON_SIZE, _COMMON_SCALAR = 2.0**24, 2.0**16
_FARTHEST = 2**31 - 2
_TOO_FAR = "with these sizes and ints, one of its loops would pass 2**31"
_TOO_LARGE = "with these sizes and ints, its integer arithmetic would pass 2**63"


class Widths:
    """Of one kernel. `known` has the most that some sizes and ints can be in its calls."""

    def __init__(self, known: Mapping[Expr, float] = {}, wide: bool = False) -> None:
        self._known, self._wide = known, wide
        self._unproven: dict[int, list[Magnitude]] = {32: [], 64: []}
        self._far_ends: dict[Expr, None] = {}  # Of loops, which have 32 bits.

    def of_stage(self, stage: Stage) -> tuple[Stage, set[Expr]]:
        """The stage to compute in its place, and the nodes of that which take 64 bits."""
        ranges = all_ranges(stage)

        def of_variable(variable: Expr) -> Magnitude:
            if not ranges[variable].bounded:  # An extern stage decides how much it reads.
                return Magnitude.of_number(_COMMON_SIZE)
            return Magnitude.largest(map(magnitudes, ranges[variable]))

        magnitudes = Magnitudes(of_variable)
        roots = list(stage.expressions())
        if any(self._is_too_large(e, magnitudes) for e in walk(roots)):
            stage = stage.transform(lambda e: self._within_64_bits(e, magnitudes))
        ends = [end for span in ranges.values() if span.bounded for end in span]
        wide = self.wide_nodes([*stage.expressions(), *ends], magnitudes)
        self._far_ends |= {end: None for end in ends if end in wide}
        return stage, wide

    def fits(self, box: Iterable[Span], program: Program) -> bool:
        """Whether its coordinates should fit a loop's 32 bits, as those of a tensor must."""
        boxes = [each.box for each in program.inputs.values()] + [o.box for o in program.outputs]
        tensors = {span for box in boxes for span in box}
        magnitudes = Magnitudes(lambda _: UNKNOWN)
        ends = (end for span in box if span.bounded and span not in tensors for end in span)
        return all(magnitudes(end).most(self._expected) < 2**31 for end in ends)

    def wide_nodes(self, roots: Iterable[Expr], magnitudes: Magnitudes) -> set[Expr]:
        wide = set()
        for e in filter(is_exact, walk(roots)):
            least, most = limits("int32")
            if e.op == "const":
                fits = least <= e.detail <= most
            else:
                fits = e.op == "var" or magnitudes(e).most(self._expected) <= most
            if not fits and bits(e.type) == 32:
                wide.add(e)
            if fits and bits(e.type) == 32:
                self.check(e, magnitudes(e), 32)
            elif all(map(is_tame, e.args)):  # A hash wraps around at 64 bits, as in torch.
                self.check(e, magnitudes(e), 64)
        return wide

    def check(self, e: Expr, magnitude: Magnitude, width: int) -> None:
        """Has each call checked for `e` fitting, unless that is certain."""
        narrows = e.op == "cast" and bits(e.args[0].type) == 64 and is_exact(e.args[0])
        if e.op in _GROWING or narrows:
            self.require_within(magnitude, width)

    def require_within(self, magnitude: Magnitude, width: int) -> None:
        if magnitude.most(self._possible) >= 2.0 ** (width - 1):
            self._unproven[width].append(magnitude)

    def requirements(self) -> list[Requirement]:
        """For all that has been looked at."""
        limited = [
            Requirement(is_below(Magnitude.largest(each), 2.0 ** (width - 1)), (message,))
            for width, message in ((32, TOO_NARROW), (64, _TOO_LARGE if self._wide else TOO_NARROW))
            if (each := self._unproven[width])
        ]
        inside = every((end > -_FARTHEST) & (end < _FARTHEST) for end in self._far_ends)
        return [*limited, *[Requirement(inside, (_TOO_FAR,))] * bool(self._far_ends)]

    @property
    def is_narrow(self) -> bool:
        """Whether a call of no unusual size could need the wide kernel."""
        most = (m.most(self._common) / 2 ** (w - 1) for w, ms in self._unproven.items() for m in ms)
        return not self._wide and max(most, default=0) >= 1

    def _is_too_large(self, e: Expr, magnitudes: Magnitudes) -> bool:
        grows = e.op in _RING and is_exact(e) and all(map(is_tame, e.args))
        return grows and magnitudes(e).most(self._expected) >= 2.0**63

    def _within_64_bits(self, e: Expr, magnitudes: Magnitudes) -> Expr:
        """A remainder is taken after each product, and a float is computed from floats."""

        def is_large(part: Expr) -> bool:
            return self._is_too_large(part, magnitudes)

        def reduced(part: Expr) -> Expr:
            if is_large(part):
                part = part.with_args(map(reduced, part.args))
            return e.with_args((part, e.args[1]))

        def floating(part: Expr) -> Expr:
            if is_large(part):
                return node(part.op, "float64", tuple(map(floating, part.args)))
            return cast("float64", part)

        if e.op == "mod" and is_large(e.args[0]):
            return reduced(e.args[0])
        if e.op == "cast" and is_float(e.type) and is_large(e.args[0]):
            return cast(e.type, floating(e.args[0]))
        return e

    def _possible(self, factor: Expr) -> float:
        most = math.inf if is_float(factor.type) else float(limits(factor.type)[1])
        return self._known.get(factor, most)

    def _expected(self, factor: Expr) -> float:
        if factor in self._known or not self._wide:
            return self._known.get(factor, 1.0)
        return _WIDE_SIZE if factor.op == "size" else min(self._possible(factor), 2.0**62)

    def _common(self, factor: Expr) -> float:
        return self._known.get(factor, _COMMON_SIZE if factor.op == "size" else _COMMON_SCALAR)


def is_below(magnitude: Magnitude, limit: float) -> Expr:
    condition = magnitude.expr() < const(limit, "float64")
    for factor in magnitude.factors:
        if is_float(factor.type):
            condition &= ~node("is_nan", "bool", (factor,))
    return condition
