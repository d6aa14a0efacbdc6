"""Finds the stages that can be computed piece by piece, in step with a loop over some states."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..ir.expr import Expr
from ..ir.intervals import Span
from ..ir.program import Program, Stage, State
from ..ir.simplify import constant_of
from ..ir.stages import stages_of


class Place(NamedTuple):
    variable: Expr  # An axis, or the counter of a sum.
    shift: int  # Added to the variable, it gives the loop's own position.


class Alignment:
    """The loop runs over `span`, which is the given axis of each of the `seeds`.

    Nothing that depends on the `tied` ones is ready before the loop has ended.
    """

    def __init__(
        self, program: Program, span: Span, seeds: Mapping[str, int], tied: Collection[str]
    ) -> None:
        self._program, self._span, self._seeds = program, span, seeds
        self._nodes: dict[str, Stage | State] = {**stages_of(program), **program.states}
        self._late, banned = program.downstream(tied), set[str]()
        while True:
            self.axes = {name: (axis, 0) for name, axis in seeds.items()}  # With their shifts.
            self.sums: dict[str, Place] = {}  # Those that add up what the loop computes.
            self._spread(banned)
            wrong = {name for name in (*self.axes, *self.sums) if not self._agrees(name)}
            self.holds = wrong.isdisjoint(seeds)
            if not (wrong and self.holds):
                break
            banned |= wrong
        self.apart = program.downstream(seeds) - self.axes.keys()

    def _spread(self, banned: set[str]) -> None:
        count = 0
        while count != len(self.axes):
            count = len(self.axes)
            for name, node in self._nodes.items():
                if name in banned or name in self.axes:
                    continue
                for stage in self._definitions(name):
                    reads = (e for e in stage.loads() if e.detail[0] in self.axes)
                    if place := next((self._place(stage, read) for read in reads), None):
                        self._adopt(name, node, stage, place)

    def _adopt(self, name: str, node: Stage | State, stage: Stage, place: Place) -> None:
        update = stage.update
        if place.variable in stage.axes:
            axis = stage.axes.index(place.variable)
            walked = axis == node.axis if isinstance(node, State) else False
            if not (walked or (update and axis not in update.pure)):
                self.axes[name] = axis, place.shift
        elif update and update.combine:
            self.sums[name] = place

    def _definitions(self, name: str) -> list[Stage]:
        node = self._nodes[name]
        if isinstance(node, Stage):
            return [node]
        return [node.next] if self._is_in_time(name) else [node.initial, node.next]

    def _is_in_time(self, name: str) -> bool:
        state = self._program.states.get(name)
        return state is not None and self._seeds.get(name) == state.axis

    def _place(self, stage: Stage, read: Expr) -> Place | None:
        axis, shift = self.axes[read.detail[0]]
        index = read.args[axis]
        if len(index.variables) != 1:
            return None
        (variable,) = index.variables
        low, high = (
            constant_of(a - b) for a, b in zip(self._span, stage.ranges[variable], strict=True)
        )
        if low is None or low != high:
            return None
        # A step has the state before it and the state after it.
        gaps = (0, 1) if self._is_in_time(read.detail[0]) else (0,)
        return Place(variable, low) if constant_of(index + shift - variable - low) in gaps else None

    def _agrees(self, name: str) -> bool:
        for stage in self._definitions(name):
            axis, shift = self.axes.get(name, (0, 0))
            place = self.sums.get(name) or Place(stage.axes[axis], shift)
            for read in stage.loads():
                source = read.detail[0]
                if (
                    self._place(stage, read) != place
                    if source in self.axes
                    else source in self._late
                ):
                    return False
        return True
