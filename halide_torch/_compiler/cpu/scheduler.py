"""The steps of the CPU's schedule, once it is settled which stages are stored."""

from dataclasses import replace

from ..ir.estimates import Estimates, length
from ..ir.expr import walk
from ..ir.folds import Fold
from ..ir.program import Program, Stage
from ..ir.stages import stages_of, with_stages
from ..rewrites.guards import (
    with_condition_in_range,
    with_reads_in_range,
    with_tails_masked,
    without_branches,
)
from ..rewrites.setting import Setting
from .borders import with_borders_marked
from .joint import joined
from .placement import CpuPlacement, CpuSchedule
from .tiles import Tiler
from .vectors import Vectorizer

_ROUND_ROW = 256  # Elements.


def on_the_cpu(program: Program, setting: Setting) -> tuple[CpuSchedule, float]:
    joint = joined(program, setting)
    vectorizer = Vectorizer(joint, setting)
    for name, stage in stages_of(joint.program).items():
        vectorizer.add(name, stage)
    program = with_stages(program, vectorizer.buffers.stages)
    tiler = Tiler(program, vectorizer.buffers.placements, setting)
    cost = tiler.place(setting.choices) + sum(map(tiler.alone, tiler.placements))
    regions = tiler.footprints.whole | tiler.footprints.held()
    for name in (name for name, stage in program.stages.items() if len(stage.box) > 1):
        placement = tiler.placements[name]
        if length(regions[name][placement.dense]) % _ROUND_ROW == 0:
            tiler.placements[name] = replace(placement, skewed=True)
    return CpuSchedule(program, tiler.placements), cost


def guarded_for_the_cpu(
    stage: Stage, placement: CpuPlacement, is_output: bool, confined: bool, estimates: Estimates
) -> Stage:
    axis, width, written_out = placement.axis, placement.width, placement.written_out
    if width > 1 and not placement.scalar_tail:
        interleaves = placement.phases > 1 or any(d < axis for d in written_out)
        stage = with_tails_masked(stage, axis, width, estimates, interleaves)
    if width > 1 and confined:
        stage = without_branches(stage, stage.axes[axis])
    stage = with_condition_in_range(stage)
    if not (is_output or placement.owner or placement.shared):
        apart = (*written_out, *[axis] * (width > 1))
        fused = [variable for d, variable in enumerate(stage.axes) if d not in apart]
        stage = with_reads_in_range(stage, fused, estimates)
    if width > 1:
        stage = with_borders_marked(stage, stage.axes[axis], width, estimates)
    for fold in [Fold.of(e) for e in walk(stage.values) if e.op == "fold"]:
        for lane, span in fold.loops.items() if fold.lanes else ():
            stage = with_borders_marked(stage, lane, span.extent.detail, estimates)
    return stage
