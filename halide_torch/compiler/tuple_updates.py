"""Works around Halide's miscompiling of a Tuple update whose elements read one another.

Halide looks for such reads so as to load every element before it stores any. It does not look
inside a call's arguments, and under strict_float all arithmetic is a call.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import halide as hl

from .math import as_expr

_read_element, _define = hl.FuncRef.__getitem__, hl.Func.__setitem__


def _labelled_read(reference: Any, index: int) -> Any:
    """An expression's text does not say which element it reads. The label simplifies away."""
    if not 0 <= index < len(reference):
        raise IndexError(f"element {index} of a Tuple of {len(reference)}")
    element = as_expr(_read_element(reference, index))
    return hl.select(hl.Expr(index) == index, element, element)


def _reads_another(func: Any, position: int, value: Any) -> bool:
    label = rf"select\((\d+) == \1, \(\w+\){re.escape(func.name())}\("
    return any(int(index) != position for index in re.findall(label, repr(as_expr(value))))


def _guarded_define(func: Any, place: Any, values: Any) -> None:
    elements = values if isinstance(values, tuple | list) and func.defined() else ()
    # Only where needed, since it also stops Halide from proving the update associative.
    if any(_reads_another(func, position, value) for position, value in enumerate(elements)):
        *others, last = map(as_expr, elements)
        always = hl.strict_float(hl.f32(0) < 1)
        for index in range(len(others)):  # A read in plain sight, which LLVM removes.
            last = hl.select(always, last, hl.cast(last.type(), func[place][index]))
        values = (*others, last)
    _define(func, place, values)


def _plain_tuple(*elements: Any) -> tuple[Any, ...]:
    """Stands in for hl.Tuple, whose elements cannot be read back."""
    whole = len(elements) == 1 and isinstance(elements[0], tuple | list | hl.FuncRef)
    return tuple(elements[0] if whole else elements)


@contextlib.contextmanager
def simultaneous_tuple_updates() -> Iterator[None]:
    with (
        mock.patch.object(hl.FuncRef, "__getitem__", _labelled_read),
        mock.patch.object(hl.Func, "__setitem__", _guarded_define),
        mock.patch.object(hl, "Tuple", _plain_tuple),
    ):
        yield
