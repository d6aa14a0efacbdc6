"""Collects a kernel's statements, and puts each expression that they hold in its final form."""

import collections
import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..ir.expr import FALSE, TRUE, Expr, const, is_const, is_float, node, select, var, walk
from ..ir.intervals import Span
from ..ir.program import Values
from ..ir.simplify import simplify
from .addresses import Addresses, loads_in
from .kernels import Buffer, Key
from .statements import Assign, For, If, Let, Statement, Write


class Emitter:
    def __init__(self, buffers: Mapping[Key, Buffer], dense_inputs: bool) -> None:
        self.buffers, self.addresses = buffers, Addresses(buffers, dense_inputs)
        self.body: list[Statement] = []
        self._settled: ChainMap[Expr, Expr] = ChainMap()
        self._numbers = itertools.count()

    def variable(self, stem: str, span: Span) -> Expr:
        variable = var(f"{stem}{next(self._numbers)}")
        self.addresses.ranges[variable] = span
        return variable

    def let(self, stem: str, value: Expr, span: Span) -> Expr:
        if span.low is span.high:
            return span.low
        self.body.append(Let(variable := self.variable(stem, span), *self.settled([value])))
        return variable

    def define(self, leaves: Mapping[Expr, Expr]) -> None:
        self.body += [Let(leaf, *self.settled([value])) for leaf, value in leaves.items()]

    def declare(self, values: Sequence[Expr], marks: Values = ()) -> Values:
        """Registers. They count as varying with the `marks`, which are variables."""
        registers = tuple(node("state", v.type, marks, next(self._numbers)) for v in values)
        self.body.append(Assign(registers, self.settled(values), declares=True))
        return registers

    def assign(self, registers: Values, values: Sequence[Expr]) -> None:
        self.body.append(Assign(registers, self.settled(values)))

    @contextlib.contextmanager
    def _inside(self, statement: For | If) -> Iterator[None]:
        self.body.append(statement)
        outer, self.body, self._settled = self.body, statement.body, self._settled.new_child()
        yield
        self.body, self._settled = outer, self._settled.parents

    @contextlib.contextmanager
    def loop(self, steps: Span, hull: Span, step: int = 1, unrolled: int = 1) -> Iterator[Expr]:
        variable = self.variable("i", hull)
        low, high = self.settled(steps)
        with self._inside(For(variable, low, high, step, unrolled)):
            yield variable

    def only_if(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        if (condition := simplify(condition)) is TRUE:
            return contextlib.nullcontext()
        return self._inside(If(self.settled([condition])[0]))

    def write(self, stores: Iterable[Expr]) -> None:
        stores = [e for e in dict.fromkeys(stores) if self.settled(e.args[2:]) != (FALSE,)]
        self.settled([part for e in stores for part in (*e.args[0].args, *e.args[1:])])
        alike: dict[tuple[Expr, str | None], dict[Expr, Expr]] = collections.defaultdict(dict)
        for e in stores:
            alike[self.settled(e.args[2:])[0], e.detail][e] = e.args[0]
        final = []
        for (where, combine), places in alike.items():
            is_plain = not combine and len(set(places.values())) == len(places)
            vectors = self.addresses.vectors(places.values() if is_plain else ())
            rows: dict[Expr, dict[int, Expr]] = collections.defaultdict(dict)
            firsts = {}
            for e, place in places.items():
                first, width, position = vectors.get(place, (place, 1, 0))
                rows[key := first if width > 1 else e][position] = e.args[1]
                firsts[key] = first
            for whole, row in rows.items():
                first = firsts[whole]
                offset = self.addresses.offset(first, self.settled(first.args), len(row))
                args = (offset, where, *self.settled(row[k] for k in sorted(row)))
                final.append(
                    node("store", "handle", args, (self.buffers[first.detail].name, combine))
                )
        if final:
            self.body.append(Write(tuple(final)))

    def settled(self, roots: Iterable[Expr]) -> Values:
        """With offsets, vectors and fused products."""
        roots, done = list(roots), self._settled
        vectors = self.addresses.vectors(loads_in(roots, done))

        def below(e: Expr) -> Values:
            return (
                () if e in done or e.op == "state" else (vectors[e][0] if e in vectors else e).args
            )

        for e in walk(roots, below):
            if e in done:
                continue
            args = tuple(done[arg] for arg in below(e))
            if e in vectors:
                first, width, place = vectors[e]
                done[e] = self.addresses.element(e, first, args, width, place)
            elif e.op == "load":
                offset = self.addresses.offset(e, args)
                done[e] = node("load", e.type, (offset,), (self.buffers[e.detail].name, 1))
            elif e.op == "term":
                done[e] = args[0]
            elif e.op == "le" and e.args[0] is const(0) and not e.data:
                done[e] = self.addresses.decided(e.args[1])
            elif e.op in ("and", "or", "not", "select"):
                done[e] = (
                    simplify(e.with_args(args))
                    if TRUE in args or FALSE in args or e.type == "bool"
                    else e.with_args(args)
                )
            else:
                done[e] = e if e.op == "state" else _fused(e.with_args(args))
        return tuple(done[root] for root in roots)


def _fused(e: Expr) -> Expr:
    """NVRTC fuses nothing by itself, so a `product` is rounded wherever it stands."""
    if e.op not in ("add", "sub") or not is_float(e.type):
        return e
    for side in (1, 0):
        term, other = e.args[side], e.args[1 - side]
        if term.op == "mul" and not is_const(term.args[1], -1):
            a, b = term.args
            if e.op == "sub":
                a, other = (-a, other) if side else (a, -other)
            return node("fma", e.type, (a, b, other))
        if term.op == "select" and side and is_const(term.args[2], 0) and term.args[1].op == "mul":
            return select(term.args[0], _fused(e.with_args((other, term.args[1]))), other)
    return e


def unsigned(op: str, number: Expr, divisor: Expr) -> Expr:
    """A `quotient` or a `remainder` of numbers that are not negative."""
    if is_const(divisor, 1):
        return number if op == "quotient" else const(0, number.type)
    return node(op, number.type, (number, divisor))
