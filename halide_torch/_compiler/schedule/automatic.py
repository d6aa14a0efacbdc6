"""The schedule of a formula that has none. Sizes guide it, and it is right at any size."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeAlias

from ..cpu.placement import CpuSchedule
from ..cpu.scheduler import guarded_for_the_cpu, on_the_cpu
from ..gpu.placement import GpuSchedule
from ..gpu.scheduler import guarded_for_the_gpu, on_the_gpu
from ..ir.costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY
from ..ir.estimates import Estimates
from ..ir.placement import Placed, Placement, Schedule
from ..ir.program import Program, Stage
from ..ir.regions import confined, tidied
from ..ir.stages import Stages, stages_of, with_stages
from ..rewrites.choices import Question
from ..rewrites.running_sums import with_running_sums_widened
from ..rewrites.scatters import with_scatters_arranged
from ..rewrites.setting import Setting
from ..rewrites.siblings import with_siblings_merged
from ..rewrites.storage import stored_stages
from ..rewrites.sums import in_groups
from ..rewrites.tables import with_tables

_OVERSIZE, _RUNAWAY = 4, 1000  # Times the elements of all the tensors.
_MOST_ATTEMPTS = 8

_Place: TypeAlias = Callable[[Program, Setting], tuple[Schedule[Placed], float]]  # With its cost.


def inline_schedule(program: Program, setting: Setting) -> Schedule[Placement]:
    """For a pointwise operator, whose loops are the same whatever it computes."""
    stages = stored_stages(program, lambda _: math.inf, setting)
    return Schedule(_settled(program, stages, setting.derived), {})


def cpu_schedule(program: Program, setting: Setting) -> CpuSchedule:
    return _finished(_cheapest(program, setting, on_the_cpu), setting, guarded_for_the_cpu)


def gpu_schedule(program: Program, setting: Setting) -> GpuSchedule:
    return _finished(_cheapest(program, setting, on_the_gpu), setting, guarded_for_the_gpu)


def _cheapest(program: Program, setting: Setting, place: _Place[Placed]) -> Schedule[Placed]:
    """Hopes that each buffer will fit in a tile, and thinks again about those that do not."""
    program = with_running_sums_widened(program, setting.estimates)
    first = _attempt(program, setting, place, {})
    large = {
        name: math.inf
        for name, stage in program.stages.items()
        if name in first.schedule.placements
        and _dwarfs_the_tensors(stage, program, setting.estimates)
    }
    # Their readers may share loops once these are out of the way, which no one choice foresees.
    attempts = {"in tiles": first} | (
        {"recomputed": _attempt(program, setting, place, large)} if large else {}
    )
    best = attempts[setting.choices.pick("large stages", {k: a.cost for k, a in attempts.items()})]
    setting.choices.asked |= best.asked
    return best.schedule


class _Attempt(NamedTuple, Generic[Placed]):
    schedule: Schedule[Placed]
    cost: float
    asked: dict[str, Question]


def _attempt(
    program: Program, setting: Setting, place: _Place[Placed], costs: dict[str, float]
) -> _Attempt[Placed]:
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
        schedule, cost = place(stored, setting)
        attempt, before = _Attempt(schedule, cost, dict(setting.choices.asked)), dict(costs)
        for name, stage in stored.stages.items():
            if name in schedule.placements and schedule.placements[name].owner is None:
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


def _finished(
    schedule: Schedule[Placed],
    setting: Setting,
    guarded: Callable[[Stage, Placed, bool, bool, Estimates], Stage],
) -> Schedule[Placed]:
    program, stages, estimates = schedule.program, {}, setting.estimates
    for name, stage in stages_of(program).items():
        stage = stage.transform(lambda e: in_groups(e, estimates, program.confined))
        is_output, placement = name not in program.stages, schedule.placements[name]
        stages[name] = guarded(stage, placement, is_output, program.confined, estimates)
    return replace(schedule, program=with_stages(program, stages))
