"""Gives a generator's own Funcs, as it scheduled them, the arithmetic of the automatic schedule.

Their loops stay as they are. What those cannot compute rightly, an index past 32 bits or a long
float32 running sum, makes the kernel reject the call, which then goes to the wide kernel.
"""

import collections
import functools
import graphlib
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import halide as hl

from ..._spec.operators import DRAWN_KEYS, ITEM_NUMBERS, Origins
from ..binding.flatbuffer import Slot, Table
from ..errors import BuildError
from ..frontend.generators.expressions import ExpressionReader, type_of
from ..frontend.generators.idioms import recognized
from ..frontend.generators.randomness import Keys
from ..frontend.generators.running import Run
from ..frontend.generators.splicing import Splicer
from ..ir.expr import INDEX, Expr, cast, const, is_float, load, node, replace, transform, var, walk
from ..ir.intervals import ANYWHERE, Analysis, Span
from ..ir.magnitudes import UNKNOWN, Magnitude, Magnitudes, is_exact
from ..ir.printer import expression_text
from ..ir.regions import tamed
from ..ir.simplify import simplify
from ..ir.tameness import is_tame
from ..ir.widths import Widths
from ..rewrites.running_sums import additive_part
from .expressions import Translator

_AS_DATA = "as data"  # A load of this name is its one argument, about which nothing is known.
_ROUNDED_UP = Magnitude.of_number(64)  # What a split may add to a loop.
_UNSEEN = Magnitude.of_number(2**24)  # What an extern stage reads.
_LONGEST_RUNNING_SUM = 2**10  # A float32 sum of so many equal terms is off by up to 1e-5.
_INEXACT = ("min", "max", "clamp", "exp", "log", "pow", "mod", "le")


