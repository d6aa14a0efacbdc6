"""The schedule of a formula that has none. Sizes guide it, and it is right at any size."""

import math
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import bits, walk
from ..ir.program import Program, Stage
from ..ir.regions import confined, tidied
from .borders import with_borders_marked
from .costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY
from .guards import with_condition_in_range, with_reads_in_range, without_branches
from .plan import Machine, Placement, Schedule, Stages, stages_of, with_stages
from .storage import stored_stages
from .sums import in_blocks
from .tiles import Tiler
from .vectors import Vectorizer

_OVERSIZE, _RUNAWAY = 4, 1000  # Times the elements of all the tensors.
_SERIAL_STEPS = 16
_MOST_ATTEMPTS = 8


def inline_schedule(program: Program, estimates: Estimates, derived: bool) -> Schedule:
    """For a pointwise operator, whose loops are the same whatever it computes."""
    program = _settled(
        program, stored_stages(program, estimates, lambda _: math.inf, derived), derived
    )
    return Schedule(program, {})


def automatic_schedule(
    program: Program, estimates: Estimates, machine: Machine, derived: bool
) -> Schedule:
    """Hopes that each buffer will fit in a tile, and thinks again about those that do not."""
    costs: dict[str, float] = {}

    def stored() -> Stages:
        return stored_stages(
            program, estimates, lambda name: costs.get(name, THROUGH_CACHE), derived
        )

    stages = stored()
    for _ in range(_MOST_ATTEMPTS):
        schedule = _placed(_settled(program, stages, derived), estimates, machine)
        for name, stage in schedule.program.stages.items():
            if name in program.stages and schedule.placements[name].host is None:
                if _dwarfs_the_tensors(stage, program, estimates):
                    costs[name] = math.inf
                elif estimates.points(stage.box) > CACHED_ELEMENTS:
                    costs[name] = 2 * THROUGH_MEMORY
        stages, before = stored(), stages
        if stages.keys() == before.keys():
            break
    return _finished(schedule, estimates)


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


def _placed(program: Program, estimates: Estimates, machine: Machine) -> Schedule:
    vectorizer = Vectorizer(program, estimates, machine)
    for name, stage in stages_of(program).items():
        vectorizer.add(name, stage, is_output=name not in program.stages)
    stages, placements = vectorizer.buffers.stages, vectorizer.buffers.placements
    if machine.gpu:
        placements = {
            name: Placement(unrolled=False, atomic=_scatters(s, estimates))
            for name, s in stages.items()
        }
    else:
        placements = Tiler(program, stages, placements, estimates).placements()
    return Schedule(with_stages(program, stages), placements)


def _scatters(stage: Stage, estimates: Estimates) -> bool:
    """Whether a GPU should give the steps to many threads. Halide has no narrow atomics."""
    update = stage.update
    if not update or update.combine != "add" or bits(stage.values[0].type) < 32:
        return False
    if any(e.op == "fold" for e in walk((*update.place, *update.values, update.where))):
        return False
    if math.prod(map(estimates.most, update.loops)) <= _SERIAL_STEPS:
        return False
    # Pure axes give it threads already, so what is likely a short margin may stay in order.
    margin = update.pure and not any(index.data for index in update.place)
    return not (margin and estimates.points(update.loops) <= _SERIAL_STEPS)


def _finished(schedule: Schedule, estimates: Estimates) -> Schedule:
    program, stages = schedule.program, {}
    for name, stage in stages_of(program).items():
        placement = schedule.placements[name]
        stage = stage.transform(lambda e: in_blocks(e, estimates, program.confined))
        if placement.width > 1 and program.confined:
            stage = without_branches(stage, stage.axes[placement.axis])
        stage = with_condition_in_range(stage, placement)
        if name in program.stages and placement.host is None:
            stage = with_reads_in_range(stage, placement, estimates)
        if placement.width > 1:
            stage = with_borders_marked(stage, placement.axis, placement.width, estimates)
        stages[name] = stage
    return replace(schedule, program=with_stages(program, stages))
