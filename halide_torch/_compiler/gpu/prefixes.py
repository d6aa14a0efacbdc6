"""A scan's state as an expression, which the threads that hold a chunk of time compute together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.expr import INDEX, Expr, cast, const, node, replace, select, walk
from ..ir.intervals import first
from ..ir.program import Values
from ..ir.simplify import simplify, substitute
from .emission import Emitter


class Prefix(NamedTuple):
    """The state before the step at `time`."""

    name: str
    reverse: bool
    chunk: int  # Steps.
    team: int
    time: Expr
    last: Expr  # A chunk may reach past that time.
    slope: Expr  # Of the next state by the present one, if the team has several threads.
    starts: Values  # The state at the start of the chunk.
    steps: Values  # The next state, in terms of `carried`.

    @staticmethod
    def of(e: Expr) -> "Prefix":
        time, last, slope, *rest = e.args
        half = len(rest) // 2
        name, reverse, chunk, team = e.detail
        return Prefix(
            name, reverse, chunk, team, time, last, slope, (*rest[:half],), (*rest[half:],)
        )

    @property
    def exists(self) -> Expr:
        return simplify(self.time <= self.last)

    def results(self) -> Values:
        args = (self.time, self.last, self.slope, *self.starts, *self.steps)
        whole = node("prefix", "handle", args, self[:4])
        return tuple(node("result", v.type, (whole,), i) for i, v in enumerate(self.starts))


def carried(name: str, types: Sequence[str]) -> Values:
    return tuple(node("state", type_, (), (name, i)) for i, type_ in enumerate(types))


def at_columns(body: Expr, column: Expr, points: Sequence[Mapping[Expr, Expr]]) -> list[Expr]:
    """At each of a thread's steps. Every prefix becomes a result of one `scan` node over them."""
    changes = [dict(point) for point in points]
    for e in walk([body]):
        if e.op == "prefix" and column in e.args[0].variables:
            copies = [
                node("all", "handle", tuple(replace(a, each) for a in e.args)) for each in changes
            ]
            whole, results = node("scan", "handle", tuple(copies), e.detail), Prefix.of(e).results()
            for k, each in enumerate(changes):
                each |= {
                    r: node("result", r.type, (whole,), k * len(results) + r.detail)
                    for r in results
                }
    return [replace(body, each) for each in changes]


def scanned(e: Expr, emitter: Emitter, team: int, marks: Values) -> Values:
    """The registers for a `scan` node's results."""
    columns = [Prefix.of(node("prefix", "handle", copy.args, e.detail)) for copy in e.args]
    name, reverse, starts = columns[0].name, columns[0].reverse, columns[0].starts
    present, order = carried(name, [v.type for v in starts]), columns[:: -1 if reverse else 1]

    def run(state: Values) -> list[Values]:
        states = [state]
        for column in order:
            moved = dict(zip(present, states[-1], strict=True))
            pairs = zip(column.steps, states[-1], strict=True)
            states.append(
                tuple(simplify(select(column.exists, substitute(v, moved), s)) for v, s in pairs)
            )
        return states

    if team > 1:
        (start,), slope, detail = starts, const(1, starts[0].type), (team, reverse)
        for column in order:
            slope = simplify(slope * select(column.exists, column.slope, 1))
        (reached,) = run((const(0, start.type),))[-1]
        starts = emitter.declare(
            [node("entering", start.type, (slope, reached, start), detail)], marks
        )
        # Composed steps may overflow, or carry a NaN past a reset. Then they are taken one by one.
        stays_nan = node("is_nan", "bool", (start,)) & ~slope.equals(0)
        is_lost = cast(INDEX, ~node("is_finite", "bool", starts) & ~stays_nan)
        (any_lost,) = emitter.declare([node("across", INDEX, (is_lost,), ("max", team))])
        with emitter.only_if(any_lost > 0), emitter.loop(first(team), first(team)):
            handed = node("handed_on", start.type, (*run(starts)[-1], start), detail)
            emitter.assign(starts, [handed])
    before = run(starts)[:-1][:: -1 if reverse else 1]
    return emitter.declare([value for state in before for value in state], marks)