class OwnFuncs:
    def __init__(
        self, outputs: Sequence[Any], run: Run, origins: Origins, widths: Widths, on_gpu: bool
    ) -> None:
        interface, self._count = run.interface, len(outputs)
        self._keys = Keys(interface.spec, interface.rank)
        # A new expression can read only what the pipeline reads somewhere.
        holders = {
            t.name: _reading(interface.buffers[t.name]) for t in interface.spec.tensors if t.hidden
        }
        self._splicer = Splicer([*outputs, *holders.values()])
        self._run, self._widths, self._on_gpu = run, widths, on_gpu
        self._meanings: dict[Expr, Expr] = {}  # Of the inputs' extents, as the signature has them.
        self._funcs = {func.name: func for func in self._splicer.pipeline.funcs}
        self._tables: dict[object, Table] = {}  # A call or a variable for each load and scalar.
        for name, holder in holders.items():
            self._tables[name, 0] = self._funcs[holder.name()].pure.values[0]
        self._spans: dict[object, Span] = {}
        # For each Func and axis: how far out it is read, and whether at places from data.
        self._reach: dict[tuple[str, int], list[Magnitude]] = collections.defaultdict(list)
        self._wild: set[tuple[str, int]] = set()
        sizes = Magnitudes(lambda _: UNKNOWN)
        for output, argument, origin in zip_longest(outputs, run.interface.spec.outputs, origins):
            offset = Magnitude.of_number(max(map(abs, origin or ()), default=0))
            for axis, span in enumerate(run.interface.box(argument)):
                self._reach[output.name(), axis].append(sizes(span.high) + offset)

    def mended(self) -> list[Any]:
        """The outputs to compile."""
        readers: dict[str, set[str]] = {name: set() for name in self._funcs}
        for name, func in self._funcs.items():
            for source in self._sources(func) - {name}:
                readers[source].add(name)
        stand_ins = {
            self._splicer.pipeline.funcs[wrapper.func].name: name
            for name, func in self._funcs.items()
            for wrapper in func.schedule.wrappers
        }
        # One from `in_` only copies what the readers name, and one from `clone_in` computes it.
        copies = {new for new, old in stand_ins.items() if old in self._sources(self._funcs[new])}
        clones = {new: old for new, old in stand_ins.items() if new not in copies}
        for clone, name in clones.items():
            readers[clone].add(name)
        order = list(graphlib.TopologicalSorter(readers).static_order())
        for name in reversed(order):
            self._note_spans(self._funcs[name])
        for name in (name for name in order if not (name in copies or self._buffer_behind(name))):
            self._mend(self._funcs[name], clones.get(name, name))
        return self._splicer.outputs()[: self._count]

    def _sources(self, func: Table) -> set[str]:
        slots = (slot for definition in _definitions(func) for slot in _slots(definition))
        calls = (e for slot in slots for e in slot.table.descendants() if e.table_kind == "Call")
        return {call.name for call in calls if call.name in self._funcs and not call.parameter}

    def _read(self, root: Table) -> Expr:
        def call(e: Table, index: tuple[Expr, ...]) -> Expr:
            self._tables.setdefault((e.name, e.component), e)
            return load(e.name, index, type_of(e.type), e.component)

        def variable(e: Table) -> Expr:
            self._tables[e.name] = e
            if not (e.parameter or e.table):
                return var(e.name)
            symbol = node("scalar", type_of(e.type), detail=e.name)
            if e.parameter != e.name:
                self._meanings[symbol] = self._dimension(*e.name.rsplit(".", 2))
            return symbol

        value = ExpressionReader(call, variable, keeps_hints=True).read(root, {})
        return recognized(self._keys.mixed_in(value, {v.detail: v for v in value.variables}))

    def _dimension(self, buffer: str, field: str, axis: str) -> Expr:
        interface, name = self._run.interface, self._run.aliases[buffer]
        if field == "stride":
            return node("stride", INDEX, detail=(name, int(axis)))
        span = interface.box(next(t for t in interface.spec.tensors if t.name == name))[int(axis)]
        return span.low if field == "min" else span.extent

    def _measured(self, root: Table) -> Expr:
        """In the terms that a call can be checked in."""
        return transform(replace(self._read(root), self._meanings), _followed)

    def _note_spans(self, func: Table) -> None:
        for component, value in enumerate(
            func.pure.values if func.pure and not func.updates else ()
        ):
            span = self._analysis().span(simplify(self._read(value)))
            self._spans[func.name, component] = (
                span if span.low.height + span.high.height < 24 else ANYWHERE
            )

    def _analysis(self) -> Analysis:
        return Analysis({}, 0, lambda read: self._spans.get(read.detail, ANYWHERE))

    def _mend(self, func: Table, read_as: str) -> None:
        for definition in reversed(list(_definitions(func))):  # An update reads earlier ones.
            loops = {var(loop.var): loop for loop in definition.schedule.loops}
            axes = {var(name): (read_as, axis) for axis, name in enumerate(func.args)}
            magnitudes = self._magnitudes(axes, loops)
            wild = {variable for variable, axis in axes.items() if axis in self._wild}
            places = [slot.offset for slot in definition.slots("place")]
            for slot in _slots(definition):
                self._mend_root(slot, magnitudes, wild, slot.offset in places)
            extents = [self._measured(loop.extent) for loop in loops.values()]
            self._check(
                [*extents, *(self._measured(loop.min) for loop in loops.values())], magnitudes
            )
            if loops:
                self._check_sums(func, definition, list(map(magnitudes, extents)), magnitudes)

    def _magnitudes(
        self, axes: Mapping[Expr, tuple[str, int]], loops: Mapping[Expr, Table]
    ) -> Magnitudes:
        @functools.cache
        def of_variable(variable: Expr) -> Magnitude:
            if loop := loops.get(variable):
                return magnitudes(self._measured(loop.min)) + magnitudes(
                    self._measured(loop.extent)
                )
            return Magnitude.largest(self._reach[axes[variable]] or [_UNSEEN]) + _ROUNDED_UP

        magnitudes = Magnitudes(of_variable)
        return magnitudes

    def _mend_root(
        self, slot: Slot, magnitudes: Magnitudes, wild: set[Expr], is_place: bool
    ) -> None:
        written = self._read(slot.table)
        if written.op == "var" and is_place:
            return
        original, written = written, transform(written, _unskipped) if self._on_gpu else written
        symbols = {v: node("scalar", INDEX, detail=v.detail) for v in written.variables}

        def as_data(e: Expr) -> Expr:
            """Halide can follow a float that is plain arithmetic on indices, and no other."""
            unknown = _is_rounding(e) and math.isinf(magnitudes(e).most(lambda _: 1))
            return load(_AS_DATA, [e], e.type) if e in wild or (unknown and not _reads(e)) else e

        analysis = self._analysis()

        def bounded(index: Expr) -> Expr:
            return index if is_tame(index) else simplify(tamed(simplify(index), analysis))

        def with_bounds(e: Expr) -> Expr:
            if e.op != "load" or e.detail[0] == _AS_DATA:
                return e
            e = e.with_args(map(bounded, e.args))
            wild = [index for index in e.args if not is_tame(index) and not _is_hash(index)]
            if wild and (source := self._buffer_behind(e.detail[0])):
                place = re.sub(
                    r":int32(?!\()|as data|_im(\$\d+)?(?=\[)", "", expression_text(wild[0])
                )
                raise BuildError(
                    f"it reads '{source}' at {place}, which is unbounded: a tensor's values "
                    "could lead outside. Give the index a bound, with hl.clamp or %"
                )
            return e

        # With its variables as symbols, the bounds that are found for an index may name them.
        root = transform(replace(transform(written, as_data), symbols), with_bounds)
        root = bounded(root) if is_place else root
        root = transform(root, _followed)
        varying = replace(root, {symbol: v for v, symbol in symbols.items()} | self._meanings)
        self._check([varying], magnitudes)
        self._note_reads(root, varying, magnitudes)
        promises = any(
            e.table_kind == "Call" and "promise" in e.name for e in slot.table.descendants()
        )
        if promises or written is not original or _needs_mending(root, is_place):
            self._splicer.replace(slot, Translator({}, self._outside, on_gpu=self._on_gpu)(root))

    def _buffer_behind(self, name: str) -> str | None:
        """The input or table that this is, or that Halide made this Func to read."""
        if name not in self._funcs:
            return name
        pure = self._funcs[name].pure
        is_wrapper = re.search(r"_im(\$\d+)?$", name) and pure.values[0].table_kind == "Call"
        return pure.values[0].parameter if is_wrapper else None

    def _note_reads(self, root: Expr, varying: Expr, magnitudes: Magnitudes) -> None:
        for e in walk([root]):
            for axis, index in enumerate(e.args if e.op == "load" else ()):
                if not is_tame(index):
                    self._wild.add((e.detail[0], axis))
        for e in walk([varying]):
            for axis, index in enumerate(e.args if e.op == "load" else ()):
                if is_exact(index):
                    self._reach[e.detail[0], axis].append(magnitudes(index))

    def _check(self, roots: Sequence[Expr], magnitudes: Magnitudes) -> None:
        for e in filter(is_exact, walk(roots)):
            if e.op == "rounded":
                self._widths.require_within(magnitudes(e), 32)
            else:
                self._widths.check(e, magnitudes(e), 64 if e.type == "int64" else 32)

    def _check_sums(
        self, func: Table, definition: Table, extents: list[Magnitude], magnitudes: Magnitudes
    ) -> None:
        place = tuple(map(self._measured, definition.place))
        steps = functools.reduce(operator.mul, extents)
        for component, value in enumerate(map(self._measured, definition.values)):
            own = {
                e for e in walk([value]) if e.op == "load" and e.detail == (func.name, component)
            }
            earlier = {read for read in own if read.args != place}
            is_total = place == tuple(map(var, func.args)) and bool(additive_part(value, own))
            if value.type == "float32" and additive_part(value, earlier):
                share = Magnitude.of_number(2**31 / (_LONGEST_RUNNING_SUM + 2))
                self._widths.require_within(Magnitude.largest(extents) * share, 32)
            elif is_total and value.type == INDEX:
                term = replace(value, dict.fromkeys(own, const(0)))
                if not term.data:
                    self._widths.require_within(steps * magnitudes(term), 32)

    def _outside(self, translate: Translator, e: Expr) -> Any:
        index = list(map(translate, e.args))
        if e.op == "scalar":
            return self._splicer.variable(self._tables[e.detail])
        if e.detail[0] == _AS_DATA:
            return index[0]
        return self._splicer.call(self._tables[e.detail], index)


