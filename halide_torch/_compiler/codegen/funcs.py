"""Defines a fresh Halide Func for each stage of a Program, and for each fold."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import halide as hl

from ..binding.dtypes import halide_type
from ..binding.hooks import loaded_together
from ..binding.interface import Interface
from ..ir.costs import work
from ..ir.expr import Expr, apply, conjuncts, every, is_float, select, walk
from ..ir.folds import Fold, all_ranges
from ..ir.intervals import Span
from ..ir.placement import Placement
from ..ir.program import Extern, Program, Stage, own
from ..ir.simplify import constant_of
from ..ir.stages import stages_of
from ..ir.widths import Widths
from .expressions import Translator, hidden
from .fusing import Fuser, FusingTranslator

GUARD_PREFIX = "halide_torch_guard_"
_MOST_UNROLLED = 400  # Operations, over all the copies.
_PLAIN = Placement(unrolled=False)


@dataclass
class Defined:
    func: Any
    axes: list[Any]
    counters: list[Any] = field(default_factory=list)  # Of its update.
    extents: list[Any] = field(default_factory=list)


class Funcs:
    """`inputs` gives each input's value at an index."""

    def __init__(
        self,
        program: Program,
        interface: Interface,
        inputs: Mapping[str, Callable[[tuple[Any, ...]], Any]],
        widths: Widths,
        on_gpu: bool,
        fuser: Fuser | None = None,
    ) -> None:
        self.program, self._interface, self._inputs = program, interface, inputs
        self.stages: dict[str, Defined] = {}
        self._widths, self._wide = widths, set[Expr]()
        self._still = set[Expr]()  # The current stage's variables that have one value.
        self._numbers, self._placement, self._on_gpu = itertools.count(), _PLAIN, on_gpu
        self._zero, self._fuser = self._unknown_zero() if on_gpu else None, fuser

    def define_stages(
        self, stores: Mapping[str, Callable[[Any], Any]], placements: Mapping[str, Placement]
    ) -> None:
        """`stores` convert the outputs to their tensors' types."""
        for name, stage in stages_of(self.program).items():
            self._placement = placements.get(name, _PLAIN)
            self._still = {v for v, (low, high) in all_ranges(stage).items() if low is high}
            stage, wide = self._widths.of_stage(stage)
            # Variables mean something else in each stage, but a schedule asks for boxes later.
            self._wide = wide | {e for e in self._wide if not e.variables}
            self.stages[name] = self._define(stage, stores.get(name, lambda value: value))

    def translator(
        self, known: Mapping[Expr, Any], updated: Any = None, counters: Collection[Expr] = ()
    ) -> Translator:
        def outside(translate: Translator, e: Expr) -> Any:
            if e.op in ("size", "scalar", "stride"):
                return self._interface.value_of(e)
            if e.op == "fold":
                return self._fold(e, translate)
            index = tuple(map(translate.index, e.args))
            if e.op == "self":
                return _components(updated, index)[e.detail]
            if self._on_gpu and not self._moves(e):
                return self._read_by_each_thread(e, index)
            return self._read(e, index)

        if self._fuser:
            return FusingTranslator(known, outside, self._wide, self._fuser, counters)
        return Translator(known, outside, self._wide, self._zero, self._on_gpu)

    def _read(self, e: Expr, index: Sequence[Any]) -> Any:
        name, component = e.detail
        if name in self._inputs:
            return self._inputs[name](tuple(index))
        return _components(self.stages[name].func, index)[component]

    def _moves(self, read: Expr) -> bool:
        pairs = zip(read.args, self.program.box_of(read.detail[0]), strict=True)
        return any(low is not high and i.variables - self._still for i, (low, high) in pairs)

    def _read_by_each_thread(self, e: Expr, index: Sequence[Any]) -> Any:
        """Halide would test such a value on the host, to skip a stage that it makes needless."""
        held = self._fresh("held", len(index))
        point = tuple(held.axes)
        held.func[point] = self._read(e, point)
        held.func[point] = hl.Expr(held.func[point])  # A Func with an update is not inlined.
        return hl.Expr(held.func[tuple(index)])

    def _fresh(self, label: str, rank: int) -> Defined:
        """A user's name could collide with one of Halide's own, such as max."""
        name = re.sub(r"\W", "", label.replace(" ", "_"), flags=re.ASCII)
        return Defined(
            hl.Func(f"s{next(self._numbers)}_{name}"), [hl.Var(f"x{d}") for d in range(rank)]
        )

    def _define(self, stage: Stage, store: Callable[[Any], Any]) -> Defined:
        defined = self._fresh(stage.label, len(stage.box))
        known = dict(zip(stage.axes, map(hl.Expr, defined.axes), strict=True))
        if stage.extern:
            self._define_extern(defined, stage, stage.extern)
            return defined
        values = map(self.translator(known), stage.values)
        defined.func[tuple(defined.axes)] = self._value([*map(store, values)], not stage.update)
        if update := stage.update:
            loops = dict(zip(update.counters, update.loops, strict=True))
            self._update(
                defined,
                known,
                loops,
                update.place,
                update.assigned(),
                update.where,
                bool(update.combine),
                of_stage=True,
            )
        return defined

    def _value(self, values: list[Any], has_tail: bool) -> Any:
        if has_tail and not self._placement.masks_its_tail:  # Halide cannot mask a promise.
            type_ = values[0].type()
            values[0] = hl.unsafe_promise_clamped(values[0], type_.min(), type_.max())
        return _packed(values)

    def _fold(self, e: Expr, translate: Translator) -> list[Any]:
        """Halide computes a Func with no schedule in the innermost loop of its reader."""
        fold, free = Fold.of(e), tuple(sorted(e.variables, key=lambda v: v.detail))
        if fold.lanes:
            return _components(self._across_lanes(fold, free), [0, *map(translate, free)])
        defined = self._fresh("fold", len(free))
        known = dict(zip(free, map(hl.Expr, defined.axes), strict=True))
        defined.func[tuple(defined.axes)] = _packed([*map(self.translator(known), fold.initial)])
        known |= dict(zip(fold.states(), _components(defined.func, defined.axes), strict=True))
        self._update(
            defined, known, fold.loops, free, fold.assigned(), fold.where, bool(fold.combine)
        )
        results = _components(defined.func, list(map(translate, free)))
        if self._fuser and fold.combine:
            return [hidden(r, self._fuser.zero) if r.type().is_float() else r for r in results]
        return results

    def _across_lanes(self, fold: Fold, free: Sequence[Expr]) -> Any:
        """Halves the vector until the first lane has the result. LLVM keeps it in registers."""
        ((counter, span),) = fold.loops.items()
        defined, lanes = self._fresh("lanes", 1 + len(free)), span.extent.detail
        func, (lane, *point) = defined.func, defined.axes
        known = dict(zip((counter, *free), map(hl.Expr, defined.axes), strict=True))
        func[tuple(defined.axes)] = _packed([*map(self.translator(known), fold.values)])
        func.bound(lane, 0, lanes).vectorize(lane)
        for number in range(lanes.bit_length() - 1):
            half = lanes >> number + 1
            near = hl.RDom([(0, half)], f"r{next(self._numbers)}").x
            pairs = zip(*(_components(func, [i, *point]) for i in (near, near + half)), strict=True)
            values = []
            for pair, state in zip(pairs, fold.states(), strict=True):
                operands = [own([], state.type, side) for side in (0, 1)]
                combine = self.translator(dict(zip(operands, pair, strict=True)))
                values.append(combine(apply(str(fold.combine), *operands)))
            func[(near, *point)] = _packed(values)
            func.update(number).allow_race_conditions().vectorize(near)
        return func

    def _update(
        self,
        defined: Defined,
        known: dict[Expr, Any],
        loops: Mapping[Expr, Span],
        place: Sequence[Expr],
        values: Sequence[Expr],
        where: Expr,
        combines: bool,
        of_stage: bool = False,
    ) -> None:
        plain = self.translator({}).index
        defined.extents = [plain(span.extent) for span in loops.values()]
        lows = (plain(span.low) for span in loops.values())
        domain = hl.RDom(list(map(hl.Range, lows, defined.extents)), f"r{next(self._numbers)}")
        defined.counters = [domain[number] for number in range(len(loops))]
        known = known | dict(zip(loops, map(hl.Expr, defined.counters), strict=True))
        translate = self.translator(known, defined.func, loops)
        # Halide finds no place to compute a fold that stands in a domain's predicate.
        late = [c for c in conjuncts(where) if any(e.op == "fold" for e in walk([c]))]
        for condition in (c for c in conjuncts(where) if c not in late):
            domain.where(self._as_written(condition, translate))
        if loops.keys().isdisjoint(_mentions((*place, *values))):
            values = (_mentioning(next(iter(loops)), values[0]), *values[1:])
        index = tuple(map(translate.index, place))
        written = list(
            map(translate.running_sum if combines and not of_stage else translate, values)
        )
        held = _components(defined.func, index)
        if late:
            holds = translate(every(late))
            written = [hl.select(holds, new, old) for new, old in zip(written, held, strict=True)]
        written = written if combines else list(loaded_together(written, held))
        defined.func[index] = self._value(written, of_stage)
        self._unroll(defined, loops, (*place, *values, where))

    def _as_written(self, condition: Expr, translate: Translator) -> Any:
        """`where` simplifies at once, before the target has made any arithmetic strict.

        A Func hides the arithmetic until then, and keeps what it shares; it cannot read its reader.
        """
        nodes, free = list(walk([condition])), sorted(condition.variables, key=lambda v: v.detail)
        if self._fuser or not any(is_float(e.type) for e in nodes):
            return translate(condition)
        if any(e.op in ("self", "state") for e in nodes):
            return hl.strict_float(translate(condition))
        held = self._fresh("condition", len(free))
        known = dict(zip(free, map(hl.Expr, held.axes), strict=True))
        held.func[tuple(held.axes)] = self.translator(known)(condition)
        return hl.Expr(held.func[tuple(map(translate, free))])

    def _unroll(self, defined: Defined, loops: Mapping[Expr, Span], roots: Sequence[Expr]) -> None:
        nodes = list(walk(roots, lambda e: e.args if e.data else ()))
        if not self._placement.unrolled or any(e.op == "fold" for e in nodes):
            return
        size = 1 + sum(map(bool, map(work, nodes)))
        for counter, (variable, span) in zip(defined.counters, loops.items(), strict=True):
            steps = constant_of(span.extent) or 0
            # Of a choice among cases, each copy keeps one.
            size *= 1 if any(e.op == "mux" and e.args[0] is variable for e in nodes) else steps
            if steps <= 0 or size > _MOST_UNROLLED:
                return
            defined.func.update().unroll(counter)

    def _define_extern(self, defined: Defined, stage: Stage, extern: Extern) -> None:
        arguments = []
        for argument in extern.arguments:
            if argument.op != "buffer":
                arguments.append(self.translator({})(argument))
            elif (name := argument.args[0].detail[0]) in self.stages:
                arguments.append(self.stages[name].func)
            else:
                arguments.append(self._interface.buffers[name])
        defined.func.define_extern(
            GUARD_PREFIX + extern.function,
            list(map(hl.ExternFuncArgument, arguments)),
            [halide_type(value.type) for value in stage.values],
            defined.axes,
            hl.NameMangling(extern.mangling),
            hl.DeviceAPI(extern.device),
        )

    def _unknown_zero(self) -> Any:
        """CUDA fuses a product into a sum as it sees fit, and a tie must round as it did before.

        A product whose bits pass through this cannot be fused.
        """
        buffers = [buffer for buffer in self._interface.buffers.values() if buffer.dimensions()]
        return hl.select(buffers[0].dim(0).stride() == -(2**31) + 1, 1, 0) if buffers else None


def _mentions(roots: Sequence[Expr]) -> list[Expr]:
    return list(walk(roots, lambda e: () if e.op == "state" else e.args))


def _mentioning(counter: Expr, value: Expr) -> Expr:
    """Halide finds a domain through its variables. A sum stays a sum, for atomic() to see."""
    if value.op == "add":
        return value.args[0] + _mentioning(counter, value.args[1])
    return select(counter.equals(counter), value, value)


def _components(func: Any, index: Sequence[Any]) -> list[Any]:
    read = func[tuple(index)]
    return (
        [hl.Expr(read)]
        if func.outputs() == 1
        else [hl.Expr(read[i]) for i in range(func.outputs())]
    )


def _packed(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
