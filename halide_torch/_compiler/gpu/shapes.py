"""Chooses each phase's tile of registers, and its team."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import walk
from ..ir.folds import limited_by_data
from ..ir.program import put
from .costs import Shape, Workload
from .kernels import BLOCK, WARP, Phase
from .prefixes import Prefix

_TEAMS, _VECTORS, _TILES = (1, 4, 8, WARP, 128, BLOCK), (1, 4, 8), (1, 2, 4, 8, 16)
_WHOLE = 64  # An axis up to this long may lie in one thread.
_WORTH_MORE_CODE = 0.98


def label_of(shape: Shape) -> str:
    return f"{'x'.join(map(str, shape.tile[::-1]))} by {shape.team} threads, {shape.vector} wide"


def shaped(phase: Phase, shape: Shape) -> Phase:
    tile = dict(zip(phase.grid, shape.tile, strict=True))
    return replace(phase, tile=tile, team=shape.team, vector=shape.vector)


def block_of(shape: Shape) -> int:
    return shape.team if shape.team > WARP else BLOCK // 2


def priced_shapes(
    work: Workload,
    sizes: Estimates,
    price: Callable[[Shape], float],
    teams: tuple[int, ...] = _TEAMS,
) -> dict[Shape, float]:
    """Those that a search has tried, which changes one thing at a time from each team."""
    phase, prices = work.phase, dict[Shape, float]()
    nodes = list(walk(phase.writes))
    cases = {e.args[0] for e in nodes if e.op == "mux"}  # Each copy keeps one case.
    prefixes = [Prefix.of(e) for e in nodes if e.op == "prefix"]
    untiled = {variable for prefix in prefixes for variable in prefix.time.variables}
    limits = (limited_by_data(e.args[-1]) for e in nodes if e.op == "fold")
    untiled |= {variable for each in limits for others in each.values() for variable in others}
    is_atomic = any(e.op == "store" and e.detail for e in nodes)
    is_exact = all(sizes.most(span) < 2**31 for span in phase.grid.values())
    options: list[list[int]] = []
    for variable, span in phase.grid.items():
        known = sizes.known(span) or 0
        counts = {n for n in _TILES if n <= sizes.least(span) and (is_exact or n <= 4)} | {1}
        counts |= {known} if 0 < known <= _WHOLE else set()
        counts = {known} if variable in cases and 0 < known <= _TILES[-1] else counts
        if (
            not (options or work.folds or is_atomic)
            and teams is _TEAMS
            and known
            and known % 4 == 0
        ):
            counts = {n for n in counts if n % 4 == 0} or counts  # For the widest vectors.
        options.append([1] if variable in untiled else sorted(counts))

    def priced(shape: Shape) -> float:
        if shape not in prices:
            points = sum(n.bit_length() - 1 for n in (*shape.tile, shape.vector))
            prices[shape] = price(shape) / _WORTH_MORE_CODE ** (points / 4)
        return prices[shape]

    def neighbours(shape: Shape) -> Iterator[Shape]:
        yield shape
        for d, counts in enumerate(options):
            yield from (shape._replace(tile=put(shape.tile, d, count)) for count in counts)
        yield from (shape._replace(vector=v) for v in _VECTORS if shape.team > 1 and not prefixes)

    # A team has no barrier between the steps of an update that reads what it has written.
    shares = work.folds and not any(e.op == "current" for e in nodes)
    teams = (prefixes[0].team,) if prefixes else teams if shares else (1,)
    plain = [Shape(tuple(counts[0] for counts in options), team) for team in teams]
    starts = [
        min((s._replace(vector=v) for v in _VECTORS[: 1 + (s.team > 1)]), key=priced) for s in plain
    ]
    starts = [starts[0], *sorted(starts, key=priced)[:2]]
    # Vectors pay only together with a tile along another axis, which no one change would find.
    for d in [d for d, counts in enumerate(options) if _VECTORS[1] in counts][:1]:
        starts.append(starts[0]._replace(tile=put(starts[0].tile, d, _VECTORS[1])))
        options[d], others = [_VECTORS[1]], options[d]
        while (better := min(neighbours(starts[-1]), key=priced)) != starts[-1]:
            starts[-1] = better
        options[d] = others
    for shape in dict.fromkeys(starts):
        while (better := min(neighbours(shape), key=priced)) != shape:
            shape = better
    return prices
