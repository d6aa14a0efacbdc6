"""Keeps a gradient's work within a small multiple of its formula's, at any size."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from ..ir.estimates import Estimates
from ..ir.expr import is_float, walk
from ..ir.intervals import Span
from ..ir.normalize import inlined
from ..ir.program import Program, Stage
from ..ir.widths import Widths

_MULTIPLE = 16
_FEW_STEPS = 4096
_LARGEST, _LARGE, _LARGE_INT = 2**24, 2**20, 2**10

Steps = Sequence[Span]  # The loops of a nest.


class Budget:
    """Tries the sizes that a kernel expects, and then large ones for all that it does not know."""

    def __init__(self, program: Program, expected: Estimates, widths: Widths) -> None:
        self.expected, self.fits = expected, functools.partial(widths.fits, program=program)
        stages = program.every_stage()
        ends = (end for stage in stages for span in stage.ranges.values() for end in span)
        leaves = list(walk([*ends, *(e for stage in stages for e in stage.expressions())]))
        sizes = sorted({e.detail for e in leaves if e.op == "size"} - expected.bounded)
        ints = {e.detail for e in leaves if e.op == "scalar" and not is_float(e.type)}
        changes = [{a: _LARGEST} for a in sizes]
        changes += [{a: _LARGEST, b: _LARGE} for a, b in itertools.permutations(sizes, 2)]
        for name in sorted(ints - expected.bounded):
            changes.append(dict.fromkeys(sizes, _LARGE) | {name: _LARGE_INT})
        self._trials = [expected, *(Estimates({**expected.sizes, **each}) for each in changes)]

    def allows(self, steps: Steps, needed: Iterable[Steps]) -> bool:
        """Whether so many steps are few enough, beside those that cannot be avoided."""
        needed = list(needed)
        spans = [span for nest in needed for span in nest]
        return self.fits(steps) and all(
            sizes.points(steps) <= _MULTIPLE * sum(map(sizes.points, needed)) + _FEW_STEPS
            or any(map(sizes.is_empty, spans))
            for sizes in self._trials
        )


def without_sparse_stages(program: Program, budget: Budget) -> Program:
    """Inlines each stage that is read at a few places far apart, since its cotangent is dense."""
    while True:
        needed: dict[str, list[Steps]] = {name: [] for name in program.stages}
        for reader in program.every_stage():
            for name in {read.detail[0] for read in reader.loads()} & needed.keys():
                needed[name].append(_steps(reader))
        tensors = [source.box for source in program.inputs.values()]
        sparse = {
            name
            for name, stage in program.stages.items()
            if stage.is_pointwise and all(span.bounded for span in stage.box)
            if not (budget.fits(stage.box) and any({*stage.box} <= {*n} for n in needed[name]))
            if not budget.allows(stage.box, [*needed[name], *tensors])
        }
        if not sparse:
            return program
        program = inlined(program, lambda read: read.detail[0] in sparse)  # noqa: B023


def _steps(stage: Stage) -> Steps:
    return [*stage.box, *(stage.update.loops if stage.update else ())]
