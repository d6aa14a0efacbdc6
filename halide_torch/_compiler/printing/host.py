"""The function that the launcher calls, for a kernel of several parts. See csrc/routine.h."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..._spec.operators import Argument, OperatorSpec
from ..ir.expr import INDEX, Expr, bits, node, size
from ..ir.program import Requirement
from ..ir.routines import Allocate, Loop
from .arithmetic import Arithmetic, type_name
from .lines import Lines, identifier


class Host:
    """`stored` has each argument's type in memory. `tables` come after the tensors."""

    def __init__(
        self,
        spec: OperatorSpec,
        stored: Mapping[str, str],
        tables: Sequence[Argument],
        on_gpu: bool,
    ) -> None:
        self.lines, self._on_gpu = Lines(Arithmetic("int64_t")), on_gpu
        self._arguments = [*spec.tensors, *tables, *spec.scalars, *spec.outputs]
        self._spec, self._stored = spec, stored

    def buffer(self, name: str) -> str:
        return f"{identifier(name)}buffer"

    @contextlib.contextmanager
    def function(self, name: str, exact: Mapping[str, int]) -> Iterator[None]:
        lines = self.lines
        self._metadata(name)
        with lines.scope(f'extern "C" int {name}_argv(void** arguments)'):
            for position, argument in enumerate(self._arguments):
                self._unpack(f"arguments[{position}]", argument)
            for symbol, value in exact.items():
                lines.names[size(symbol)] = lines.arithmetic.constant(value, INDEX)
            yield
            lines.add("return 0;")

    def _unpack(self, given: str, argument: Argument) -> None:
        lines, type_ = self.lines, self._stored[argument.name]
        if argument.dims is None:
            leaf = node("scalar", type_, detail=argument.name)
            lines.bind(
                leaf, f"*static_cast<{type_name(type_)}*>({given})", identifier(argument.name)
            )
            return
        buffer = self.buffer(argument.name)
        lines.add(f"[[maybe_unused]] auto& {buffer} = *static_cast<halide_buffer_t*>({given});")
        for axis, symbol in enumerate(reversed(self._dims(argument))):
            lines.names.setdefault(size(symbol), f"int64_t({buffer}.dim[{axis}].extent)")

    def _dims(self, argument: Argument) -> Sequence[str]:
        is_flat = self._spec.pointwise and argument.dims == self._spec.outputs[0].dims
        return ("D0",) if is_flat else argument.dims or ()

    def _metadata(self, name: str) -> None:
        lines = self.lines
        with lines.scope(f'extern "C" const halide_filter_metadata_t* {name}_metadata()'):
            with lines.scope("static const halide_filter_argument_t arguments[] =", "};"):
                for argument in self._arguments:
                    kind = 0 if argument.dims is None else 1 + (argument in self._spec.outputs)
                    rank, type_ = (
                        len(self._dims(argument)),
                        _halide_type(self._stored[argument.name]),
                    )
                    lines.add(f'{{"", {kind}, {rank}, {type_}{", nullptr" * 5}}},')
            fields = f'1, {len(self._arguments)}, arguments, "", "{name}"'
            lines.add(f"static const halide_filter_metadata_t metadata = {{{fields}}};")
            lines.add("return &metadata;")

    def require(self, requirements: Iterable[Requirement]) -> None:
        for condition, message in ((r.condition, r.message) for r in requirements):
            with self.lines.scope(f"if (!{self.lines(condition)})"):
                parts = (json.dumps(p) if isinstance(p, str) else self.lines(p) for p in message)
                self.lines.add(f"return ht::refuse({', '.join(parts)});")

    def each(self, values: Iterable[Expr]) -> str:
        return ", ".join(map(self.lines, values))

    def routine(
        self,
        statements: Sequence[Any],
        step: Callable[[Any], None],
        buffers_of: Callable[[Sequence[Any]], Collection[str]],
    ) -> None:
        """`step` prints those that are neither a loop nor an allocation."""
        lines, held = self.lines, list[str]()
        for position, statement in enumerate(statements):
            if isinstance(statement, Allocate):
                self._allocate(statement)
                held.append(statement.name)
                continue
            if isinstance(statement, Loop):
                with self._loop(statement):
                    self.routine(statement.body, step, buffers_of)
            else:
                step(statement)
            later = buffers_of(statements[position + 1 :])
            for name in [name for name in held if later and name not in later]:
                lines.add(f"{identifier(name)}.release();")
                held.remove(name)

    def _allocate(self, statement: Allocate) -> None:
        lines, name, buffer = self.lines, identifier(statement.name), statement.buffer
        extents = self.each(span.extent for span in buffer.box)
        where = str(self._on_gpu).lower()
        lines.add(f"ht::Scratch {name};")
        lines.add(
            f"HT_CHECK({name}.allocate({_halide_type(buffer.type)}, {{{extents}}}, {where}));"
        )
        lines.add(f"[[maybe_unused]] auto& {self.buffer(statement.name)} = {name}.buffer;")

    @contextlib.contextmanager
    def _loop(self, loop: Loop[Any]) -> Iterator[None]:
        lines, counter = self.lines, identifier(loop.counter.detail)
        count, body = lines(loop.count), lines.fresh("body")
        opening = f"for (int64_t {counter} = 0; {counter} < {count}; ++{counter})"
        if loop.parallel:
            opening = f"const auto {body} = [&]([[maybe_unused]] int64_t {counter}) -> int"
        with lines.scope(opening, "};" if loop.parallel else "}"):
            lines.names[loop.counter] = counter
            for leaf, value in loop.leaves.items():
                lines.names[leaf] = lines(value)
            yield
            if loop.parallel:
                lines.add("return 0;")
        if loop.parallel:
            lines.add(f"HT_CHECK(ht::in_parallel({count}, {body}));")


def _halide_type(type_: str) -> str:
    code = "float" if type_.startswith("float") else "int" if type_.startswith("int") else "uint"
    return f"halide_type_t(halide_type_{code}, {bits(type_)})"
