"""The signature language: `image[..., H, W], mask[W]?:bool -> out[..., H // 2, W * k]`."""

import ast
import functools
import operator
import re
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

from .operators import POINTWISE

Buffers: TypeAlias = dict[str, tuple[str, ...]]

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Signature:
    """Raises ValueError, with a caret under the place, if the text is malformed."""

    def __init__(self, text: str) -> None:
        self._text = text = " ".join(text.split())
        self._columns: dict[str, int] = {}
        arrow = text.find("->")
        if arrow < 0:
            self.fail("expected '->' between the inputs and the outputs", len(text))
        self._symbols: set[str] = set()
        self.batched: set[str] = set()  # Buffers whose dimensions come after `...`.
        self.optional: set[str] = set()
        self.dtypes: dict[str, str] = {}
        self.unbound: dict[str, int] = {}  # Names in the outputs that no input has, with columns.
        self.inputs = self._parse_side(0, arrow, is_input=True) if arrow else {}
        self.outputs = self._parse_side(arrow + 2, len(text), is_input=False)
        self._check_buffers()
        if self.batched == self._columns.keys() and not any((self.inputs | self.outputs).values()):
            self.batched = set()
            self.inputs = dict.fromkeys(self.inputs, POINTWISE)
            self.outputs = dict.fromkeys(self.outputs, POINTWISE)

    def _check_buffers(self) -> None:
        required = {name: dims for name, dims in self.inputs.items() if name not in self.optional}
        for name in self.outputs:
            if name in self.batched and self.batched.isdisjoint(required):
                self.fail("an output's ... must come from a required input's", name)
            if name not in self.batched and self.batched:
                self.fail("every buffer after '->' needs ... once an input has it", name)
        bound = {dim for dims in required.values() for dim in dims}
        for name in (name for name in self.inputs if name in self.optional):
            if free := [d for d in self.inputs[name] if d.isidentifier() and d not in bound]:
                self.fail(f"no required input has the dimension {free[0]}", name)
            if not required:
                self.fail("at least one input must be required", name)

    def fail(self, problem: str, place: int | str) -> NoReturn:
        """`place` is a column or a buffer's name."""
        column = place if isinstance(place, int) else self._columns.get(place, len(self._text))
        raise ValueError(f"bad signature: {problem}\n    {self._text}\n    {' ' * column}^")

    def _parse_side(self, start: int, end: int, is_input: bool) -> Buffers:
        buffers: Buffers = {}
        while True:
            start += len(self._text[start:end]) - len(self._text[start:end].lstrip())
            opening = self._text.find("[", start, end)
            name = self._text[start:opening].strip()
            if opening < 0 or not name.isidentifier():
                self.fail("expected a buffer, such as image[N, H, W]", start)
            if name in self._columns:
                self.fail(f"'{name}' appears twice", start)
            closing = self._text.find("]", opening, end)
            if closing < 0:
                self.fail("this '[' is never closed", opening)
            self._columns[name] = start
            head, comma, _ = self._text[opening + 1 : closing].partition(",")
            if head.strip() == "...":
                self.batched.add(name)
                opening += len(head + comma)
            buffers[name] = self._parse_dims(opening + 1, closing, is_input)
            rest = self._text[closing + 1 : end].lstrip()
            if rest.startswith("?") and is_input:
                self.optional.add(name)
                rest = rest[1:].lstrip()
            if written := re.match(r":\s*(\w*)\s*", rest):
                if written[1] not in _DTYPES:
                    self.fail(f"expected a dtype among {', '.join(_DTYPES)}", end - len(rest) + 1)
                self.dtypes[name], rest = written[1], rest[written.end() :]
            if not rest:
                return buffers
            if not rest.startswith(","):
                self.fail("expected ',' between buffers", end - len(rest))
            start = end - len(rest) + 1

    def _parse_dims(self, start: int, end: int, is_input: bool) -> tuple[str, ...]:
        inside = self._text[start:end]
        if not inside.strip():
            return ()
        dims = []
        for piece in inside.split(","):
            column = start + len(piece) - len(piece.lstrip())
            try:
                tree = _parse(piece.strip())
            except SyntaxError:
                self.fail("expected a dimension", column)
            if is_input and isinstance(tree, ast.BinOp):
                self.fail("an input's dimension is a symbol or an integer", column)
            if is_input and isinstance(tree, ast.Name):
                self._symbols.add(tree.id)
            self._check(tree, column)
            dims.append(ast.unparse(tree))
            start += len(piece) + 1
        return tuple(dims)

    def _check(self, node: ast.expr, column: int) -> None:
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            self._check(node.left, column)
            self._check(node.right, column)
        elif isinstance(node, ast.Name):
            if node.id not in self._symbols:
                self.unbound.setdefault(node.id, column + node.col_offset)
        elif isinstance(node, ast.Constant) and node.value is ...:
            self.fail("... comes first", column + node.col_offset)
        elif not (isinstance(node, ast.Constant) and type(node.value) is int):
            problem = "a dimension is made of symbols, integers and + - * //"
            self.fail(problem, column + node.col_offset)


@functools.cache
def _parse(dimension: str) -> ast.expr:
    return ast.parse(dimension, mode="eval").body


def evaluate(dimension: str, symbols: Mapping[str, Any]) -> Any:
    """The symbols' values may be ints, torch's symbolic ints or Halide expressions."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return symbols[node.id] if isinstance(node, ast.Name) else node.value

    return value(_parse(dimension))


def with_constants(dimension: str, constants: Mapping[str, int]) -> str:
    return re.sub(r"[^\W\d]\w*", lambda name: _written(name[0], constants), dimension)


def _written(name: str, constants: Mapping[str, int]) -> str:
    value = constants.get(name)
    return name if value is None else str(value) if value >= 0 else f"(0 - {-value})"
