"""What the rewrites and the schedulers go by."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir.estimates import Estimates
from ..ir.expr import Expr
from ..ir.widths import Widths
from .choices import Choices


@dataclass(frozen=True)
class Machine:
    gpu: bool
    lanes: int  # In a CPU's vector, or in a warp. With 1, a CPU's schedule is quick to compile.
    registers: int = 16  # A CPU's, for vectors.


@dataclass(frozen=True)
class Setting:
    estimates: Estimates
    machine: Machine
    derived: bool  # The Program is a derivative, whose reads the scheduler confines to its buffers.
    choices: Choices = field(default_factory=Choices)
    most: Mapping[Expr, float] = field(default_factory=dict)  # Of the sizes and ints that it knows.
    wide: bool = False  # See ir/widths.py.
    deterministic: bool = False  # Its sums must not depend on the order in which threads run.
    # For the scalars and sizes that loops define, how far from 0 they get in any turn.
    extremes: Mapping[Expr, Expr] = field(default_factory=dict)

    def widths(self) -> Widths:
        return Widths(self.most, self.wide)
