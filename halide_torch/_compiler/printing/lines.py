"""Indented C++, in which each expression is computed once for each scope."""

import contextlib
import itertools
import re
import zlib
from collections import ChainMap
from collections.abc import Iterator

from ..ir.expr import Expr, walk
from .arithmetic import Arithmetic

_LONGEST_UNNAMED = 40  # Characters, of an index.
_CALL = re.compile(r"[\w:<>]+\(([^()]|\([^()]*\))*\)")


def identifier(name: str) -> str:
    """No keyword, and nothing that the printers or the headers name."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{plain}_" if plain == name else f"b{plain}_{zlib.crc32(name.encode()):x}"


class Lines:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self._lines, self._depth = arithmetic, list[str](), 0
        self.names: ChainMap[Expr, str] = ChainMap()
        self._numbers = itertools.count()

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def add(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    @contextlib.contextmanager
    def scope(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        self._depth, self.names = self._depth + 1, self.names.new_child()
        yield
        self._depth, self.names = self._depth - 1, self.names.parents
        self.add(closing)

    def bind(self, e: Expr, value: str, name: str | None = None) -> str:
        self.names[e] = name = name or self.fresh("t")
        self.add(f"const {self.arithmetic.type_of(e)} {name} = {value};")
        return name

    def __call__(self, root: Expr) -> str:
        """Its name, or its text if it is a constant."""
        for e in walk([root], lambda e: () if e in self.names else self.operands(e)):
            if e not in self.names:
                self.define(e)
        return self.names[root]

    def operands(self, e: Expr) -> tuple[Expr, ...]:
        return e.args

    def define(self, e: Expr) -> None:
        if e.op == "const":
            self.names[e] = self.arithmetic.constant(e.detail, e.type)
            return
        args = [self.names[arg] for arg in e.args]
        if (value := self.arithmetic.operation(e, args)) in args:
            self.names[e] = value
        elif not e.data and len(value) <= _LONGEST_UNNAMED:
            self.names[e] = value if _CALL.fullmatch(value) else f"({value})"
        else:
            self.bind(e, value)
