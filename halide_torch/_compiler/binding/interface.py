"""A kernel's parameters: as a Program names them, and as Halide's objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import halide as hl

from ..._spec.operators import Argument, OperatorSpec
from ..._spec.signature import evaluate
from ..ir.expr import INDEX, Expr, cast, node, size
from ..ir.intervals import first
from ..ir.program import Box, Input
from . import dtypes, hooks
from .math import as_expr


class Interface:
    """`spec` is that of the kernel's derivative. `rank` is for pointwise operators."""

    def __init__(
        self, spec: OperatorSpec, dtype: str, rank: int, exact: Mapping[str, int] = {}
    ) -> None:
        self.spec, self.dtype, self.rank = spec, dtype, rank
        self.extents: dict[str, Any] = dict(exact)  # The signature's symbols.
        self.buffers: dict[str, Any] = {}
        self.scalars = {
            s.name: hl.Param(dtypes.halide_type(self.type_of(s)), s.name) for s in spec.scalars
        }
        for name in spec.shape_ints:
            self.extents.setdefault(name, hl.i32(self.scalars[name]))
        for tensor in spec.tensors:
            self.declare(tensor, tensor.name)

    def declare(self, tensor: Argument, name: str) -> Any:
        stored = dtypes.storage_type(tensor.dtype or self.dtype)
        buffer = self.buffers[tensor.name] = hl.ImageParam(stored, len(self.dims(tensor)), name)
        self.constrain(buffer, tensor)
        return buffer

    def dims(self, argument: Argument) -> tuple[str, ...]:
        if self.spec.pointwise:
            return tuple(f"D{index}" for index in reversed(range(self.rank)))
        return argument.dims or ()

    def type_of(self, argument: Argument) -> str:
        return dtypes.computed_in(argument.dtype or self.dtype)

    def box(self, argument: Argument) -> Box:
        symbols: dict[str, Expr] = {symbol: size(symbol) for symbol in self.extents}
        for scalar in (s for s in self.spec.scalars if s.name in self.spec.shape_ints):
            symbols[scalar.name] = cast(
                INDEX, node("scalar", str(scalar.dtype), detail=scalar.name)
            )
        return tuple(first(evaluate(dim, symbols)) for dim in reversed(self.dims(argument)))

    def input(self, tensor: Argument) -> Input:
        return Input(self.type_of(tensor), self.box(tensor))

    def constrain(self, buffer: Any, argument: Argument, origin: Sequence[int] = ()) -> None:
        """Tells Halide what the run time has checked."""
        for index in range(buffer.dimensions()):
            buffer.dim(index).set_min(origin[-1 - index] if origin else 0)
        for index, dimension in enumerate(reversed(self.dims(argument))):
            if dimension in self.extents or dimension.isdigit():
                buffer.dim(index).set_extent(evaluate(dimension, self.extents))
            elif dimension.isidentifier():
                self.extents[dimension] = buffer.dim(index).extent()
            elif isinstance(extent := evaluate(dimension, self.extents), int):
                buffer.dim(index).set_extent(extent)

    @property
    def float_bits(self) -> int:
        """The precision of a Python float in its formula."""
        arguments = (*self.spec.inputs, *self.spec.outputs)
        generic = any(argument.dtype is None for argument in arguments)
        types = [self.dtype] if generic else [argument.dtype for argument in arguments]
        return 64 if "float64" in types else 32

    def value_of(self, leaf: Expr) -> Any:
        """Of a size, a scalar or a stride."""
        if leaf.op == "stride":
            return self.buffers[leaf.detail[0]].dim(leaf.detail[1]).stride()
        return as_expr((self.extents if leaf.op == "size" else self.scalars)[leaf.detail])

    def arguments(self, buffers: list[Any]) -> list[Any]:
        """For Halide's compiler, with these before the scalars."""
        return [hooks.as_argument(each) for each in (*buffers, *self.scalars.values())]
