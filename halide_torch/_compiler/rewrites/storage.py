"""Decides which stages get a buffer, and computes the others where they are read."""

import collections
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from ..ir.costs import CACHED_ELEMENTS, evaluations, size, total_work
from ..ir.estimates import Estimates
from ..ir.expr import Expr, apply, select, walk
from ..ir.folds import Fold, outermost_folds
from ..ir.program import Program, Stage, Values, identity, relinked
from ..ir.segments import tables_in_segments
from ..ir.simplify import constant_of, simplify, substitute
from ..ir.stages import Stages, stages_of
from ..ir.strides import stride
from .setting import Setting
from .sums import may_restate

_OVERSIZE, _RUNAWAY = 2, 1000  # Times the elements of all the tensors.
_SCALAR_READER = 4  # How much slower a reader is that cannot use vectors.
_WRITTEN_OUT, _MANY_TERMS = 4, 16  # Terms.
_LOOP_SIZE, _COPIED_FOR_EACH_UNIT, _MOST_COPIED = 60, 2, 1000  # Operations.


def stored_stages(
    program: Program, buffer_cost: Callable[[str], float], setting: Setting
) -> Stages:
    """`buffer_cost` is per element, and 0 insists on a buffer.

    Readers go first, so each choice knows how often it counts.
    """
    stages = {n: _with_folds(n, stage, setting.derived) for n, stage in stages_of(program).items()}
    readers: dict[str, set[str]] = collections.defaultdict(set)
    in_segments = tables_in_segments(program)
    for name in reversed(list(stages)):
        stage, heirs = stages[name], {name}
        reading = {reader: stages[reader] for reader in readers[name]}
        cost = buffer_cost(name)
        cost = math.inf if cost and name in in_segments else cost
        cost = math.inf if cost and not setting.widths().fits(stage.box, program) else cost
        if name in program.stages and _recomputes(name, stage, reading, cost, setting):
            stages |= {r: relinked(reader, {name: stage.values}) for r, reader in reading.items()}
            heirs = set(reading)
            del stages[name]
        for load in stage.loads():
            readers[load.detail[0]] |= heirs
    return stages


def dwarfs_the_tensors(stage: Stage, program: Program, estimates: Estimates) -> bool:
    """At any size that the kernel may be given, as a table of all pairs would."""

    def ratio(sizes: Estimates) -> float:
        return sizes.points(stage.box) / tensor_elements(program, sizes)

    large = estimates.points(stage.box) > CACHED_ELEMENTS and ratio(estimates) > _OVERSIZE
    return large or any(ratio(sizes) > _RUNAWAY for sizes in estimates.stretched(program))


def tensor_elements(program: Program, estimates: Estimates) -> float:
    boxes = [*(i.box for i in program.inputs.values()), *(o.box for o in program.outputs)]
    return sum(map(estimates.points, boxes))


def _with_folds(name: str, stage: Stage, derived: bool) -> Stage:
    if not (stage.update and stage.is_pointwise):
        return stage
    fold = Fold.of_stage(name, stage)
    counts = [constant_of(span.extent) or 0 for span in fold.loops.values()]
    if not (may_restate(fold, derived) and min(counts) > 0 and math.prod(counts) <= _WRITTEN_OUT):
        return replace(stage, values=fold.results(), update=None)
    assert fold.combine
    (total,), (term,) = fold.initial, fold.values
    term = select(fold.where, term, nothing := identity(fold.combine, term.type))
    for steps in itertools.product(*map(range, counts)):
        values = {c: span.low + i for (c, span), i in zip(fold.loops.items(), steps, strict=True)}
        value = substitute(term, values)
        total = value if total is nothing and derived else apply(fold.combine, total, value)
    return replace(stage, values=(simplify(total),), update=None)


def _recomputes(name: str, stage: Stage, readers: Stages, cost: float, setting: Setting) -> bool:
    if not (stage.is_map and cost) or any(reader.extern for reader in readers.values()):
        return False
    sites: list[tuple[Values, float]] = []
    uses, folds, estimates = 0.0, bool(outermost_folds(stage.values)), setting.estimates

    def is_read(e: Expr) -> bool:
        return e.op == "load" and e.detail[0] == name

    for reader in readers.values():
        counted = evaluations(reader, estimates, lambda e: folds and is_read(e))
        # A Tuple's components come from one computation.
        counts = {(e.args, count): count for e, count in counted if is_read(e)}
        for (index, _), count in counts.items():
            count /= _points_in_a_thread(reader, index) if setting.machine.gpu else 1
            uses += count * (_SCALAR_READER if _spoils_vectors(reader, index) else 1)
        sites += counts
    if folds and any(map(is_read, walk(e for index, _ in sites for e in index))):
        return False  # Its counters would be bound twice.
    if not all(span.bounded for span in stage.box):
        return True
    points = estimates.points(stage.box)
    scatters = any(reader.update and reader.update.combine for reader in readers.values())
    if folds and scatters and cost < math.inf:
        return False  # A GPU's atomic update cannot hold a loop.
    in_place = all(reader.is_map and reader.box == stage.box for reader in readers.values())
    in_place &= all(index == stage.axes for index, _ in sites)
    if not in_place and cost < math.inf and is_a_contraction(stage, estimates):
        return False  # Its tile of registers needs loops of its own.
    # Each copy takes time to compile, and copies of copies multiply.
    if (len(sites) - 1) * (size(stage) - 1 + _LOOP_SIZE * folds) > min(
        _COPIED_FOR_EACH_UNIT * cost, _MOST_COPIED
    ):
        return False
    if (
        cost < math.inf
        and size(stage) > _LOOP_SIZE
        and size(stage) + max(map(size, readers.values()), default=0) > _MOST_COPIED / 2
    ):
        return False
    each = total_work(stage, estimates) / points
    costs = {True: uses * each, False: points * (each + cost) + uses}
    return cost == math.inf or setting.choices.pick(f"{name} recomputed", costs)


def is_a_contraction(stage: Stage, estimates: Estimates) -> bool:
    """Whether it sums many products of reads, each of which serves a whole row or column."""
    long = {axis for axis in stage.axes if estimates.extent(stage.ranges[axis]) >= _WRITTEN_OUT}
    for fold in map(Fold.of, outermost_folds(_with_folds("", stage, False).values)):
        reads = (e for e in walk(fold.values) if e.op == "load" and e.variables & {*fold.loops})
        unused = {frozenset(long - read.variables) for read in reads}
        if len(unused) > 1 and all(unused) and estimates.points(fold.loops.values()) >= _MANY_TERMS:
            return True
    return False


def _points_in_a_thread(reader: Stage, index: Values) -> int:
    """A GPU's thread takes all of a short axis, and computes once what its points share."""
    used = frozenset().union(*(each.variables for each in index))
    pairs = zip(reader.axes, reader.box, strict=True)
    counts = (constant_of(span.extent) or 1 for axis, span in pairs if axis not in used)
    return math.prod(count for count in counts if 1 < count <= _WRITTEN_OUT)


def _spoils_vectors(reader: Stage, index: Values) -> bool:
    if reader.update and 0 not in reader.update.pure:
        return not (reader.update.combine and len(reader.update.pure) > 1)
    steps = (stride(i, variable) for i in index[:1] for variable in i.variables)
    return any(step not in (0, 1, -1) for step in steps)
