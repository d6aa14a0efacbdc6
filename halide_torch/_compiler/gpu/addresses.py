"""Turns indices into offsets that stay in their buffers, and neighbouring accesses into vectors."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from ..ir.expr import FALSE, INDEX, TRUE, Expr, apply, bits, const, node, select, walk
from ..ir.intervals import Analysis, Span
from ..ir.program import Values, put
from ..ir.simplify import Linear, constant_of, linear, simplify
from ..ir.tameness import is_tame
from .kernels import BLOCK_NUMBER, Buffer, Key

VECTOR_BYTES = 16


def dense_axis(buffer: Buffer) -> int | None:
    return next((d for d, span in enumerate(buffer.box) if span.low is not span.high), None)


def widest_vector(buffer: Buffer) -> int:
    """Every row starts at a multiple of this."""
    d = dense_axis(buffer)
    length = 0 if d is None else constant_of(buffer.box[d].extent) or 0
    return math.gcd(length, VECTOR_BYTES * 8 // max(bits(buffer.type), 16)) if length > 0 else 1


class Addresses:
    """A point past a box's end is computed like any other, from reads that are clamped."""

    def __init__(self, buffers: Mapping[Key, Buffer], dense_inputs: bool) -> None:
        self._buffers, self._dense_inputs = buffers, dense_inputs
        self.ranges: dict[Expr, Span] = {}  # Of the variables so far, which all have new names.
        self._analysis = Analysis(self.ranges, 1)
        self._inside: dict[tuple[Expr, Span], bool] = {}
        self.in_vectors: set[str] = set()  # The buffers that must be aligned.

    def holds(self, span: Span, index: Expr) -> bool:
        if (index, span) not in self._inside:
            low, high = self._analysis.span(index) if is_tame(index) else (None, None)
            at_most = self._analysis.at_most
            known = low and high and at_most(span.low, low) and at_most(high, span.high)
            self._inside[index, span] = bool(known)
        return self._inside[index, span]

    def decided(self, slack: Expr) -> Expr:
        """Whether it is not negative, in a form that the points of a vector share."""
        terms, offset = linear(slack)
        factor = math.gcd(*terms.values())
        slack = Linear(
            {atom: each // factor for atom, each in terms.items()}, offset // factor
        ).expr()
        low, high = (constant_of(end) for end in self._analysis.span(slack))
        if low is not None and low >= 0:
            return TRUE
        return FALSE if high is not None and high < 0 else simplify(slack >= 0)

    def offset(self, access: Expr, index: Sequence[Expr], width: int = 1) -> Expr:
        """`index` is the access's own, once the loads in it have offsets too."""
        buffer = self._buffers[access.detail]
        total, pitch, dense = const(0), const(1), dense_axis(buffer)
        for d, (span, written, given) in enumerate(
            zip(buffer.box, access.args, index, strict=False)
        ):
            if span.low is span.high:
                continue
            place = simplify(given - span.low)
            room = simplify(span.extent - (width if d == dense else 1))
            # A store happens only for a point of the box, unless its place comes from data.
            if (access.op == "load" or written.data) and not self.holds(span, written):
                place = node("inside", INDEX, (place, simplify(apply("max", room, 0))))
            if buffer.role == "input" and not (d == dense and (width > 1 or self._is_dense(d))):
                total += place * node("stride", INDEX, detail=(buffer.name, d))
            else:
                total += place * pitch
            pitch = simplify(
                pitch * (span.extent if span.extent.op == "size" else apply("max", span.extent, 1))
            )
        if buffer.capacity and buffer.role != "shared":
            total += BLOCK_NUMBER * buffer.capacity
        return simplify(total)

    def _is_dense(self, axis: int) -> bool:
        return self._dense_inputs and axis == 0

    def vectors(self, accesses: Iterable[Expr]) -> dict[Expr, tuple[Expr, int, int]]:
        """For those that belong to one: the access of its first element, its width, their place."""
        found: dict[Expr, tuple[Expr, int, int]] = {}
        accesses = list(accesses)
        for width in (8, 4, 2):
            groups: dict[Expr, dict[Expr, int]] = collections.defaultdict(dict)
            for access in accesses:
                buffer = self._buffers[access.detail]
                if access in found or widest_vector(buffer) < width:
                    continue
                d = dense_axis(buffer)
                assert d is not None
                index = linear(simplify(_unclamped(access, d, buffer) - buffer.box[d].low))
                if all(factor % width == 0 for factor in index.terms.values()):
                    start = simplify(_unclamped(access, d, buffer) - index.offset % width)
                    first = access.with_args((*access.args[:d], start, *access.args[d + 1 :]))
                    groups[first][access] = index.offset % width
            for first, members in groups.items():
                used = len(set(members.values()))
                if used == width or (first.op == "load" and 2 * used > width):
                    found |= {access: (first, width, place) for access, place in members.items()}
                    self.in_vectors.add(self._buffers[first.detail].name)
        return found

    def element(self, access: Expr, first: Expr, index: Values, width: int, place: int) -> Expr:
        """`index` is that of `first`, whose load stands for the vector."""
        buffer = self._buffers[access.detail]
        d = dense_axis(buffer)
        assert d is not None
        low, high = buffer.box[d]  # A vector lies wholly inside them, or wholly outside.
        replicates = _unclamped(access, d, buffer) is not access.args[d]
        near = put(index, d, apply("max", index[d], low)) if replicates else index
        vector = node("load", "handle", (self.offset(first, near, width),), (buffer.name, width))
        parts = [node("element", access.type, (vector,), k) for k in range(width)]
        if not replicates:
            return parts[place]
        return select(index[d] < low, parts[0], select(index[d] > high, parts[-1], parts[place]))


def _unclamped(access: Expr, d: int, buffer: Buffer) -> Expr:
    index = access.args[d]
    replicates = access.op == "load" and index.op == "clamp" and index.args[1:] == buffer.box[d]
    return index.args[0] if replicates and not index.data else index


def loads_in(roots: Iterable[Expr], known: Mapping[Expr, Expr]) -> list[Expr]:
    below = walk(roots, lambda e: () if e in known else e.args)
    return [e for e in below if e.op == "load" and e not in known]
