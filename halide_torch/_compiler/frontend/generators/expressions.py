"""Turns Halide's serialized expressions into ours, node for node."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...binding.flatbuffer import Table
from ...errors import BuildError
from ...ir.expr import TRUE, Expr, apply, compare, const, is_float, node, select

_TYPE_CODES = ("int", "uint", "float", "handle", "bfloat")
_IMAGE_CALL, _FUNC_CALL = 0, 4
_HINTS = ("likely", "likely_if_innermost", "memoize_expr")
_CONSTANTS = {"nan_f32": "nan", "inf_f32": "inf", "neg_inf_f32": "-inf"}
# What hl.min leaves around its result, so that it is not taken for half of hl.clamp.
MARK = "mark"


def type_of(table: Table) -> str:
    return "bool" if table.bits == 1 else f"{_TYPE_CODES[table.code]}{table.bits}"


class ExpressionReader:
    """`call` resolves a read of a Func or a buffer, and `variable` any name that no let binds."""

    def __init__(
        self,
        call: Callable[[Table, tuple[Expr, ...]], Expr],
        variable: Callable[[Table], Expr],
        keeps_hints: bool = False,
    ) -> None:
        self._call, self._variable, self._keeps_hints = call, variable, keeps_hints

    def read(self, e: Table, lets: Mapping[str, Expr]) -> Expr:
        lets = dict(lets) if e.table_kind == "Let" else lets
        while e.table_kind == "Let":
            assert isinstance(lets, dict)
            lets[e.name], e = self.read(e.value, lets), e.body
        kind = e.table_kind
        if kind == "StringImm":
            return node("text", "handle", detail=e.value)
        if kind.endswith("Imm"):
            return const(e.value, type_of(e.type))
        if kind == "Variable":
            return lets[e.name] if e.name in lets else self._variable(e)
        if kind in ("Cast", "Reinterpret"):
            value, type_ = self.read(e.value, lets), type_of(e.type)
            return node(MARK if value.type == type_ else kind.lower(), type_, (value,))
        if kind == "Not":
            return ~self.read(e.a, lets)
        if kind == "Select":
            return select(*(self.read(part, lets) for part in (e.condition, e.then, e.otherwise)))
        if kind == "Call":
            args = tuple(self.read(arg, lets) for arg in e.args if arg is not None)
            if e.call_type in (_IMAGE_CALL, _FUNC_CALL):
                return self._call(e, args)
            if self._keeps_hints and e.name.startswith("likely"):
                return node(e.name, args[0].type, args)
            return _intrinsic(e.name, type_of(e.type), args, e.args)
        if kind in ("Load", "Ramp", "Broadcast", "Shuffle", "VectorReduce"):
            raise BuildError(f"a formula cannot hold Halide's {kind} node")
        return _binary(kind.lower(), self.read(e.a, lets), self.read(e.b, lets))


def _binary(op: str, a: Expr, b: Expr) -> Expr:
    if a.type == "bool" and op in ("add", "sub"):
        raise BuildError(
            "it adds or subtracts bools, which wrap around in Halide: True + True is False. To "
            "count them, cast first, as in hl.sum(hl.i32(a[r] > 0)); for 'either', write |"
        )
    if op in ("gt", "ge"):
        return compare(op.replace("g", "l"), b, a)
    if op == "ne":
        return ~a.equals(b)
    return compare(op, a, b) if op in ("lt", "le", "eq") else apply(op, a, b)


def _intrinsic(name: str, type_: str, args: tuple[Expr, ...], given: list[Any]) -> Expr:
    if name.startswith("strict_"):  # Every kernel is compiled so.
        return _binary(name.removeprefix("strict_"), *args)
    if name in _HINTS:
        return args[0]
    if name in _CONSTANTS:
        return const(float(_CONSTANTS[name]), type_)
    if name.startswith("bitwise_") and type_ == "bool":
        op = name.removeprefix("bitwise_")
        return ~args[0].equals(args[1]) if op == "xor" else apply(op, *args)
    if name == "saturating_cast" and is_float(args[0].type) and not is_float(type_):
        return node("cast", type_, args)
    if name == "unsafe_promise_clamped":
        if len(args) == 3:  # A broken promise about an index must not kill the process.
            return apply("promise" if is_float(type_) else "clamp", *args)
        one_sided = "max" if given[1] is not None else "min"
        return args[0] if len(args) == 1 or is_float(type_) else apply(one_sided, *args)
    if name == "require":
        return _with_message(name, args[1], args[0], args[2].args[1])
    if name == "return_second":
        return _with_message("print", args[1], TRUE, args[0].args[0])
    if name == "if_then_else" and args[1].op == "print":
        return args[1].with_args((args[1].args[0], args[0], *args[1].args[2:]))
    return node(name[:-4] if name.endswith(("_f16", "_f32", "_f64")) else name, type_, args)


def _with_message(op: str, value: Expr, condition: Expr, message: Expr) -> Expr:
    """Without the message's first part, which is the value itself."""
    parts: Iterable[Expr] = message.args if message.op == "stringify" else ()
    return node(op, value.type, (value, condition, *list(_without_spacing(parts))[1:]))


def _without_spacing(parts: Iterable[Expr]) -> Iterator[Expr]:
    for part in parts:
        if part.op != "text":
            yield part
        elif part.detail.strip():
            yield node("text", part.type, detail=part.detail.strip())