def _reading(buffer: Any) -> Any:
    holder = hl.Func()
    holder[hl._] = buffer[hl._]
    return holder


def _definitions(func: Table) -> Iterator[Table]:
    for definition in filter(None, (func.pure, *func.updates)):
        waiting = [definition]
        for each in waiting:
            yield each
            waiting += [branch.definition for branch in each.specializations]


def _slots(definition: Table) -> list[Slot]:
    return [slot for field in ("place", "values", "where") for slot in definition.slots(field)]


def _is_rounding(e: Expr) -> bool:
    return e.op == "cast" and is_float(e.args[0].type) and not is_float(e.type)


def _is_hash(index: Expr) -> bool:
    """Halide can bound what is unsigned better than we do, and refuses what it cannot."""
    return any(
        e.type.startswith("uint") for e in walk([index], lambda e: () if e.op == "load" else e.args)
    )


def _reads(e: Expr) -> bool:
    return any(each.op == "load" for each in walk([e]))


def _followed(e: Expr) -> Expr:
    """Each call is checked for it fitting, so it needs no test, which would spoil its bounds."""
    plain = _is_rounding(e) and e.type == INDEX and not e.data
    return node("rounded", INDEX, e.args) if plain else e


def _unskipped(e: Expr) -> Expr:
    """Halide would test a select's unchanging read on the host, to skip a GPU's stage."""
    if e.op == "select" and any(c.op == "load" and not c.variables for c in walk(e.args[:1])):
        return node("mux", e.type, (cast(INDEX, e.args[0]), e.args[2], e.args[1]))
    return e


def _needs_mending(root: Expr, is_place: bool) -> bool:
    """A plain sum of integers is left as it is, since atomic() must recognize it."""
    nodes = list(walk([root]))
    indices = [*[root] * is_place, *(i for e in nodes if e.op == "load" for i in e.args)]
    tests = [e for e in nodes if e.op not in ("add", "sub", "load") and e.args]
    wild = (e for e in (*walk(indices), *tests) if e.op != "load" and not all(map(is_tame, e.args)))
    return (
        any(e.op == "load" and e.detail[0] in (_AS_DATA, DRAWN_KEYS, ITEM_NUMBERS) for e in nodes)
        or any(is_float(e.args[0].type) and (e.op in _INEXACT or _is_rounding(e)) for e in tests)
        or any(e.type in (INDEX, "int64") for e in wild)
    )
