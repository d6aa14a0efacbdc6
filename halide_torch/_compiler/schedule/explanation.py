"""A Schedule in words."""

import collections
import math

from ..ir.estimates import Estimates
from ..ir.expr import bits
from ..ir.folds import Fold, outermost_folds
from ..ir.program import Program, Stage
from .footprints import Footprints
from .plan import Placement, Schedule, stages_of

_REDUCTIONS = {"add": "sum", None: "running value"}


def explained(written: Program, schedule: Schedule, sizes: Estimates, on_gpu: bool) -> list[str]:
    """A line for each buffer, in torch's order of dimensions. `sizes` are a call's own."""
    program, placements = schedule.program, schedule.placements
    stages = stages_of(program)
    names, seen = {}, collections.Counter[str]()
    for name, stage in reversed(stages.items()):  # The outputs keep their own names.
        seen[stage.label] += 1
        names[name] = stage.label + f" ({seen[stage.label]})" * (seen[stage.label] > 1)
    in_a_tile = Footprints(program, placements, sizes).held()

    lines, whole = [], 0.0
    for name, stage in stages.items():
        placement, each = placements[name], sum(max(bits(v.type) // 8, 1) for v in stage.values)
        shape = [int(sizes.extent(span)) for span in reversed(stage.box)]
        if placement.host:
            held = _amount(in_a_tile[name] * each)
            place = f"computed for each tile of {names[placement.host]}; {held} "
            place += "in a block's shared memory" if on_gpu else "for each thread"
            shape = shape[len(stages[placement.host].box) * on_gpu :]
        else:
            role = "stored whole" if name in program.stages else "a result"
            memory, loops = math.prod(shape) * each, _loops(stage, placement, shape, on_gpu)
            place = f"{role}, {_amount(memory)}; {loops}"
            whole += memory * (name in program.stages)
        lines.append(f"{names[name]} {shape}{_kind(stage)}: {place}")
    if inlined := sorted({stage.label for stage in written.stages.values()} - seen.keys()):
        lines.append(f"Computed where they are read, with no memory: {', '.join(inlined)}")
    return [
        *lines,
        f"Memory beside the inputs and results: at most {_amount(whole)}, and the tiles",
    ]


def _kind(stage: Stage) -> str:
    if stage.extern:
        return f", by {stage.extern.function}"
    if stage.update:
        return ", a scatter" if stage.update.combine else ", step by step"
    combines = {Fold.of(e).combine for e in outermost_folds(stage.values)}
    kinds = {_REDUCTIONS.get(c) or f"{str(c)[-3:]}imum" for c in combines}
    return "".join(f", with a {kind}" for kind in sorted(kinds))


def _loops(stage: Stage, placement: Placement, shape: list[int], on_gpu: bool) -> str:
    if stage.extern:
        return "in one call"
    if on_gpu and stage.update:
        rows = math.prod(shape[-1 - d] for d in stage.update.pure)
        return "a thread for each step, with atomics" if placement.atomic else f"{rows} threads"
    if on_gpu and placement.tile:
        return f"a block for each tile of {list(reversed(placement.tile))}"
    if on_gpu:
        return f"a thread for each {placement.width} elements".replace(" 1 elements", " element")
    pairs = zip(reversed(placement.tile), shape, strict=True)
    tile = [min(size or extent, extent) for size, extent in pairs]
    tasks = "on one thread" if tile == shape else f"in parallel tiles of {tile}"
    dimension = len(shape) - 1 - placement.axis
    tasks += ", shared with other results" * bool(placement.shared)
    return tasks + f", {placement.width} at a time along dimension {dimension}" * (
        placement.width > 1
    )


def _amount(size: float) -> str:
    unit = min(int(math.log2(max(size, 1))) // 10, 3)
    return f"{size / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"
