"""How a thread goes through a fold's steps. The costs and the lowering both follow this."""

import collections
import functools
import math
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import Expr, walk
from ..ir.folds import Fold, limited_by_data
from ..ir.simplify import constant_of
from ..ir.strides import stride
from .kernels import EACH, IN_ORDER, SPREAD

_MOST_STEPS, _MOST_NODES = 16, 1500  # That are written out.
_MOST_HELD = 32  # The steps of a shared fold that a thread has in its registers.
_SHORT_VECTOR = 4


class Route(NamedTuple):
    shared: tuple[Expr, ...]  # The counters whose steps a team divides, the densest first.
    turns: int | None  # In which it takes those, if they are written out.
    together: dict[Expr, int]  # So many consecutive steps of these counters are written out.


class Summary(NamedTuple):
    order: tuple[Expr, ...]  # Its counters, the densest first.
    is_dense: bool  # Whether the first moves along memory, in what the fold reads most of.
    nodes: int
    has_loops: bool
    has_scans: bool
    column: Expr | None  # The counter that is a scan's time.


@functools.lru_cache(1 << 12)
def summary(e: Expr) -> Summary:
    fold = Fold.of(e)

    def inside(part: Expr) -> bool:
        return not part.variables.isdisjoint(fold.loops)

    parts = [
        p
        for p in walk(
            (*fold.values, fold.where), lambda p: p.args if inside(p) or p.op == "fold" else ()
        )
        if p.variables
    ]
    votes = collections.Counter[Expr]()
    for access in (p for p in parts if p.op in ("load", "place") and p.args):
        index = next((i for i in access.args if i.variables), access.args[0])
        for variable in index.variables:
            votes[variable] += 4 ** len(access.variables) * (stride(index, variable) in (1, -1))
    inner = (Fold.of(p).loops.values() for p in parts if p.op == "fold" and inside(p))
    counts = (math.prod(constant_of(span.extent) or math.inf for span in each) for each in inner)
    times = {v for p in parts if p.op == "prefix" for v in p.args[0].variables}
    return Summary(
        tuple(sorted(fold.loops, key=lambda counter: -votes[counter])),
        any(votes[counter] == max(votes.values(), default=1) > 0 for counter in fold.loops),
        len(parts),
        any(count > _MOST_STEPS for count in counts),
        any(p.op in ("prefix", "scan") and inside(p) for p in parts),
        next((counter for counter in fold.loops if counter in times), None),
    )


def route(e: Expr, team: int, vector: int, estimates: Estimates) -> Route:
    """`team` is 1 where the fold differs from one thread of a team to the next."""
    fold, facts = Fold.of(e), summary(e)
    counts = {c: constant_of(span.extent) or math.inf for c, span in fold.loops.items()}
    if facts.column:
        count = int(counts[facts.column])
        shared = (facts.column,) * (team > 1)
        return Route(shared, 1 if shared else None, {facts.column: count // team})
    counts |= {c: math.inf for c in limited_by_data(fold.where) if c in counts}
    regroups = fold.combine not in (None, EACH, IN_ORDER) and not fold.ordered
    enough = fold.combine == SPREAD or 2 * estimates.points(fold.loops.values()) > team
    if team > 1 and regroups and enough and not facts.has_scans:
        return _shared(fold, facts, counts, team, vector, estimates)
    together: dict[Expr, int] = {}
    if fold.combine == IN_ORDER or facts.has_scans:
        return Route((), None, together)
    room = min(_MOST_STEPS, _MOST_NODES / max(facts.nodes, 1))
    for counter in facts.order if regroups else fold.loops:
        # Stores that share inner loops gain from being written out, and sums of such loops do not.
        if 0 < counts[counter] <= room and not (facts.has_loops and fold.combine != SPREAD):
            together[counter] = int(counts[counter])
            room /= counts[counter]
        elif not regroups:
            break
    first = facts.order[0] if regroups else next(iter(fold.loops))
    is_alone = not together and facts.is_dense and first is facts.order[0]
    if is_alone and room >= _SHORT_VECTOR and counts[first] % _SHORT_VECTOR == 0:
        together[first] = _SHORT_VECTOR
    return Route((), None, together)


def _shared(
    fold: Fold, facts: Summary, counts: dict[Expr, float], team: int, vector: int, sizes: Estimates
) -> Route:
    order = list(facts.order)
    if counts[order[0]] < team and not all(map(math.isfinite, counts.values())):
        order.sort(key=lambda counter: -sizes.extent(fold.loops[counter]))
    vector = math.gcd(vector, int(counts[order[0]])) if math.isfinite(counts[order[0]]) else 1
    shared, steps = [order[0]], counts[order[0]]
    for counter in order[1:]:
        if steps < 4 * team * vector and math.isfinite(counts[counter]):
            shared.append(counter)
            steps *= counts[counter]
    turns = math.ceil(steps / (team * vector)) if math.isfinite(steps) else math.inf
    is_held = 0 < turns * vector <= _MOST_HELD and (
        turns == 1 or turns * vector * facts.nodes <= 4 * _MOST_NODES
    )
    return Route(tuple(shared), int(turns) if is_held else None, {order[0]: vector})
