"""A kernel's statements as CUDA C. csrc/teams.cuh has the helpers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..gpu.kernels import WARP, Buffer
from ..gpu.statements import Assign, Barrier, Comment, For, If, Launch, Let, Statement, Write
from ..ir.expr import TRUE, Expr, walk
from ..ir.simplify import constant_of
from .arithmetic import Arithmetic, type_name
from .lines import Lines, identifier

_COMBINERS = {"add": "ht::Add{}", "max": "ht::Max{}", "min": "ht::Min{}"}
_BUILT_IN = {"thread": "ht::opaque(threadIdx.x)", "block": "int(blockIdx.x)"}
_TEAM_WORK = ("across", "entering", "handed_on")
_LEAVES = ("size", "scalar", "stride")


def stored_type(type_: str) -> str:
    return f"ht::{type_}" if type_.endswith("float16") else type_name(type_)


class CudaKernel(Lines):
    """Its parameters are its `buffers` and then its `leaves`."""

    def __init__(self, name: str, launch: Launch, buffers: Mapping[str, Buffer]) -> None:
        super().__init__(Arithmetic())
        self._buffers, nodes = buffers, list(walk(_expressions(launch.body), self.operands))
        self._written = {e.detail[0] for e in nodes if e.op == "store"}
        used = [
            buffers[n]
            for n in dict.fromkeys(e.detail[0] for e in nodes if e.op in ("load", "store"))
        ]
        self.buffers = [buffer for buffer in used if buffer.role != "shared"]
        defined = {s.variable for s in _statements_in(launch.body) if isinstance(s, Let)}
        self.leaves = [e for e in nodes if e.op in _LEAVES and e not in defined]
        self.names.update({e: _leaf_name(e) for e in self.leaves})
        parameters = [*map(self._pointer, self.buffers)]
        parameters += [f"{type_name(e.type)} {self.names[e]}" for e in self.leaves]
        self.add(f'extern "C" __global__ void __launch_bounds__({launch.threads}, 1) {name}(')
        with self.scope(f"{', '.join(parameters)})"):
            for buffer in (buffer for buffer in used if buffer.role == "shared"):
                extents = [buffer.capacity] if buffer.capacity else [s.extent for s in buffer.box]
                count = math.prod(constant_of(extent) or 1 for extent in extents)
                self.add(
                    f"__shared__ alignas(16) {stored_type(buffer.type)} "
                    f"{identifier(buffer.name)}[{count}];"
                )
            teams = (e.detail[e.op == "across"] for e in nodes if e.op in _TEAM_WORK)
            self._room = "room" if max(teams, default=1) > WARP else "nullptr"
            if self._room == "room":
                self.add("__shared__ alignas(16) ht::Room room;")
            self._statements(launch.body)

    def _pointer(self, buffer: Buffer) -> str:
        kind = f"{stored_type(buffer.type)}* __restrict__ {identifier(buffer.name)}"
        # What other threads write between barriers must be read again.
        return (
            kind.replace(" __restrict__", "") if buffer.name in self._written else f"const {kind}"
        )

    def operands(self, e: Expr) -> tuple[Expr, ...]:
        return () if e.op == "state" else e.args[:1] if e.op == "current" else e.args

    def define(self, e: Expr) -> None:
        args = [self.names[arg] for arg in self.operands(e)]
        if e.op in _BUILT_IN:
            self.names[e] = _BUILT_IN[e.op]
        elif e.op == "load":
            self._load(e, args[0])
        elif e.op == "element":
            self.bind(e, f"ht::loaded({args[0]}.at[{e.detail}])")
        elif e.op == "inside":  # Where a negative index lands does not matter.
            self.bind(e, f"ht::min<uint32_t>({args[0]}, {args[1]})")
        elif e.op in ("quotient", "remainder"):
            unsigned = "" if e.type.startswith("u") else "uint32_t"
            self.bind(e, f"{unsigned}({args[0]}) {'/%'[e.op == 'remainder']} {unsigned}({args[1]})")
        elif e.op == "across":
            combine, team = e.detail
            self.bind(e, f"ht::across<{team}>({_COMBINERS[combine[-3:]]}, {args[0]}, {self._room})")
        elif e.op in _TEAM_WORK:
            how = f"{e.detail[0]}, {str(e.detail[1]).lower()}, {type_name(e.type)}"
            self.bind(e, f"ht::{e.op}<{how}>({', '.join(args)}, {self._room})")
        else:
            super().define(e)

    def _place(self, name: str, offset: str, width: int, is_read: bool) -> str:
        if width == 1:
            return f"{identifier(name)}[{offset}]"
        vector = f"{'const ' * is_read}ht::Vector<{stored_type(self._buffers[name].type)}, {width}>"
        return f"*reinterpret_cast<{vector}*>({identifier(name)} + {offset})"

    def _load(self, e: Expr, offset: str) -> None:
        name, width = e.detail
        place = self._place(name, offset, width, is_read=True)
        if width == 1:
            self.bind(e, f"ht::loaded({place})")
        else:
            self.names[e] = self.fresh("v")
            self.add(f"const auto {self.names[e]} = {place};")

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let(variable, value):
                    self.bind(variable, f"ht::opaque({self(value)})", variable.detail)
                case Assign(registers, values, declares):
                    self._assign(registers, list(map(self, values)), declares)
                case Write(stores):
                    self._write(stores)
                case For(variable, low, high, step, unrolled, inner):
                    start, end, name = self(low), self(high), variable.detail
                    self._forget(_changed(inner))
                    self.add(f"#pragma unroll {unrolled}")
                    with self.scope(
                        f"for (int {name} = {start}; {name} <= {end}; {name} += {step})"
                    ):
                        self.names[variable] = name
                        self._statements(inner)
                case If(condition, inner):
                    with self.scope(f"if ({self(condition)})"):
                        self._statements(inner)
                case Barrier():
                    self.add("__syncthreads();")
                case Comment(text):
                    self.add(f"// {text.encode('unicode_escape').decode()}.")

    def _assign(self, registers: Sequence[Expr], values: list[str], declares: bool) -> None:
        if declares:
            for register, value in zip(registers, values, strict=True):
                self.names[register] = f"r{register.detail}"
                self.add(f"{type_name(register.type)} r{register.detail} = {value};")
            return
        names = [self.names[register] for register in registers]
        for position in (i for i, value in enumerate(values) if value in names[:i]):
            self.add(f"const auto {(copy := self.fresh('t'))} = {values[position]};")
            values[position] = copy
        for name, value in zip(names, values, strict=True):
            self.add(f"{name} = {value};")
        self._forget(frozenset(registers))

    def _write(self, stores: Sequence[Expr]) -> None:
        operands = [list(map(self, e.args)) for e in stores]
        for e, (offset, where, *values) in zip(stores, operands, strict=True):
            name, combine = e.detail
            type_, place = (
                self._buffers[name].type,
                self._place(name, offset, len(values), is_read=False),
            )
            convert = f"ht::as_{type_}" if type_.endswith("float16") else type_name(type_)
            values = [f"{convert}({value})" for value in values]
            line = (
                f"{place} = {values[0] if len(values) == 1 else '{{' + ', '.join(values) + '}}'};"
            )
            if combine:
                line = f"ht::atomic({_COMBINERS[combine[-3:]]}, &{place}, {values[0]});"
            self.add(line if e.args[1] is TRUE else f"if ({where}) {line}")
        self._forget(frozenset(e.detail[0] for e in stores))

    def _forget(self, changed: frozenset[object]) -> None:
        """The values that depend on those buffers or registers must be computed again."""
        for scope in self.names.maps:
            for e in [
                e
                for e in scope
                if e.data and e.op != "state" and not changed.isdisjoint(_sources(e))
            ]:
                del scope[e]


_known_sources: dict[Expr, frozenset[object]] = {}


def _sources(root: Expr) -> frozenset[object]:
    for e in walk([root], lambda e: () if e in _known_sources else e.args):
        if e not in _known_sources:
            own = [e] if e.op == "state" else [e.detail[0]] if e.op == "load" else []
            _known_sources[e] = frozenset(own).union(*(_known_sources[arg] for arg in e.args))
    return _known_sources[root]


def _statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from _statements_in(statement.body) if isinstance(statement, For | If) else ()


def _changed(body: Iterable[Statement]) -> frozenset[object]:
    found: set[object] = set()
    for statement in _statements_in(body):
        found.update(
            e.detail[0] for e in (statement.stores if isinstance(statement, Write) else ())
        )
        found.update(statement.registers if isinstance(statement, Assign) else ())
    return frozenset(found)


def _expressions(body: Iterable[Statement]) -> Iterator[Expr]:
    for statement in _statements_in(body):
        for value in vars(statement).values():
            yield from (
                e for e in (value if isinstance(value, tuple) else [value]) if isinstance(e, Expr)
            )


def _leaf_name(e: Expr) -> str:
    if e.op == "stride":
        return f"{identifier(e.detail[0])}stride{e.detail[1]}"
    return identifier(e.detail) + "size" * (e.op == "size")
