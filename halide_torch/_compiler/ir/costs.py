"""A rough count of work. The unit is one addition for one element."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from .estimates import Estimates
from .expr import Expr, bits, is_float, walk
from .folds import Fold
from .program import Stage

THROUGH_CACHE, THROUGH_MEMORY = 4.0, 30.0  # To write an element, or to read it.
CACHED_ELEMENTS = 1 << 17
_LEVELS = {1 << 12: 1.0, CACHED_ELEMENTS: 3.0, 1 << 19: 6.0, 1 << 22: THROUGH_MEMORY}

_FREE = ("const", "var", "size", "scalar", "loop", "result", "state", "likely", "promise", "detach")
_LIBRARY_CALLS = "tan asin acos atan atan2 sinh cosh asinh acosh atanh"
_SATURATION = 6
_POWERS = {2: 1, 3: 2, 0.5: 14, -1: 14, -2: 15, -0.5: 28}  # These need no logarithm.
_WORK = {
    **dict.fromkeys(("scale", "meet", "torch_max", "torch_min", "lerp", "clamp"), 3),
    **dict.fromkeys(("div", "mod", "sqrt"), 14),
    **dict.fromkeys(("exp", "log", "fast_exp", "fast_log", "fast_sin", "fast_cos", "erf"), 20),
    **dict.fromkeys(("torch_exp", "torch_log", "sigmoid", "pow"), 30),
    **{"log1p": 50, "expm1": 70, "tanh": 50, "sin": 100, "cos": 100},
    **dict.fromkeys(_LIBRARY_CALLS.split(), 200),
}


def is_a_simple_power(e: Expr) -> bool:
    return e.op == "pow" and e.args[1].op == "const" and e.args[1].detail in _POWERS


def work(e: Expr) -> float:
    if e.op in _FREE or not (e.data or (e.variables and e.type not in ("int32", "bool"))):
        return 0  # Indices are nearly free: most are the same for a whole vector.
    if e.op == "div" and e.args[1].op == "const" and math.frexp(e.args[1].detail)[0] == 0.5:
        return 1
    if is_a_simple_power(e):
        return _POWERS[e.args[1].detail]
    if e.op == "cast" and is_float(e.args[0].type) and not is_float(e.type):
        return _SATURATION
    return _WORK.get(e.op, 1)


def size(stage: Stage) -> int:
    """The operations in its code, which the time to compile it follows."""
    return sum(map(bool, map(work, walk(stage.expressions()))))


def steps(stage: Stage, estimates: Estimates) -> float:
    """How often its update runs."""
    update = stage.update
    assert update
    return estimates.points((*update.loops, *(stage.box[d] for d in update.pure)))


def evaluations(
    stage: Stage, estimates: Estimates, is_loop: Callable[[Expr], bool] = lambda _: False
) -> Iterator[tuple[Expr, float]]:
    """Each subexpression, with how often it is computed."""
    roots = (*stage.values, *(stage.extern.arguments if stage.extern else ()))
    yield from visits(roots, estimates.points(stage.box), estimates, is_loop)
    if update := stage.update:
        roots = (*update.place, update.where, *update.assigned())
        loops = dict(zip(update.counters, update.loops, strict=True))
        for e, count in visits(roots, steps(stage, estimates), estimates, is_loop):
            if update.combine and e.op != "fold" and not is_loop(e):
                idle = itertools.takewhile(lambda counter: counter not in e.variables, loops)  # noqa: B023
                count /= estimates.points(loops[counter] for counter in idle)
            yield e, count


def visits(
    roots: Iterable[Expr],
    count: float,
    estimates: Estimates,
    is_loop: Callable[[Expr], bool] = lambda _: False,
    around: Sequence[Fold] = (),
) -> Iterator[tuple[Expr, float]]:
    """`is_loop` names the reads that a fold may take the place of."""
    for e in walk(roots, lambda e: () if e.op == "fold" else e.args):
        # LLVM moves what does not change out of a loop, unless it is a loop itself.
        inside = list(around)
        while (
            inside
            and e.variables.isdisjoint(inside[-1].loops)
            and e.op != "fold"
            and not is_loop(e)
        ):
            inside.pop()
        yield e, count * math.prod(estimates.points(fold.loops.values()) for fold in inside)
        if e.op == "fold":
            fold = Fold.of(e)
            yield from visits(fold.initial, count, estimates, is_loop, around)
            yield from visits(
                (*fold.assigned(), fold.where), count, estimates, is_loop, (*around, fold)
            )


def total_work(stage: Stage, estimates: Estimates) -> float:
    return math.fsum(work(e) * count for e, count in evaluations(stage, estimates))


def transfer(elements: float) -> float:
    """For each element of a buffer of this size, which decides the cache that it lies in."""
    for (small, low), (large, high) in itertools.pairwise(_LEVELS.items()):
        if elements <= large:
            return low * math.pow(high / low, math.log(max(elements / small, 1), large / small))
    return THROUGH_MEMORY


def words(stage: Stage) -> float:
    """The size of a point, in float32 elements."""
    return sum(max(bits(value.type), 8) for value in stage.values) / 32
