"""The steps of a GPU's schedule, once it is settled which stages are stored."""

import collections
from dataclasses import replace

from ..ir.costs import THROUGH_MEMORY, total_work
from ..ir.estimates import Estimates
from ..ir.expr import INDEX, Expr, apply, load
from ..ir.program import Program, Stage, relinked
from ..ir.regions import confined
from ..ir.stages import Stages, stages_of, with_stages
from ..rewrites.guards import (
    with_condition_in_range,
    with_reads_in_range,
    with_tails_masked,
    without_branches,
)
from ..rewrites.setting import Setting
from .block_sums import with_sums_shared_out
from .blocks import Blocker
from .placement import GpuPlacement, GpuSchedule

_WORTH_A_CLONE = 10 * THROUGH_MEMORY  # For each point.


def on_the_gpu(program: Program, setting: Setting) -> tuple[GpuSchedule, float]:
    stages = with_sums_shared_out(stages_of(program), setting)
    schedule, cost = Blocker(with_stages(program, stages), setting).place()
    cloned = _with_clones(stages, schedule, setting)
    if len(cloned) > len(stages):
        options = {
            False: (schedule, cost),
            True: Blocker(with_stages(program, cloned), setting).place(),
        }
        schedule, cost = options[
            setting.choices.pick("clones", {k: o[1] for k, o in options.items()})
        ]
    program = schedule.program
    tiled = {name for name in program.stages if schedule.placements[name].tile}

    def in_its_box(e: Expr) -> Expr:
        """Halide cannot always see it, and would refuse the bounds that the tiles start from."""
        if e.op != "load" or e.detail[0] not in tiled:
            return e
        return e.with_args(
            s.nearest(i) for s, i in zip(program.box_of(e.detail[0]), e.args, strict=True)
        )

    stages = {name: stage.transform(in_its_box) for name, stage in stages_of(program).items()}
    finished = with_stages(program, stages)
    stages = stages_of(confined(finished) if setting.derived else finished)
    for name, placement in schedule.placements.items():
        if placement.tile or placement.owner:
            stages[name] = stages[name].transform(_hidden)
    finished = with_stages(replace(finished, confined=setting.derived), stages)
    return replace(schedule, program=finished), cost


def guarded_for_the_gpu(
    stage: Stage, placement: GpuPlacement, is_output: bool, confined: bool, estimates: Estimates
) -> Stage:
    has_vectors = placement.width > 1
    if has_vectors:
        stage = with_tails_masked(stage, 0, placement.width, estimates)
    if has_vectors and confined:
        stage = without_branches(stage, stage.axes[0])
    stage = with_condition_in_range(stage, placement.atomic)
    if is_output or placement.owner:
        return stage
    fused = list(stage.ranges if placement.atomic else stage.axes)[has_vectors:]
    return with_reads_in_range(stage, fused, estimates)


def _hidden(e: Expr) -> Expr:
    """From a test of a block's place, Halide would infer that a window serves several blocks."""
    tests_an_index = e.op in ("le", "eq") and e.args[0].type == INDEX and not e.data
    return apply("hidden", e) if tests_an_index else e


def _with_clones(stages: Stages, schedule: GpuSchedule, setting: Setting) -> Stages:
    """Each reader gets its own copy of a stage that was stored only because several read it."""
    result, readers = dict(stages), collections.defaultdict(list)
    for name, stage in stages.items():
        for source in {read.detail[0] for read in stage.loads()}:
            readers[source].append(name)
    clones: dict[str, Stages] = collections.defaultdict(dict)
    for name, stage in stages.items():
        stored = name in schedule.program.stages and not schedule.placements[name].owner
        alone = len({schedule.placements[r].owner or r for r in readers[name]}) == len(
            readers[name]
        )
        cheap = (
            total_work(stage, setting.estimates) / setting.estimates.points(stage.box)
            < _WORTH_A_CLONE
        )
        if (
            stored
            and stage.is_map
            and alone
            and cheap
            and not clones.keys() & {e.detail[0] for e in stage.loads()}
        ):
            for reader in readers[name][1:]:
                clone = f"{reader}.{name}"
                clones[name][clone] = stage
                reads = tuple(
                    load(clone, stage.axes, v.type, i) for i, v in enumerate(stage.values)
                )
                result[reader] = relinked(result[reader], {name: reads})
    return {
        n: s for name in result for n, s in (*clones.get(name, {}).items(), (name, result[name]))
    }
