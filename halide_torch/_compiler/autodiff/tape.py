"""Any other update: record what each step read, and undo the steps one by one.

A stage writes one point per step, so the tape shares an axis with the memory, and each step is
played as several. What comes out is again such an update, so this serves every order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.expr import TRUE, Expr, const, node, replace, select
from ..ir.intervals import first
from ..ir.program import Builder, Stage, Update, Values, at, axes, counters, own
from ..ir.recurrences import flattened, step_count, unflattened
from ..ir.simplify import simplify


class Move(NamedTuple):
    address: Expr
    values: Values
    where: Expr = TRUE


class Tape:
    """Its expressions are in terms of the stage's own axes and counters."""

    def __init__(self, builder: Builder, stage: Stage) -> None:
        assert stage.update
        self._builder, self._stage, self._update = builder, stage, stage.update
        self._moving = [d for d in range(len(stage.box)) if d not in stage.update.pure]
        self._box = tuple(stage.box[d] for d in self._moving)
        self.lanes = tuple(stage.axes[d] for d in stage.update.pure)
        self._step = flattened(stage.update.counters, stage.update.loops)

    def address(self, index: Sequence[Expr]) -> Expr:
        pairs = zip(self._moving, self._box, strict=True)
        return flattened(tuple(span.nearest(index[d]) for d, span in pairs), self._box)

    def slot(self, number: int, slots: int) -> Expr:
        """The address of one of the current step's slots."""
        return simplify(step_count(self._box) + self._step * slots + number)

    def held(self, address: Expr, like: Values) -> Values:
        return tuple(own((address, *self.lanes), v.type, i) for i, v in enumerate(like))

    def record(self) -> dict[Expr, Expr]:
        """What each of the update's reads found."""
        stage, update = self._stage, self._update
        reads = stage.own_reads()
        indices = list(dict.fromkeys(read.args for read in reads))
        slots = {index: self.slot(number, len(indices)) for number, index in enumerate(indices)}
        found = {read: self.held(slots[read.args], stage.values)[read.detail] for read in reads}

        def address(index: Values) -> Expr:
            return self.address([replace(i, found) for i in index])

        moves = [Move(slots[index], self.held(address(index), stage.values)) for index in indices]
        values = tuple(replace(value, found) for value in update.values)
        moves.append(Move(address(update.place), values, replace(update.where, found)))
        played = self.play(stage.values, moves, len(indices), backwards=False)
        return {read: self.read(played[read.detail], slots[read.args]) for read in reads}

    def read(self, played: Expr, address: Expr) -> Expr:
        return at(played, (address, *self.lanes))

    def play(self, initial: Values, moves: Sequence[Move], slots: int, backwards: bool) -> Values:
        stage, loops = self._stage, self._update.loops
        cell, *lanes = axes(1 + len(self.lanes))
        turn, *steps = counters(1 + len(loops))
        if backwards:
            steps = [s.low + s.high - step for s, step in zip(loops, steps, strict=True)]
        names = dict(zip((*self.lanes, *self._update.counters), (*lanes, *steps), strict=True))

        def chosen(choices: Sequence[Expr]) -> Expr:
            return node("mux", choices[0].type, (turn, *(replace(c, names) for c in choices)))

        addresses, values, conditions = zip(*moves, strict=True)
        update = Update(
            (first(len(moves)), *loops),
            (chosen(addresses), *lanes),
            tuple(map(chosen, zip(*values, strict=True))),
            chosen(conditions),
        )
        cells = step_count(self._box)
        point = zip(self._moving, unflattened(cell, self._box), strict=True)
        names |= {stage.axes[d]: index for d, index in point}
        start = tuple(select(cell < cells, replace(v, names), const(0, v.type)) for v in initial)
        box = (first(cells + step_count(loops) * slots), *(stage.box[d] for d in self._update.pure))
        return self._builder.define(Stage(box, start, update, label=stage.label))
