"""The signature language: `image[N, H, W] -> out[N, H // 2, W // 2]`."""

import ast
import functools
import operator
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

from .operators import POINTWISE

Buffers: TypeAlias = dict[str, tuple[str, ...]]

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
        self.inputs = self._parse_side(0, arrow, is_input=True)
        self.outputs = self._parse_side(arrow + 2, len(text), is_input=False)
        pointwise = POINTWISE in self.inputs.values()
        for name, dims in (self.inputs | self.outputs).items():
            if (dims == POINTWISE) != pointwise:
                self.fail("either every buffer is [...] or none is", name)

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
            buffers[name] = self._parse_dims(opening + 1, closing, is_input)
            rest = self._text[closing + 1 : end].lstrip()
            if not rest:
                return buffers
            if not rest.startswith(","):
                self.fail("expected ',' between buffers", end - len(rest))
            start = end - len(rest) + 1

    def _parse_dims(self, start: int, end: int, is_input: bool) -> tuple[str, ...]:
        inside = self._text[start:end]
        if inside.strip() in ("", "..."):
            return POINTWISE if inside.strip() else ()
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
                self.fail(f"no input has the dimension {node.id}", column + node.col_offset)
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
