"""Decides which stages get a buffer, and computes the others where they are read."""

import collections
from collections.abc import Callable
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, walk
from ..ir.folds import Fold, outermost_folds
from ..ir.program import Program, Stage, relinked
from .costs import evaluations, total_work
from .plan import Stages, stages_of

_SCALAR_READER = 4  # How much slower a reader is that cannot use vectors.


def stored_stages(
    program: Program, estimates: Estimates, buffer_cost: Callable[[str], float]
) -> Stages:
    """`buffer_cost` is per element. Readers go first, so each choice knows how often it counts."""
    stages = {name: _with_folds(name, stage) for name, stage in stages_of(program).items()}
    readers: dict[str, set[str]] = collections.defaultdict(set)
    for name in reversed(list(stages)):
        stage, heirs = stages[name], {name}
        reading = {reader: stages[reader] for reader in readers[name]}
        if name in program.stages and _recomputes(name, stage, reading, estimates, buffer_cost):
            stages |= {r: relinked(reader, {name: stage.values}) for r, reader in reading.items()}
            heirs = set(reading)
            del stages[name]
        for load in stage.loads():
            readers[load.detail[0]] |= heirs
    return stages


def _with_folds(name: str, stage: Stage) -> Stage:
    if not (stage.update and stage.is_pointwise):
        return stage
    return replace(stage, values=Fold.of_stage(name, stage).results(), update=None)


def _recomputes(
    name: str,
    stage: Stage,
    readers: Stages,
    estimates: Estimates,
    buffer_cost: Callable[[str], float],
) -> bool:
    if not stage.is_map or any(reader.extern for reader in readers.values()):
        return False
    uses, sites, folds = 0.0, [], bool(outermost_folds(stage))

    def is_read(e: Expr) -> bool:
        return e.op == "load" and e.detail[0] == name

    for reader in readers.values():
        weight = _SCALAR_READER if reader.update and 0 not in reader.update.pure else 1
        counted = evaluations(reader, estimates, lambda e: folds and is_read(e))
        # A Tuple's components come from one computation.
        counts = {(e.args, count): count for e, count in counted if is_read(e)}
        uses, sites = uses + weight * sum(counts.values()), [*sites, *counts]
    if folds and any(map(is_read, walk(e for index, _ in sites for e in index))):
        return False  # Its counters would be bound twice.
    if not all(span.bounded for span in stage.box):
        return True
    points = estimates.points(stage.box)
    each = total_work(stage, estimates) / points
    return uses * each <= points * (each + buffer_cost(name)) + uses
