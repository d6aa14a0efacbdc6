"""The schedule of a formula that has none. Sizes guide it, and it is right at any size."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

from ..cpu.margins import with_margins
from ..cpu.placement import ON_SCALARS, CpuSchedule
from ..cpu.scheduler import guarded_for_the_cpu, on_the_cpu
from ..ir.costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY, transfer
from ..ir.placement import Placement, Schedule
from ..ir.program import Program
from ..ir.regions import confined, tidied
from ..ir.scans import with_updates
from ..ir.stages import Stages, stages_of, with_stages
from ..rewrites.choices import Question
from ..rewrites.guards import with_condition_in_range, with_reads_in_range
from ..rewrites.running_sums import with_running_sums_widened
from ..rewrites.scatters import with_scatters_arranged
from ..rewrites.setting import Setting
from ..rewrites.siblings import with_siblings_merged
from ..rewrites.storage import dwarfs_the_tensors, stored_stages
from ..rewrites.sums import in_groups, with_factors_outside
from ..rewrites.tables import with_tables

_MOST_ATTEMPTS = 8


def inline_schedule(program: Program, setting: Setting) -> Schedule[Placement]:
    """For a pointwise operator, whose loops are the same whatever it computes."""
    program = with_updates(program)
    stages = stored_stages(program, lambda _: math.inf, setting)
    return Schedule(_settled(program, stages, setting.derived), {})


def simple_schedule(program: Program, setting: Setting) -> Schedule[Placement]:
    """Each stage that is worth a buffer is computed whole, with a GPU's thread for each point."""
    estimates, stages = setting.estimates, {}
    program = with_running_sums_widened(with_updates(program), estimates)
    program = _settled(
        program, stored_stages(program, lambda _: THROUGH_MEMORY, setting), setting.derived
    )
    for name, stage in stages_of(program).items():
        stage = with_condition_in_range(
            stage.transform(lambda e: in_groups(e, estimates, program.confined))
        )
        stages[name] = (
            with_reads_in_range(stage, stage.axes, estimates) if name in program.stages else stage
        )
    return Schedule(with_stages(program, stages), {})


def cpu_schedule(program: Program, setting: Setting) -> CpuSchedule:
    if setting.machine.lanes == 1:
        return _on_scalars(program, setting)
    return _finished(_cheapest(program, setting), setting)


def _on_scalars(program: Program, setting: Setting) -> CpuSchedule:
    """Each stage that is worth a buffer is computed whole, on one thread."""
    program = with_running_sums_widened(program, setting.estimates)
    stored = stored_stages(program, lambda _: THROUGH_CACHE, setting)
    program = _settled(program, stored, setting.derived)
    program = with_stages(program, with_scatters_arranged(stages_of(program), setting))
    placements = dict.fromkeys(stages_of(program), ON_SCALARS)
    return _finished(CpuSchedule(program, placements), setting)


def _cheapest(program: Program, setting: Setting) -> CpuSchedule:
    """Hopes that each buffer will fit in a tile, and thinks again about those that do not."""
    program = with_running_sums_widened(program, setting.estimates)
    first = _attempt(program, setting, {})
    large = {
        name: math.inf
        for name, stage in program.stages.items()
        if name in first.schedule.placements
        and dwarfs_the_tensors(stage, program, setting.estimates)
    }
    # Their readers may share loops once these are out of the way, which no one choice foresees.
    attempts = {"in tiles": first} | (
        {"recomputed": _attempt(program, setting, large)} if large else {}
    )
    best = attempts[setting.choices.pick("large stages", {k: a.cost for k, a in attempts.items()})]
    setting.choices.asked |= best.asked
    return best.schedule


class _Attempt(NamedTuple):
    schedule: CpuSchedule
    cost: float
    asked: dict[str, Question]


def _attempt(program: Program, setting: Setting, costs: dict[str, float]) -> _Attempt:
    """`costs` has, for some stages, that of a buffer for each element."""
    setting, estimates = replace(setting, choices=copy.deepcopy(setting.choices)), setting.estimates

    def buffer_cost(name: str) -> float:
        return costs.get(name, THROUGH_CACHE)

    def arranged() -> Program:
        setting.choices.asked.clear()
        settled = _settled(program, stored_stages(program, buffer_cost, setting), setting.derived)
        if setting.derived:
            settled = settled.map(lambda stage: stage.transform(with_factors_outside))
        stages = with_scatters_arranged(stages_of(settled), setting)
        outputs = list(stages)[-len(program.outputs) :]
        stages = with_siblings_merged(stages, outputs, setting)
        stages = with_margins(stages, settled, setting)
        stages = with_tables(stages, buffer_cost, setting)
        return with_stages(settled, stages)

    stored = arranged()
    for _ in range(_MOST_ATTEMPTS):
        schedule, cost = on_the_cpu(stored, setting)
        attempt, before = _Attempt(schedule, cost, dict(setting.choices.asked)), dict(costs)
        for name, stage in stored.stages.items():
            if name in schedule.placements and schedule.placements[name].owner is None:
                if dwarfs_the_tensors(stage, program, estimates):
                    costs[name] = math.inf
                elif (points := estimates.points(stage.box)) > CACHED_ELEMENTS:
                    costs[name] = max(2 * transfer(points), buffer_cost(name))
        if costs == before or (again := arranged()).stages.keys() == stored.stages.keys():
            break
        stored = again
    return attempt


def _settled(program: Program, stages: Stages, derived: bool) -> Program:
    program = with_stages(program, {name: tidied(stage) for name, stage in stages.items()})
    return confined(program) if derived else program


def _finished(schedule: CpuSchedule, setting: Setting) -> CpuSchedule:
    program, stages, estimates = schedule.program, {}, setting.estimates
    for name, stage in stages_of(program).items():
        stage = stage.transform(lambda e: in_groups(e, estimates, program.confined))
        is_output, placement = name not in program.stages, schedule.placements[name]
        stages[name] = guarded_for_the_cpu(stage, placement, is_output, program.confined, estimates)
    return replace(schedule, program=with_stages(program, stages))
