"""The schedule of a formula that has none. Sizes guide it, and it is right at any size."""

import math
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import TRUE, Expr, apply, bits, conjuncts, every, select
from ..ir.folds import Fold
from ..ir.program import Program, Stage, identity
from ..ir.regions import confined, tidied
from ..ir.simplify import simplify, substitute
from .borders import with_borders_marked
from .costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY
from .plan import Machine, Placement, Schedule, Stages, stages_of, with_stages
from .storage import stored_stages
from .sums import in_blocks
from .tiles import Tiler
from .vectors import Vectorizer

_OVERSIZE = 4  # Times the elements of all the tensors.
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
    boxes = [*(i.box for i in program.inputs.values()), *(o.box for o in program.outputs)]
    most = max(_OVERSIZE * sum(map(estimates.points, boxes)), CACHED_ELEMENTS)
    costs: dict[str, float] = {}

    def stored() -> Stages:
        return stored_stages(
            program, estimates, lambda name: costs.get(name, THROUGH_CACHE), derived
        )

    stages = stored()
    for _ in range(_MOST_ATTEMPTS):
        schedule = _placed(_settled(program, stages, derived), estimates, machine)
        costs |= {
            name: math.inf if points > most else 2 * THROUGH_MEMORY
            for name, stage in schedule.program.stages.items()
            if name in program.stages and schedule.placements[name].host is None
            if (points := estimates.points(stage.box)) > CACHED_ELEMENTS
        }
        stages, before = stored(), stages
        if stages.keys() == before.keys():
            break
    return _finished(schedule, estimates)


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
    if update.pure:  # Those axes give it threads, so a few steps may stay in order.
        return estimates.points(update.loops) > _SERIAL_STEPS or any(i.data for i in update.place)
    return math.prod(map(estimates.most, update.loops)) > _SERIAL_STEPS


def _finished(schedule: Schedule, estimates: Estimates) -> Schedule:
    program, stages = schedule.program, {}
    for name, stage in stages_of(program).items():
        placement = schedule.placements[name]
        stage = stage.transform(lambda e: in_blocks(e, estimates, program.confined))
        if placement.width > 1 and program.confined:
            stage = _without_branches(stage, stage.axes[placement.axis])
        stage = _with_condition_in_range(stage, placement)
        if placement.width > 1:
            stage = with_borders_marked(stage, placement.axis, placement.width, estimates)
        stages[name] = stage
    return replace(schedule, program=with_stages(program, stages))


def _with_condition_in_range(stage: Stage, placement: Placement) -> Stage:
    """Halide tests an update's condition before it tests for the end of a loop that was split."""
    if not (update := stage.update) or not all(span.bounded for span in stage.box):
        return stage
    split = [stage.axes[d] for d in update.pure] + list(update.counters) * placement.atomic
    limited = {v: apply("min", v, stage.ranges[v].high) for v in split}
    where = every(substitute(c, limited) if c.data else c for c in conjuncts(update.where))
    return replace(stage, update=replace(update, where=simplify(where)))


def _without_branches(stage: Stage, variable: Expr) -> Stage:
    """A condition that differs along a vector chooses between values, and is not a jump."""

    def parted(where: Expr, term: Expr, combine: str) -> tuple[Expr, Expr]:
        varying = [c for c in conjuncts(where) if variable in c.variables and c.op != "guard"]
        term = select(every(varying), term, identity(combine, term.type))
        return every(c for c in conjuncts(where) if c not in varying), term

    def change(e: Expr) -> Expr:
        if e.op != "fold" or not (fold := Fold.of(e)).combine or fold.where is TRUE:
            return e
        where, term = parted(fold.where, fold.values[0], fold.combine)
        return replace(fold, values=(term,), where=where).results()[0].args[0]

    if (update := stage.update) and update.combine:
        where, term = parted(update.where, update.values[0], update.combine)
        stage = replace(stage, update=replace(update, values=(term,), where=where))
    return stage.transform(change)
