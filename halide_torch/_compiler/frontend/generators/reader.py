"""Turns a serialized pipeline into the stages of a Program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...binding.flatbuffer import Table
from ...errors import BuildError
from ...ir.expr import TRUE, Expr, bits, const, load, node, transform, walk
from ...ir.intervals import ANYWHERE, Span
from ...ir.program import Extern, Input, Stage, Update, Values, axes, counters, own
from ...ir.simplify import simplify
from .expressions import ExpressionReader, type_of
from .idioms import recognized
from .randomness import Keys

_FUNC_ARGUMENT, _TABLE_ARGUMENT, _SCALAR_ARGUMENT = 1, 2, 3


class PipelineReader:
    """Stages get names of our own, so nothing depends on the numbers in Halide's."""

    def __init__(
        self, pipeline: Table, inputs: Mapping[str, Input], aliases: Mapping[str, str], keys: Keys
    ) -> None:
        self.inputs, self._aliases, self._keys = dict(inputs), aliases, keys
        self.stages: dict[str, Stage] = {}
        self._order = pipeline.funcs
        self._funcs = {func.name: func for func in self._order}
        self._tables = {table.name: table for table in pipeline.tables}
        self._names: dict[str, str] = {}  # Of the Funcs and tables that have been read.

    def values(self, func_name: str) -> Values:
        """The Func's values at the axes."""
        name = self._stage_of(func_name)
        return _loads(name, self.stages[name])

    def expressions(self, func_name: str) -> Values:
        """The definition of a Func with no axes."""
        return self._read(self._funcs[func_name].pure.values, func_name, {})

    def _stage_of(self, func_name: str) -> str:
        if func_name not in self._names:
            self._names[func_name] = self._read_func(self._funcs[func_name])
        return self._names[func_name]

    def _add(self, stage: Stage) -> str:
        name = f"%{len(self.stages)}"
        self.stages[name] = stage
        return name

    def _read_func(self, func: Table) -> str:
        box, label = (ANYWHERE,) * len(func.args), func.name.partition("$")[0]
        if func.extern:
            arguments = tuple(self._extern_argument(a, func.name) for a in func.extern_args)
            types = tuple(const(0, type_of(each)) for each in func.types)
            extern = Extern(func.extern, arguments, func.device, func.mangling)
            return self._add(Stage(box, types, extern=extern, label=label))

        names = dict(zip(func.args, axes(len(box)), strict=True))
        values = self._read(func.pure.values, func.name, names)
        values = tuple(_defined(value, const(0, value.type)) for value in values)
        name = self._add(Stage(box, values, label=label))
        for number, definition in enumerate(func.updates):
            update = self._read_update(definition, func.name, names)
            before = _loads(name, self.stages[name]) if number else values
            name = self._add(Stage(box, before, update, label=label))
        return name

    def _read_update(self, definition: Table, func_name: str, names: Mapping[str, Expr]) -> Update:
        domain = definition.schedule.loops
        names = {**names, **dict(zip((r.var for r in domain), counters(len(domain)), strict=True))}
        ends = [self._read([loop.min, loop.extent], func_name, {}) for loop in domain]
        loops = tuple(Span(low, simplify(low + extent - 1)) for low, extent in ends)
        place = self._read(definition.place, func_name, names)
        values = self._read(definition.values, func_name, names)
        values = tuple(_defined(v, own(place, v.type, i)) for i, v in enumerate(values))
        (where,) = self._read([definition.where], func_name, names) if definition.where else (TRUE,)
        return Update(loops, place, values, where)

    def _read(self, roots: Sequence[Table], func_name: str, names: Mapping[str, Expr]) -> Values:
        def call(e: Table, args: tuple[Expr, ...]) -> Expr:
            if e.parameter or e.table:
                return load(self._input(e.parameter, e.table), args, type_of(e.type))
            if e.name == func_name:
                return own(args, type_of(e.type), e.component)
            return load(self._stage_of(e.name), args, type_of(e.type), e.component)

        reader = ExpressionReader(call, self._variable)
        values = (self._keys.mixed_in(reader.read(root, names), names) for root in roots)
        return tuple(simplify(recognized(value)) for value in values)

    def _variable(self, e: Table) -> Expr:
        if e.parameter == e.name:
            return node("scalar", type_of(e.type), detail=e.name)
        field, _, axis = e.name.removeprefix(f"{e.parameter or e.table}.").partition(".")
        if field not in ("min", "extent", "stride"):
            raise BuildError(f"the variable '{e.name}' is not defined")
        name = self._input(e.parameter, e.table)
        span = self.inputs[name].box[int(axis)]
        if field == "stride":
            return node("stride", span.low.type, detail=(name, int(axis)))
        return span.low if field == "min" else span.extent

    def _input(self, parameter: str, table: str) -> str:
        if parameter:
            if parameter not in self._aliases:
                raise BuildError(f"'{parameter}' is not one of the generator's inputs")
            return self._aliases[parameter]
        if table not in self._names:
            self._names[table] = (
                f"%table{sum(i.contents is not None for i in self.inputs.values())}"
            )
            self.inputs[self._names[table]] = _table(self._tables[table])
        return self._names[table]

    def _extern_argument(self, argument: Table, func_name: str) -> Expr:
        if argument.kind == _SCALAR_ARGUMENT:
            return self._read([argument.value], func_name, {})[0]
        if argument.kind != _FUNC_ARGUMENT:
            name = self._input(argument.parameter, argument.table)
            source = self.inputs[name]
            return node("buffer", "handle", (load(name, axes(len(source.box)), source.type),))
        source_func = self._order[argument.func]
        values = self.values(source_func.name)
        name = values[0].detail[0]
        if not source_func.extern:
            self.stages[name] = replace(self.stages[name], pinned=True)
        return node("buffer", "handle", values)


def _loads(name: str, stage: Stage) -> Values:
    return tuple(load(name, stage.axes, v.type, i) for i, v in enumerate(stage.values))


def _defined(value: Expr, otherwise: Expr) -> Expr:
    """`hl.undef` leaves a point as it was."""
    if not any(e.op == "undef" for e in walk([value])):
        return value
    return simplify(transform(value, lambda e: otherwise if e.op == "undef" else e))


def _table(table: Table) -> Input:
    """Halide writes the elements densely, but nests the axes as the original's strides did."""
    type_, dims = type_of(table.type), table.dims
    nesting = sorted(range(len(dims)), key=lambda axis: dims[axis].stride)[::-1]
    elements = np.frombuffer(table.data, f"V{max(bits(type_) // 8, 1)}")
    elements = elements.reshape([dims[axis].extent for axis in nesting])
    contents = elements.transpose([nesting.index(axis) for axis in reversed(range(len(dims)))])
    box = tuple(Span(const(dim.min), const(dim.min + dim.extent - 1)) for dim in dims)
    return Input(type_, box, contents.tobytes())
