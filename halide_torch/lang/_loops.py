"""Finds the loops of a generator expression, whose body runs once for all their steps."""

import contextlib
import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ._arrays import Array, Value
from ._evaluator import Loop, current

_CURE = (
    "lang.range goes straight into the generator expression of a reduction, as in "
    "lang.sum(a[i] for i in lang.range(N)); lang.scan is for steps that depend on earlier ones, "
    "and Python's range for a constant count."
)


class Range:
    def __init__(self, start: Value, stop: Value) -> None:
        self._bounds = start, stop

    def __iter__(self) -> Iterator[Value]:
        caller = sys._getframe(1)
        # zip and enumerate would pair the one index with their first item alone.
        if "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]:
            raise TypeError(f"a Python function cannot go through lang.range. {_CURE}")
        return self._once()

    def _once(self) -> Iterator[Value]:
        evaluator = current()
        evaluator.loops.append(loop := evaluator.loop(*self._bounds))
        loop.frame = sys._getframe(1)
        yield loop.index
        if not loop.reduced or evaluator.loops.pop() is not loop:
            raise TypeError(
                f"a for statement, a list or a built-in such as sum cannot take lang.range. {_CURE}"
            )


@contextlib.contextmanager
def opened(bounds: Iterable[tuple[Value, Value]]) -> Iterator[list[Loop]]:
    evaluator = current()
    depth = len(evaluator.loops)
    for start, stop in bounds:
        evaluator.loops.append(evaluator.loop(start, stop))
    loops = evaluator.loops[depth:]
    yield loops
    if evaluator.loops[depth:] != loops:
        raise TypeError(f"a loop over lang.range was left early. {_CURE}")
    del evaluator.loops[depth:]


def filled(name: str, shape: Sequence[Value], element: Callable[..., Value]) -> Any:
    evaluator = current()
    with opened((0, size) for size in shape) as loops:
        value = evaluator.value(element(*(loop.index for loop in loops)))
        array = Array(name, shape, evaluator.stored(loops, value))
    return array if shape else array[()]


def loops_of(caller: str, terms: Any) -> Iterator[tuple[list[Loop], Any]]:
    """Each term, while its loops are open. A Python `for` clause makes several."""
    evaluator = current()
    if isinstance(terms, Array) and terms.ndim == 1:
        elements = terms
        terms = (elements[i] for i in Range(0, elements.shape[0]))
    if isinstance(terms, Array) or not isinstance(terms, Iterable):
        raise TypeError(f"{caller} takes a generator expression: (a[i] for i in lang.range(N))")
    depth = len(evaluator.loops)
    for term in terms:
        loops = evaluator.loops[depth:]
        if not all(_belongs_to(loop, terms) for loop in loops):
            raise TypeError(
                f"{caller} needs the generator expression that holds lang.range itself: no "
                f"generator function, no := and nothing wrapped around it. {_CURE}"
            )
        for loop in loops:
            loop.reduced = True
        yield loops, term
    if len(evaluator.loops) != depth:
        raise TypeError(f"a loop over lang.range was left early. {_CURE}")


def _belongs_to(loop: Loop, terms: Any) -> bool:
    """Anything else could carry a variable from one step to the next."""
    if not inspect.isgenerator(terms) or loop.frame is not terms.gi_frame:
        return False
    code = terms.gi_code
    stores = (i for i in dis.get_instructions(code) if i.opname in ("STORE_DEREF", "STORE_GLOBAL"))
    return code.co_name == "<genexpr>" and all(i.argval in code.co_cellvars for i in stores)


@contextlib.contextmanager
def single_loop_nest(caller: str, terms: Any) -> Iterator[tuple[list[Loop], Value]]:
    """Open loops, and one term. The steps of Python's `for` clauses become the innermost loop."""
    evaluator = current()
    found = [(loops, evaluator.value(term)) for loops, term in loops_of(caller, terms)]
    if not found:
        raise ValueError(f"{caller}: expected at least one term")
    loops, values = found[0][0], [value for _, value in found]
    if any(others != loops for others, _ in found):
        raise TypeError(f"{caller}: put the clauses over lang.range before those over Python's own")
    evaluator.loops += loops
    with opened([(0, len(values))] if len(values) > 1 or not loops else []) as inner:
        yield [*loops, *inner], evaluator.chosen(inner[0].index, values) if inner else values[0]
    del evaluator.loops[len(evaluator.loops) - len(loops) :]
