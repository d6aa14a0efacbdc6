"""Puts stages into kernels, one after another, wherever that is estimated to save time."""

import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr
from ..ir.program import Stage
from ..ir.stages import Stages
from ..rewrites.setting import Setting
from .costs import Shape, Workload
from .groups import Group, prefixes_in, update_phases
from .kernels import Buffer, Key, Phase
from .scatters import is_atomic
from .shapes import block_of, label_of, priced_shapes, shaped

_CANDIDATES, _SHORT = 3, 32
_Priced = tuple[Phase, dict[Shape, float]]  # With the prices of its shapes.


@dataclass(eq=False)
class Unit:
    """A group, or else one stage with an update."""

    name: str
    group: Group | None
    writes: frozenset[str]
    reads: frozenset[str]
    phases: list[_Priced]

    @property
    def cost(self) -> float:
        return sum(min(prices.values()) for _, prices in self.phases)


class Fuser:
    def __init__(
        self,
        stages: Stages,
        outputs: Mapping[str, Expr | None],
        buffers: Mapping[Key, Buffer],
        setting: Setting,
    ) -> None:
        self._stages, self._outputs, self._buffers, self._setting = (
            stages,
            outputs,
            buffers,
            setting,
        )
        self.readers: dict[str, set[str]] = {name: set() for name in stages}
        for name, stage in stages.items():
            for read in (e for e in stage.loads() if e.detail[0] in stages):
                self.readers[read.detail[0]].add(name)
        self._units: list[Unit] = []

    def units(self) -> list[Unit]:
        """Producers first."""
        for name in self._order():
            self._add(name, self._stages[name])
        order = graphlib.TopologicalSorter(
            {unit: self._producers(unit.reads) for unit in self._units}
        )
        order.prepare()
        done: list[Unit] = []
        ready: list[Unit] = []
        while order.is_active():  # As they were written, which keeps few buffers alive.
            ready = sorted([*ready, *order.get_ready()], key=self._units.index)
            order.done(unit := ready.pop(0))
            done.append(unit)
        return done

    def _order(self) -> list[str]:
        """Of the stages that read a scan, those with the fewest axes give the grid."""
        sorter = graphlib.TopologicalSorter({n: [] for n in self._stages})
        for source, readers in self.readers.items():
            for reader in readers:
                sorter.add(reader, source)
        sorter.prepare()
        position = {name: number for number, name in enumerate(self._stages)}
        rank = {n: len(s.box) + 1 if prefixes_in(s) else 0 for n, s in self._stages.items()}
        order: list[str] = []
        ready: list[str] = []
        while sorter.is_active():
            ready = sorted([*ready, *sorter.get_ready()], key=lambda n: (rank[n], position[n]))
            sorter.done(name := ready.pop(0))
            order.append(name)
        return order

    def _producers(self, reads: frozenset[str]) -> list[Unit]:
        return [unit for unit in self._units if unit.writes & reads]

    def _waits_for(self, units: list[Unit]) -> set[Unit]:
        found: set[Unit] = set()
        while units:
            units = [p for unit in units for p in self._producers(unit.reads) if p not in found]
            found.update(units := list(dict.fromkeys(units)))
        return found

    def stored(self, group: Group) -> set[str]:
        members = group.members
        return {n for n in members if n in self._outputs or not self.readers[n] <= members.keys()}

    def _unit(self, name: str, group: Group) -> Unit:
        writes = frozenset(group.members)
        return Unit(
            name,
            group,
            writes,
            group.reads - writes,
            [self._priced(group.phase(self.stored(group), self._outputs))],
        )

    def _priced(self, phase: Phase) -> _Priced:
        return _priced(phase, self._buffers, self._setting.estimates)

    def _add(self, name: str, stage: Stage) -> None:
        if stage.update:
            phases = update_phases(name, stage, is_atomic(stage, self._setting.estimates))
            reads = frozenset(read.detail[0] for read in stage.loads())
            self._units.append(
                Unit(name, None, frozenset([name]), reads, [*map(self._priced, phases)])
            )
            return
        alone = self._unit(name, Group.of(name, stage))
        producers = self._producers(alone.reads)
        related = [
            u for u in reversed(self._units) if u.group and (u.writes | u.reads) & alone.reads
        ]
        options: dict[str, tuple[float, Unit, Unit | None]] = {"nothing": (alone.cost, alone, None)}
        for unit in sorted(related, key=lambda unit: unit not in producers):
            assert unit.group
            if len(options) > _CANDIDATES or unit in self._waits_for(
                [p for p in producers if p is not unit]
            ):
                continue
            if group := unit.group.joined(name, stage):
                both = self._unit(unit.name, group)
                options[unit.name] = both.cost - unit.cost, both, unit
        choice = self._setting.choices.pick(f"{name} joins", {k: o[0] for k, o in options.items()})
        _, new, old = options[choice]
        if old:
            self._units[self._units.index(old)] = new
        else:
            self._units.append(new)


def _priced(phase: Phase, buffers: Mapping[Key, Buffer], sizes: Estimates) -> _Priced:
    work = Workload(phase, buffers, sizes)
    return phase, priced_shapes(work, sizes, lambda s: work.cycles(s, block_of(s)))


def _orders(phase: Phase, sizes: Estimates) -> Iterator[tuple[Expr, ...]]:
    """Short axes along which a fold reads the same elements may go into one block, or one warp."""
    reads = [e.variables for e in phase.accesses("load") if e.variables - {*phase.grid}]
    short = [v for v, span in phase.grid.items() if 1 < sizes.extent(span) <= _SHORT]
    sharing, grid = [v for v in short if any(v not in each for each in reads)], (*phase.grid,)
    yield grid
    if not phase.accesses("prefix"):
        for leaders in ((*grid[:1], *sharing), (*sharing[:1], *grid[:1], *sharing)):
            yield tuple(dict.fromkeys((*leaders, *grid)))


def chosen_shapes(unit: Unit, buffers: Mapping[Key, Buffer], setting: Setting) -> list[Phase]:
    found = []
    for number, (phase, prices) in enumerate(unit.phases):
        question = f"{unit.name} threads" + " in its update" * number
        _, *others = dict.fromkeys(_orders(phase, setting.estimates))
        grids = (replace(phase, grid={v: phase.grid[v] for v in order}) for order in others)
        orders = [(phase, prices), *(_priced(each, buffers, setting.estimates) for each in grids)]
        costs = {n: min(each.values()) for n, (_, each) in enumerate(orders)}
        phase, prices = orders[setting.choices.pick(f"{question} order", costs)]
        shapes = {label_of(shape): shape for shape in prices}
        answer = setting.choices.pick(question, {text: prices[s] for text, s in shapes.items()})
        found.append(shaped(phase, shapes[answer]))
    return found
