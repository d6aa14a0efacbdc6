"""Loops and arrays for an operator that is written as a function.

Such a function means what it computes as plain Python, where each value is a 0-d tensor.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ._arrays import Array, Value, as_shape, as_tuple
from ._evaluator import Reduction, current
from ._loops import Range, filled, loops_of, single_loop_nest

__all__ = ["Array", "Value", "amax", "amin", "argmax", "argmin", "array", "logsumexp", "pad"]
__all__ += ["prod", "rand", "range", "scan", "scatter", "sum", "topk"]

_PADDING_MODES = ("constant", "reflect", "replicate", "circular")
_LARGEST_K = 64  # Each step of topk passes over all that it keeps.


def array(shape: Any, element: Callable[..., Value]) -> Any:
    """An array of `element(*indices)`. Whether it is stored is the scheduler's choice."""
    return filled("lang.array", as_shape("lang.array", shape), element)


def range(start: Value, stop: Value = None) -> Iterable[Value]:
    """An index, for the generator expression that a reduction or `scatter` takes."""
    return Range(0, start) if stop is None else Range(start, stop)


def sum(terms: Iterable[Value]) -> Value:
    """Over all the `for` clauses of a generator expression, as the other reductions are."""
    return _totalled("sum", terms, operator.add, 0)


def prod(terms: Iterable[Value]) -> Value:
    return _totalled("prod", terms, operator.mul, 1)


def amax(terms: Iterable[Value]) -> Value:
    """NaN wins, and ties share the gradient."""
    return _reduced("amax", terms)


def amin(terms: Iterable[Value]) -> Value:
    """NaN wins, and ties share the gradient."""
    return _reduced("amin", terms)


def logsumexp(terms: Iterable[Value]) -> Value:
    return _reduced("logsumexp", terms)


def argmax(terms: Iterable[Value]) -> Value:
    """How many terms come before the first largest."""
    return _best("argmax", terms, 1, largest=True)[1][0]


def argmin(terms: Iterable[Value]) -> Value:
    """How many terms come before the first smallest."""
    return _best("argmin", terms, 1, largest=False)[1][0]


def topk(terms: Iterable[Value], k: int, largest: bool = True) -> tuple[Array, Array]:
    """The best `k` terms in order, and their positions. The first of a tie wins."""
    if not isinstance(k, int):
        raise TypeError("lang.topk: k must be a Python int; make its parameter keyword-only")
    if not 1 <= k <= _LARGEST_K:
        raise ValueError(f"lang.topk: k must be from 1 to {_LARGEST_K}, got {k}")
    return _best("topk", terms, k, largest)


def scatter(shape: Any, entries: Iterable[tuple[Any, Value]]) -> Any:
    """Sums a generator expression of `(index, value)` into an array of zeros."""
    evaluator, sizes, parts = current(), as_shape("lang.scatter", shape), []
    for loops, entry in loops_of("lang.scatter", entries):
        if not (isinstance(entry, tuple) and len(entry) == 2):
            raise TypeError("lang.scatter: each entry must be a pair (index, value)")
        if len(index := as_tuple(entry[0])) != len(sizes):
            raise IndexError(f"lang.scatter: expected {len(sizes)} indices, got {len(index)}")
        parts.append(evaluator.scattered(sizes, loops, index, evaluator.value(entry[1])))
    zero = 0 if parts else 0.0
    return filled("lang.scatter", sizes, lambda *i: builtins.sum((part(i) for part in parts), zero))


def scan(
    step: Callable[[Any, Value], tuple[Any, Any]], initial: Any, length: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `state, output = step(state, t)` for each t below `length`.

    Returns the last state, and the outputs along a new first axis. A state or an output is a value,
    an array or a tuple of those; an output may be None.
    """
    (steps,) = as_shape("lang.scan", length)
    state, outline = _leaves(initial), None

    def flat_step(leaves: list[Array], t: Value) -> tuple[list[Array], list[Array]]:
        nonlocal outline
        result = step(_rebuilt(initial, iter(leaves)), t)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("lang.scan: the step must return a pair (state, output)")
        after, outline = _leaves(result[0]), result[1]
        if [leaf.ndim for leaf in after] != [leaf.ndim for leaf in state]:
            raise TypeError("lang.scan: the step must return a state that is like the initial one")
        for new, old in zip(after, state, strict=True):
            current().check_shape("the state of lang.scan", new.shape, old.shape)
        return after, _leaves(outline)

    last, outputs = current().scan(flat_step, state, steps, reverse)
    return _rebuilt(initial, iter(last)), _rebuilt(outline, iter(outputs))


def pad(array: Array, mode: str = "constant", value: Value = 0.0) -> Array:
    """The same array, readable at any index. The modes are those of `torch.nn.functional.pad`."""
    if not isinstance(array, Array):
        raise TypeError(f"lang.pad: expected an array, got {type(array).__name__}")
    if mode not in _PADDING_MODES:
        raise ValueError(f"lang.pad: mode must be one of {_PADDING_MODES}, got {mode!r}")
    evaluator = current()

    def read(index: tuple[Value, ...]) -> Value:
        pairs = list(zip(map(evaluator.value, index), array.shape, strict=True))
        found = array[tuple(evaluator.folded(i, size, mode) for i, size in pairs)]
        if mode != "constant":
            return found
        inside = functools.reduce(operator.and_, ((i >= 0) & (i < size) for i, size in pairs))
        return found.where(inside, evaluator.like(value, found))

    return Array(array.name, array.shape, read, array.axes, bounded=False)


def rand() -> Value:
    """Uniform in [0, 1), from torch's generator. It differs at each point, and on each call."""
    return current().rand()


def _totalled(
    kind: Reduction, terms: Iterable[Value], combine: Callable[[Value, Value], Value], empty: int
) -> Value:
    evaluator = current()
    parts = [
        evaluator.reduced(kind, loops, evaluator.value(term))
        for loops, term in loops_of(f"lang.{kind}", terms)
    ]
    return functools.reduce(combine, parts) if parts else evaluator.value(float(empty))


def _reduced(kind: Reduction, terms: Iterable[Value]) -> Value:
    with single_loop_nest(f"lang.{kind}", terms) as (loops, term):
        return current().reduced(kind, loops, term)


def _best(name: str, terms: Iterable[Value], k: int, largest: bool) -> tuple[Array, Array]:
    with single_loop_nest(f"lang.{name}", terms) as (loops, term):
        values, places = current().best(f"lang.{name}", loops, term, k, largest)
    return _listed(values), _listed(places)


def _listed(values: list[Value]) -> Array:
    return Array("lang.topk", (len(values),), lambda index: current().chosen(index[0], values))


def _leaves(tree: Any) -> list[Array]:
    """A value becomes an array of no dimensions."""
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _leaves(branch)]
    if tree is None or isinstance(tree, Array):
        return [] if tree is None else [tree]
    value = current().value(tree)
    return [Array("lang.scan", (), lambda _: value)]


def _rebuilt(like: Any, leaves: Any) -> Any:
    if isinstance(like, tuple | list):
        return tuple(_rebuilt(branch, leaves) for branch in like)
    return None if like is None else next(leaves)[()]
