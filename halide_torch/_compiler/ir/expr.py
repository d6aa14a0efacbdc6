"""The compiler's one expression type. Equal expressions are one object, so sharing is free."""

import functools
import math
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

INDEX = "int32"
# Each takes a coordinate and a first and a last one, and leaves those in between unchanged.
BOUNDARIES = ("clamp", "wrap", "mirror", "mirror_interior")
EXTREMES = ("min", "max", "torch_min", "torch_max")
# The detail of a function that has products inside, if none of them may be fused into a sum.
AS_WRITTEN = "as written"

Operand: TypeAlias = "Expr | int | float"


def is_float(type_: str) -> bool:
    return "float" in type_


def bits(type_: str) -> int:
    return 1 if type_ == "bool" else int(type_.lstrip("abfilnotu"))


def limits(type_: str) -> tuple[int, int]:
    """Of an integer type, or of bool."""
    if type_.startswith("int"):
        return -(1 << bits(type_) - 1), (1 << bits(type_) - 1) - 1
    return 0, (1 << bits(type_)) - 1


class Expr:
    """Made by `node`. The operators build without simplifying, and `==` is identity.

    Leaves are `const`, `var` (a loop's), `size` (a symbol of the signature) and `scalar`. A `load`
    reads the buffer and component that its detail names; `self` reads the stage being updated.
    """

    __slots__ = "__weakref__ args data detail height op order type variables".split()  # noqa: SIM905

    op: str
    type: str
    args: tuple["Expr", ...]
    detail: Any
    variables: frozenset["Expr"]
    data: bool  # Whether it can take any value: it reads memory, or rounds a float that varies.
    height: int
    order: int  # For sorting; the same in every process.

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return apply("div", other, self)

    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # Halide's integer division floors.

    def __mod__(self, other: Operand) -> "Expr":
        return apply("mod", self, other)

    def __neg__(self) -> "Expr":
        return self * -1

    def __lt__(self, other: Operand) -> "Expr":
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return compare("le", other, self)

    def equals(self, other: Operand) -> "Expr":
        return compare("eq", self, other)

    def __and__(self, other: "Expr") -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return apply("or", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def with_args(self, args: Iterable["Expr"]) -> "Expr":
        args = tuple(args)
        return self if args == self.args else node(self.op, self.type, args, self.detail)


_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()


def node(op: str, type_: str, args: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
    label = f"{op} {type_} {detail!r}"  # As text, since 0.0 == -0.0 and NaN != NaN.
    if (known := _interned.get((label, args))) is not None:
        return known
    new = _interned[label, args] = Expr()
    new.op, new.type, new.args, new.detail = op, type_, args, detail
    new.variables = frozenset([new] if op == "var" else ()).union(*[a.variables for a in args])
    if op == "fold":
        new.variables -= {loop.args[0] for loop in args if loop.op == "loop"}
    rounds = op == "cast" and is_float(args[0].type) and not is_float(type_) and new.variables
    new.data = op in ("load", "self", "fold", "state") or bool(rounds) or any(a.data for a in args)
    new.height = 1 + max((a.height for a in args), default=0)
    new.order = hash((zlib.crc32(label.encode()), *(a.order for a in args)))
    return new


def const(value: float, type_: str = INDEX) -> Expr:
    """Floats round to their type. Integers wrap around, except that an index has no limit."""
    if type_ == "bool":
        value = bool(value)
    elif type_ == INDEX:
        value = int(value)
    elif not is_float(type_):
        value = (int(value) - limits(type_)[0]) % (1 << bits(type_)) + limits(type_)[0]
    elif type_ == "float32" and abs(value) >= 2.0**128 - 2.0**103:
        value = math.copysign(math.inf, value)
    else:
        value = (
            struct.unpack("f", struct.pack("f", value))[0] if bits(type_) == 32 else float(value)
        )
    return node("const", type_, detail=value)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def is_const(expression: Expr, value: float) -> bool:
    return expression.op == "const" and expression.detail == value


def var(name: str) -> Expr:
    return node("var", INDEX, detail=name)


def size(symbol: str) -> Expr:
    return node("size", INDEX, detail=symbol)


def load(name: str, index: Iterable[Expr], type_: str, component: int = 0) -> Expr:
    return node("load", type_, tuple(index), (name, component))


def _alike(*operands: Operand) -> tuple[Expr, ...]:
    type_ = next((o.type for o in operands if isinstance(o, Expr)), INDEX)
    return tuple(o if isinstance(o, Expr) else const(o, type_) for o in operands)


def apply(op: str, *operands: Operand) -> Expr:
    """An operation whose operands and result have one type."""
    args = _alike(*operands)
    return node(op, args[0].type, args)


def compare(op: str, *operands: Operand) -> Expr:
    return node(op, "bool", _alike(*operands))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    branches = _alike(then, otherwise)
    return node("select", branches[0].type, (condition, *branches))


def cast(type_: str, value: Expr) -> Expr:
    return value if value.type == type_ else node("cast", type_, (value,))


def every(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [part for side in condition.args for part in conjuncts(side)]
    return [] if condition is TRUE else [condition]


def walk(
    roots: Iterable[Expr], below: Callable[[Expr], Iterable[Expr]] = lambda e: e.args
) -> Iterator[Expr]:
    """Each distinct subexpression once, after those below it."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    waiting = [iter(list(roots))]  # What is left of the roots, and below each node on the path.
    while waiting:
        for expression in waiting[-1]:
            if expression not in seen:
                seen.add(expression)
                if args := below(expression):
                    path.append(expression)
                    waiting.append(iter(args))
                    break
                yield expression
        else:
            waiting.pop()
            if path:
                yield path.pop()


def transform(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """From the leaves up: `change` sees each node with its arguments already changed."""
    changed: dict[Expr, Expr] = {}
    for expression in walk([root]):
        changed[expression] = change(
            expression.with_args(map(changed.__getitem__, expression.args))
        )
    return changed[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """All at once, and outermost first."""
    if all(old is new for old, new in replacements.items()):
        return root
    changed = dict(replacements)
    for expression in walk([root], lambda e: () if e in replacements else e.args):
        if expression not in changed:
            changed[expression] = expression.with_args(changed.get(a, a) for a in expression.args)
    return changed[root]
