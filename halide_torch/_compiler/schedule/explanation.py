"""A Schedule in words."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..cpu.footprints import PlacedFootprints
from ..cpu.placement import ON_SCALARS, CpuPlacement, CpuSchedule
from ..gpu.kernels import GpuSchedule, Kernel, Phase
from ..ir.estimates import Estimates
from ..ir.expr import bits
from ..ir.folds import Fold, outermost_folds
from ..ir.footprints import elements
from ..ir.intervals import first
from ..ir.program import Box, Program, Stage
from ..ir.routines import Allocate, Loop, steps_of
from ..ir.stages import stages_of

_REDUCTIONS = {"add": "sum", None: "running value"}


Account = tuple[list[str], float]  # Lines, and the most bytes that it holds at once.


def with_total(account: Account, threads: int) -> list[str]:
    lines, memory = account
    total = f"Memory beside the inputs and results: at most {_amount(memory)}"
    return [*lines, total + f", on {threads} threads" * (memory > 0 and threads > 1)]


def of_routine(
    routine: Sequence[Any],
    step: Callable[[Any, int], Account],
    uses: Callable[[Sequence[Any]], set[str]],
    sizes: Estimates,
    threads: int,
) -> Account:
    """`step` explains what is neither a loop nor an allocation, on so many threads."""
    lines, held, peak = [], dict[str, float](), 0.0
    for position, each in enumerate(routine):
        if isinstance(each, Allocate):
            held[each.name] = _bytes(each.buffer.box, each.buffer.type, sizes)
            continue
        if isinstance(each, Loop):
            count = int(sizes.extent(first(each.count)))
            inner, memory = of_routine(
                each.body, step, uses, sizes, 1 if each.parallel else threads
            )
            order, memory = (
                ("in parallel", memory * min(threads, count))
                if each.parallel
                else ("in order", memory)
            )
            lines += [f"{count} turns, {order}:", *(f"  {line}" for line in inner)]
        else:
            inner, memory = step(each, threads)
            lines += inner
        peak, later = max(peak, sum(held.values()) + memory), uses(routine[position + 1 :])
        held = {name: size for name, size in held.items() if name in later}
    return lines, peak


def of_gpu_schedule(schedule: GpuSchedule, sizes: Estimates) -> Account:
    def uses(routine: Sequence[Any]) -> set[str]:
        return {schedule.buffers[key].name for kernel in steps_of(routine) for key in kernel.keys()}  # noqa: SIM118

    def of_kernel(kernel: Kernel, _: int) -> Account:
        phases = of_routine(
            kernel.body, lambda phase, _: ([_threads(phase, sizes)], 0), lambda _: set(), sizes, 1
        )[0]
        if kernel.blocks is None:
            return phases, 0
        buffers = (schedule.buffers[key] for key in kernel.keys())  # noqa: SIM118
        shared = sum(_bytes(b.box, b.type, sizes) for b in buffers if b.role == "shared")
        blocks = int(sizes.points(map(first, kernel.blocks.values())))
        return [
            f"{blocks} blocks, each with {_amount(shared)} of shared memory:",
            *(f"  {line}" for line in phases),
        ], 0

    return of_routine(schedule.routine, of_kernel, uses, sizes, 1)


def of_cpu_schedule(
    written: Program, schedule: CpuSchedule, sizes: Estimates, threads: int
) -> Account:
    """A line for each buffer, in torch's order of dimensions. `sizes` are a call's own."""
    program, placements = schedule.program, schedule.placements
    stages = stages_of(program)
    names, seen = {}, collections.Counter[str]()
    for name, stage in reversed(stages.items()):  # The outputs keep their own names.
        seen[stage.label] += 1
        names[name] = stage.label + f" ({seen[stage.label]})" * (seen[stage.label] > 1)
    held = PlacedFootprints(program, placements, sizes).held()
    in_a_tile = {name: elements(region) for name, region in held.items()}

    lines, whole, tiles = [], 0.0, 0.0
    for name, stage in stages.items():
        placement, each = placements[name], sum(max(bits(v.type) // 8, 1) for v in stage.values)
        shape = [int(sizes.extent(span)) for span in reversed(stage.box)]
        if owner := placement.owner:
            place = f"computed for each tile of {names[owner]}; "
            place += f"{_amount(in_a_tile[name] * each)} for each thread"
            tiles += in_a_tile[name] * each
        else:
            role = "stored whole" if name in program.stages else "a result"
            memory, loops = math.prod(shape) * each, _loops(stage, placement, shape)
            place = f"{role}, {_amount(memory)}; {loops}"
            whole += memory * (name in program.stages)
        lines.append(f"{names[name]} {shape}{_kind(stage)}: {place}")
    if inlined := sorted({stage.label for stage in written.stages.values()} - seen.keys()):
        lines.append(f"Computed where they are read, with no memory: {', '.join(inlined)}")
    return lines, whole + tiles * threads


def _kind(stage: Stage) -> str:
    if stage.extern:
        return f", by {stage.extern.function}"
    if stage.update:
        return ", a scatter" if stage.update.combine else ", step by step"
    combines = {Fold.of(e).combine for e in outermost_folds(stage.values)}
    kinds = {_REDUCTIONS.get(c) or f"{str(c)[-3:]}imum" for c in combines}
    return "".join(f", with a {kind}" for kind in sorted(kinds))


def _loops(stage: Stage, placement: CpuPlacement, shape: list[int]) -> str:
    if stage.extern or placement == ON_SCALARS:
        return "in one call" if stage.extern else "on one thread"
    pairs = zip(reversed(placement.tile), shape, strict=True)
    tile = [min(size or extent, extent) for size, extent in pairs]
    tasks = "on one thread" if tile == shape else f"in parallel tiles of {tile}"
    dimension = len(shape) - 1 - placement.axis
    tasks += ", shared with other results" * bool(placement.shared)
    vectors = f", {placement.width} at a time along dimension {dimension}"
    return tasks + vectors * (placement.width > 1)


def _threads(phase: Phase, sizes: Estimates) -> str:
    shape = [int(sizes.extent(span)) for span in phase.grid.values()][::-1]
    tile = [phase.tile.get(variable, 1) for variable in phase.grid][::-1]
    team = "a thread" if phase.team == 1 else f"{phase.team} threads"
    share = f"tile of {tile}" if max(tile, default=1) > 1 else "point"
    text = f"{phase.label} {shape}: {team} for each {share}"
    text += ", with a scan" * bool(phase.accesses("prefix"))
    return text + ", with atomics" * any(store.detail for store in phase.accesses("store"))


def _bytes(box: Box, type_: str, sizes: Estimates) -> float:
    return sizes.points(box) * max(bits(type_) // 8, 1)


def _amount(size: float) -> str:
    unit = min(int(math.log2(max(size, 1))) // 10, 3)
    return f"{size / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"
