"""What a kernel's threads do. No expression here holds a fold, and each load has one offset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ..ir.expr import Expr
from ..ir.program import Values


@dataclass(frozen=True)
class Let:
    variable: Expr
    value: Expr


@dataclass(frozen=True)
class Assign:
    """All at once."""

    registers: Values
    values: Values
    declares: bool = False


@dataclass(frozen=True)
class Write:
    """Every offset and value is computed before the first of them is stored."""

    stores: Values


@dataclass(frozen=True)
class For:
    variable: Expr
    low: Expr
    high: Expr
    step: int
    unrolled: int  # A hint for the compiler.
    body: list["Statement"] = field(default_factory=list)


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True)
class Comment:
    text: str


Statement: TypeAlias = Let | Assign | Write | For | If | Barrier | Comment


@dataclass(frozen=True)
class Launch:
    body: Sequence[Statement]
    threads: int
    factors: Values  # Its blocks take as many teams as their product.
    teams_in_a_block: int
    is_wide: bool  # Whether that product may pass 32 bits.
