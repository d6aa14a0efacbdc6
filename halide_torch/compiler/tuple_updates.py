"""Works around Halide's miscompiling of a Tuple update whose elements read one another.

Halide looks for such reads so as to load every element before it stores any. It does not look
inside a call's arguments, and under strict_float all arithmetic is a call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import halide as hl

from .math import as_expr

_define = hl.Func.__setitem__


def _define_with_plain_reads(func: Any, place: Any, values: Any) -> None:
    """The binding cannot tell which element an expression reads, so every update gets them."""
    if isinstance(values, tuple | list) and func.defined():
        *others, last = values
        always = hl.strict_float(hl.f32(0) < 1)  # LLVM folds it, and Halide does not.
        for index in range(len(others)):
            last = hl.select(always, last, hl.cast(as_expr(last).type(), func[place][index]))
        values = (*others, last)
    _define(func, place, values)


def _plain_tuple(*elements: Any) -> Any:
    """Stands in for hl.Tuple, whose elements cannot be read back."""
    whole = len(elements) == 1 and isinstance(elements[0], tuple | list | hl.FuncRef)
    return elements[0] if whole else elements


@contextlib.contextmanager
def simultaneous_tuple_updates() -> Iterator[None]:
    with (
        mock.patch.object(hl.Func, "__setitem__", _define_with_plain_reads),
        mock.patch.object(hl, "Tuple", _plain_tuple),
    ):
        yield
