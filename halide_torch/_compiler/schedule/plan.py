"""What a schedule decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ..ir.estimates import Estimates
from ..ir.expr import Expr
from ..ir.program import Program, Stage
from ..ir.widths import Widths
from .choices import Choices

# The outputs are among them, last, and so all can be treated alike.
Stages: TypeAlias = dict[str, Stage]
Tile: TypeAlias = tuple[int | None, ...]  # None is the whole axis.


@dataclass(frozen=True)
class Machine:
    gpu: bool
    lanes: int  # In a CPU's vector, or in a warp.
    registers: int = 16  # A CPU's, for vectors.


@dataclass(frozen=True)
class Setting:
    """What every step of the scheduler goes by."""

    estimates: Estimates
    machine: Machine
    derived: bool  # The Program is a derivative, whose reads the scheduler confines to its buffers.
    choices: Choices = field(default_factory=Choices)
    most: Mapping[Expr, float] = field(default_factory=dict)  # Of the sizes and ints that it knows.
    wide: bool = False  # See ir/widths.py.

    def widths(self) -> Widths:
        return Widths(self.most, self.wide)


@dataclass(frozen=True)
class Placement:
    axis: int = 0  # The one that vectors run along.
    width: int = 1  # The points computed at once; 1 for none.
    phases: int = 1  # So many vectors take turns along a row.
    # Whether its short loops are written out. Gathers would make that slow to compile.
    unrolled: bool = True
    written_out: tuple[int, ...] = ()  # Short axes, each of whose points has its own code.
    dense: int = 0  # The axis that is innermost in memory.
    # A stage is computed whole, in parallel tiles; or else as needed for each tile of a `host`.
    tile: Tile = ()
    host: str | None = None
    # The axes, in order, whose tiles it shares with the other stages that have any.
    shared: tuple[int, ...] = ()
    steps: int | None = None  # A scatter's guests are computed for so many of its outermost steps.
    atomic: bool = False  # Its update's steps run in parallel.
    scalar_tail: bool = False  # A row's last, partial vector runs point by point.


@dataclass(frozen=True)
class Schedule:
    """`program` has the stages that get a buffer; the others are part of their readers."""

    program: Program
    placements: Mapping[str, Placement]


def output_name(position: int) -> str:
    return f"output{position}"


def stages_of(program: Program) -> Stages:
    return {**program.stages, **{output_name(i): o for i, o in enumerate(program.outputs)}}


def with_stages(program: Program, stages: Stages) -> Program:
    outputs = {name: stages[name] for name in map(output_name, range(len(program.outputs)))}
    others = {name: stage for name, stage in stages.items() if name not in outputs}
    return Program(
        program.inputs, others, tuple(outputs.values()), program.requirements, program.confined
    )
