"""A Schedule in words."""

import collections
import math

from ..cpu.footprints import PlacedFootprints
from ..cpu.placement import CpuPlacement, CpuSchedule
from ..gpu.placement import GpuPlacement, GpuSchedule
from ..ir.estimates import Estimates
from ..ir.expr import bits
from ..ir.folds import Fold, outermost_folds
from ..ir.program import Program, Stage
from ..ir.stages import stages_of

_REDUCTIONS = {"add": "sum", None: "running value"}


def explained(
    written: Program, schedule: CpuSchedule | GpuSchedule, sizes: Estimates, threads: int
) -> list[str]:
    """A line for each buffer, in torch's order of dimensions. `sizes` are a call's own."""
    program, placements = schedule.program, schedule.placements
    stages = stages_of(program)
    names, seen = {}, collections.Counter[str]()
    for name, stage in reversed(stages.items()):  # The outputs keep their own names.
        seen[stage.label] += 1
        names[name] = stage.label + f" ({seen[stage.label]})" * (seen[stage.label] > 1)
    on_the_cpu = {name: p for name, p in placements.items() if isinstance(p, CpuPlacement)}
    in_a_tile = PlacedFootprints(program, on_the_cpu, sizes).held() if on_the_cpu else {}

    lines, whole, tiles = [], 0.0, 0.0
    for name, stage in stages.items():
        placement, each = placements[name], sum(max(bits(v.type) // 8, 1) for v in stage.values)
        shape = [int(sizes.extent(span)) for span in reversed(stage.box)]
        if owner := placement.owner:
            place = f"computed for each tile of {names[owner]}; "
            if on_the_cpu:
                place += f"{_amount(in_a_tile[name] * each)} for each thread"
                tiles += in_a_tile[name] * each
            else:
                shape = shape[len(stages[owner].box) :]
                place += f"{_amount(math.prod(shape) * each)} in a block's shared memory"
        else:
            role = "stored whole" if name in program.stages else "a result"
            memory, loops = math.prod(shape) * each, _loops(stage, placement, shape)
            place = f"{role}, {_amount(memory)}; {loops}"
            whole += memory * (name in program.stages)
        lines.append(f"{names[name]} {shape}{_kind(stage)}: {place}")
    if inlined := sorted({stage.label for stage in written.stages.values()} - seen.keys()):
        lines.append(f"Computed where they are read, with no memory: {', '.join(inlined)}")
    total = f"Memory beside the inputs and results: at most {_amount(whole + tiles * threads)}"
    return [*lines, total + f", on {threads} threads" * (tiles > 0 and threads > 1)]


def _kind(stage: Stage) -> str:
    if stage.extern:
        return f", by {stage.extern.function}"
    if stage.update:
        return ", a scatter" if stage.update.combine else ", step by step"
    combines = {Fold.of(e).combine for e in outermost_folds(stage.values)}
    kinds = {_REDUCTIONS.get(c) or f"{str(c)[-3:]}imum" for c in combines}
    return "".join(f", with a {kind}" for kind in sorted(kinds))


def _loops(stage: Stage, placement: CpuPlacement | GpuPlacement, shape: list[int]) -> str:
    if stage.extern:
        return "in one call"
    if isinstance(placement, GpuPlacement):
        return _threads(stage, placement, shape)
    pairs = zip(reversed(placement.tile), shape, strict=True)
    tile = [min(size or extent, extent) for size, extent in pairs]
    tasks = "on one thread" if tile == shape else f"in parallel tiles of {tile}"
    dimension = len(shape) - 1 - placement.axis
    tasks += ", shared with other results" * bool(placement.shared)
    vectors = f", {placement.width} at a time along dimension {dimension}"
    return tasks + vectors * (placement.width > 1)


def _threads(stage: Stage, placement: GpuPlacement, shape: list[int]) -> str:
    if stage.update:
        rows = math.prod(shape[-1 - d] for d in stage.update.pure)
        return "a thread for each step, with atomics" if placement.atomic else f"{rows} threads"
    if placement.tile:
        return f"a block for each tile of {list(reversed(placement.tile))}"
    return f"a thread for each {placement.width} elements".replace(" 1 elements", " element")


def _amount(size: float) -> str:
    unit = min(int(math.log2(max(size, 1))) // 10, 3)
    return f"{size / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"
