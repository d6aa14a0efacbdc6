"""Runs a function once, on expressions, and collects the stages of its Program."""

from collections.abc import Callable, Sequence
from typing import Any

from ...._spec.operators import DRAWN_KEYS, HALF_DTYPES, Argument, OperatorSpec
from ...._spec.signature import evaluate
from ....lang._arrays import Array, Index, Reader
from ....lang._calls import named_dims, results_of
from ....lang._evaluator import Loop, Reduction, Step, evaluating
from ...ir.expr import INDEX, Expr, cast, const, is_float, load, node, size
from ...ir.intervals import first
from ...ir.program import Input, Program, Stage, at, axes
from ...ir.simplify import substitute
from ..hashing import uniform
from . import indices, reductions
from .scans import scanned
from .scope import Scope, variable_of
from .values import Value, as_kind, as_value, computed, strong


def trace(function: Callable[..., Any], spec: OperatorSpec, dtype: str) -> Program:
    """Of one item: with no `...` dimensions, and with none at all if it is pointwise."""
    tracer = Tracer(dtype)

    def type_of(argument: Argument) -> str:
        return "float32" if argument.dtype in HALF_DTYPES else argument.dtype or dtype

    scalars = {
        s.name: Value(node("scalar", type_of(s), detail=s.name), weak=True) for s in spec.scalars
    }
    for value in (value for value in scalars.values() if value.kind == INDEX):
        value.kind = "int64"
    symbols = (d for t in spec.tensors for d in named_dims(spec, t) if d.isidentifier())
    sizes = {symbol: Value(size(symbol), "int64", weak=True) for symbol in symbols}
    sizes |= {name: scalars[name] for name in spec.shape_ints}

    def box_of(argument: Argument) -> tuple[Any, ...]:
        extents = {name: value.expr for name, value in sizes.items()}
        return tuple(first(evaluate(dim, extents)) for dim in named_dims(spec, argument)[::-1])

    def read(tensor: Argument, index: Index) -> Value:
        return Value(load(tensor.name, [i.expr for i in index[::-1]], type_of(tensor)))

    def finish(output: Argument, loops: Sequence[Loop], value: Value) -> Stage:
        element = cast(type_of(output), as_kind(value, type_of(output)).expr)
        tracer.scope.free_in([element])
        names = dict(zip(_variables(loops), axes(len(loops)), strict=True))
        return Stage(box_of(output), (substitute(element, names),), label=output.name)

    with evaluating(tracer):
        outputs = results_of(function, spec, sizes, list(scalars.values()), read, finish)
    inputs = {t.name: Input(type_of(t), box_of(t)) for t in spec.tensors}
    inputs |= {DRAWN_KEYS: Input("int64", ())} if tracer.draws else {}
    program = Program(
        inputs, {}, (), tuple(tracer.scope.requirements.values()), states=tracer.scope.states
    )
    return tracer.scope.builder.finish(program, outputs)


def _variables(loops: Sequence[Loop]) -> list[Expr]:
    """The innermost first, as a Program has them."""
    return [variable_of(loop) for loop in reversed(loops)]


class Tracer:
    """An Evaluator; see lang/_evaluator.py."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.scope = dtype, Scope()
        self.loops = self.scope.loops
        self.draws = 0  # Calls of lang.rand so far.
        self.scans, self.depth = 0, 0  # Those begun so far, and those still open.

    def loop(self, start: Any, stop: Any) -> Loop:
        ends = (cast(INDEX, indices.as_integer("lang.range", end)) for end in (start, stop))
        return Loop(Value(self.scope.variable(*ends), "int64"))

    def value(self, given: Any) -> Value:
        return strong(given)

    def like(self, given: Any, other: Value) -> Value:
        return as_kind(as_value(given), other.kind)

    def size(self, caller: str, given: Any) -> Any:
        extent = indices.as_integer(f"a size for {caller}", given)
        if extent.variables or extent.data:
            raise TypeError(f"{caller}: a size must be made of sizes and int arguments alone")
        self.scope.require(extent >= 0, f"{caller} got the negative size", extent)
        return extent.detail if extent.op == "const" else Value(extent, "int64", weak=True)

    def check_shape(self, what: str, found: Sequence[Any], wanted: Sequence[Any]) -> None:
        for axis, pair in enumerate(zip(found, wanted, strict=True)):
            a, b = (as_value(each).expr for each in pair)
            self.scope.require(
                a.equals(b), f"axis {axis} of {what} must have", b, "elements, not", a
            )

    def index(self, axis: str, given: Any, size: Any, use: str = "read") -> Value:
        index = indices.as_integer(axis, given)
        if size is not None:
            self.scope.free_in([index])
            index = indices.checked(self.scope, axis, index, as_value(size).expr, use)
        return Value(index, "int64")

    def folded(self, index: Value, size: Any, mode: str) -> Value:
        return indices.folded(index, as_value(size), mode)

    def chosen(self, position: Value, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        return computed(lambda *each: node("mux", each[0].type, (position.expr, *each)), *values)

    def stored(self, loops: Sequence[Loop], value: Value) -> Reader:
        element, variables = value.expr, list(map(variable_of, loops))
        # An integer stays an expression, so that an index made of it keeps its bounds.
        if is_float(element.type):
            free = self.scope.free_in([element])
            element = self.scope.builder.map(
                element, {v: self.scope.hulls[v] for v in free}, "lang.array"
            )

        def read(index: Index) -> Value:
            point = dict(zip(variables, (i.expr for i in index), strict=True))
            return Value(substitute(element, point), value.kind)

        return read

    def reduced(self, kind: Reduction, loops: Sequence[Loop], term: Value) -> Value:
        return reductions.reduced(self.scope, kind, _variables(loops), term)

    def best(
        self, caller: str, loops: Sequence[Loop], term: Value, count: int, largest: bool
    ) -> tuple[list[Value], list[Value]]:
        return reductions.best(self.scope, caller, _variables(loops), term, count, largest)

    def scattered(
        self, shape: Sequence[Any], loops: Sequence[Loop], index: Index, value: Value
    ) -> Reader:
        pairs = enumerate(zip(index, shape, strict=True))
        place = [
            self.index(f"axis {d} of lang.scatter", i, n, "written").expr for d, (i, n) in pairs
        ]
        sizes = [as_value(each).expr for each in shape]
        total = reductions.scattered(self.scope, sizes[::-1], _variables(loops), place[::-1], value)
        return lambda index: Value(at(total.expr, [i.expr for i in index[::-1]]))

    def scan(
        self, step: Step, initial: list[Array], length: Any, reverse: bool
    ) -> tuple[list[Array], list[Array]]:
        return scanned(self, step, initial, as_value(length), reverse)

    def rand(self) -> Value:
        self.draws += 1
        point = (const(self.draws), *map(variable_of, self.loops))
        return Value(uniform(load(DRAWN_KEYS, (), "int64"), point, self.dtype))
