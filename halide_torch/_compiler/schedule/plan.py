"""What a schedule decides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ..ir.program import Program, Stage

# The outputs are among them, last, and so all can be treated alike.
Stages: TypeAlias = dict[str, Stage]


@dataclass(frozen=True)
class Machine:
    gpu: bool
    lanes: int  # In a CPU's vector, or in a warp.


@dataclass(frozen=True)
class Placement:
    # The axis that vectors run along. It is also the dense one, except in an output.
    axis: int = 0
    width: int = 1  # The points computed at once; 1 for none.
    phases: int = 1  # So many vectors take turns along a row.
    # Whether its short loops are written out. Gathers would make that slow to compile.
    unrolled: bool = True
    # A stage is computed whole, in parallel tiles; or else as needed for each tile of a `host`.
    tile: tuple[int | None, ...] = ()  # None is the whole axis.
    host: str | None = None
    atomic: bool = False  # Its update's steps run in parallel.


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
