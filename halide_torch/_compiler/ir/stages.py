"""A Program's stages and outputs in one table, so that all can be treated alike."""

from dataclasses import replace
from typing import TypeAlias

from .program import Program, Stage

Stages: TypeAlias = dict[str, Stage]  # The outputs come last.


def output_name(position: int) -> str:
    return f"output{position}"


def stages_of(program: Program) -> Stages:
    return {**program.stages, **{output_name(i): o for i, o in enumerate(program.outputs)}}


def with_stages(program: Program, stages: Stages) -> Program:
    outputs = {name: stages[name] for name in map(output_name, range(len(program.outputs)))}
    others = {name: stage for name, stage in stages.items() if name not in outputs}
    return replace(program, stages=others, outputs=tuple(outputs.values()))
