"""The schedule of a formula that has none. Sizes guide it, and it is right at any size."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import walk
from ..ir.folds import Fold
from ..ir.program import Program, Stage
from ..ir.regions import confined, tidied
from .borders import with_borders_marked
from .choices import Question
from .costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY
from .gpu import on_the_gpu
from .guards import (
    with_condition_in_range,
    with_reads_in_range,
    with_tails_masked,
    without_branches,
)
from .joint import joined
from .plan import Schedule, Setting, Stages, stages_of, with_stages
from .running_sums import with_running_sums_widened
from .scatters import with_scatters_arranged
from .siblings import with_siblings_merged
from .storage import stored_stages
from .sums import in_blocks
from .tables import with_tables
from .tiles import Tiler
from .vectors import Vectorizer

_OVERSIZE, _RUNAWAY = 4, 1000  # Times the elements of all the tensors.
_MOST_ATTEMPTS = 8


def inline_schedule(program: Program, setting: Setting) -> Schedule:
    """For a pointwise operator, whose loops are the same whatever it computes."""
    stages = stored_stages(program, lambda _: math.inf, setting)
    return Schedule(_settled(program, stages, setting.derived), {})


def automatic_schedule(program: Program, setting: Setting) -> Schedule:
    """Hopes that each buffer will fit in a tile, and thinks again about those that do not."""
    program = with_running_sums_widened(program, setting.estimates)
    first = _attempt(program, setting, {})
    large = {
        name: math.inf
        for name, stage in program.stages.items()
        if name in first.schedule.placements
        and _dwarfs_the_tensors(stage, program, setting.estimates)
    }
    # Their readers may share loops once these are out of the way, which no one choice foresees.
    attempts = {"in tiles": first} | (
        {"recomputed": _attempt(program, setting, large)} if large else {}
    )
    best = attempts[setting.choices.pick("large stages", {k: a.cost for k, a in attempts.items()})]
    setting.choices.asked |= best.asked
    return _finished(best.schedule, setting)


class _Attempt(NamedTuple):
    schedule: Schedule
    cost: float
    asked: dict[str, Question]


def _attempt(program: Program, setting: Setting, costs: dict[str, float]) -> _Attempt:
    """`costs` has, for some stages, that of a buffer for each element."""
    setting, estimates = replace(setting, choices=copy.deepcopy(setting.choices)), setting.estimates

    def buffer_cost(name: str) -> float:
        return costs.get(name, THROUGH_CACHE)

    def arranged() -> Program:
        setting.choices.asked.clear()
        # A GPU's windows need the indices as they are, and are confined afterwards.
        confines = setting.derived and not setting.machine.gpu
        settled = _settled(program, stored_stages(program, buffer_cost, setting), confines)
        stages = with_scatters_arranged(stages_of(settled), setting)
        outputs = list(stages)[-len(program.outputs) :]
        stages = with_siblings_merged(stages, outputs, setting)
        if not setting.machine.gpu:
            stages = with_tables(stages, buffer_cost, setting)
        return with_stages(settled, stages)

    stored = arranged()
    for _ in range(_MOST_ATTEMPTS):
        schedule, cost = (on_the_gpu if setting.machine.gpu else _on_the_cpu)(stored, setting)
        attempt, before = _Attempt(schedule, cost, dict(setting.choices.asked)), dict(costs)
        for name, stage in stored.stages.items():
            if name in schedule.placements and schedule.placements[name].host is None:
                if _dwarfs_the_tensors(stage, program, estimates):
                    costs[name] = math.inf
                elif estimates.points(stage.box) > CACHED_ELEMENTS:
                    costs[name] = max(2 * THROUGH_MEMORY, buffer_cost(name))
        if costs == before or (again := arranged()).stages.keys() == stored.stages.keys():
            break
        stored = again
    return attempt


def _dwarfs_the_tensors(stage: Stage, program: Program, estimates: Estimates) -> bool:
    """At any size that the kernel may be given, as a table of all pairs would."""
    boxes = [*(i.box for i in program.inputs.values()), *(o.box for o in program.outputs)]

    def ratio(sizes: Estimates) -> float:
        return sizes.points(stage.box) / sum(map(sizes.points, boxes))

    large = estimates.points(stage.box) > CACHED_ELEMENTS and ratio(estimates) > _OVERSIZE
    return large or any(ratio(sizes) > _RUNAWAY for sizes in estimates.stretched(program))


def _settled(program: Program, stages: Stages, derived: bool) -> Program:
    program = with_stages(program, {name: tidied(stage) for name, stage in stages.items()})
    return confined(program) if derived else program


def _on_the_cpu(program: Program, setting: Setting) -> tuple[Schedule, float]:
    joint = joined(program, setting)
    vectorizer = Vectorizer(joint, setting)
    for name, stage in stages_of(joint.program).items():
        vectorizer.add(name, stage)
    program = with_stages(program, vectorizer.buffers.stages)
    tiler = Tiler(program, vectorizer.buffers.placements, setting)
    cost = tiler.place(setting.choices) + sum(map(tiler.alone, tiler.placements))
    return Schedule(program, tiler.placements), cost


def _finished(schedule: Schedule, setting: Setting) -> Schedule:
    program, stages, estimates = schedule.program, {}, setting.estimates
    for name, stage in stages_of(program).items():
        placement = schedule.placements[name]
        stage = stage.transform(lambda e: in_blocks(e, estimates, program.confined))
        if placement.width > 1 and not placement.scalar_tail:
            stage = with_tails_masked(stage, placement, estimates)
        if placement.width > 1 and program.confined:
            stage = without_branches(stage, stage.axes[placement.axis])
        stage = with_condition_in_range(stage, placement)
        if name in program.stages and placement.host is None and not placement.shared:
            stage = with_reads_in_range(stage, placement, estimates)
        if placement.width > 1 and not setting.machine.gpu:
            row = stage.axes[placement.axis]
            stage = with_borders_marked(stage, row, placement.width, estimates)
        for fold in [Fold.of(e) for e in walk(stage.values) if e.op == "fold"]:
            for lane, span in fold.loops.items() if fold.lanes else ():
                stage = with_borders_marked(stage, lane, span.extent.detail, estimates)
        stages[name] = stage
    return replace(schedule, program=with_stages(program, stages))
