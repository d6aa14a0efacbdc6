"""Stand-ins for the Halide functions whose derivatives are off at a single point.

Random samples never land on that point, so the check against finite differences would miss it,
while zeros are common in real tensors.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import halide as hl

from . import math as matching_torch

_abs, _erf = hl.abs, hl.erf


def _is_float(value: Any) -> bool:
    return bool(matching_torch.as_expr(value).type().is_float())


def _corrected_abs(x: Any) -> Any:
    return matching_torch.abs(x) if _is_float(x) else _abs(x)


def _corrected_erf(x: Any) -> Any:
    return hl.select(x == 0, x * matching_torch.constant(2 / math.sqrt(math.pi), x), _erf(x))


def _corrected_extreme(original: Callable[..., Any], split: Callable[..., Any]) -> Any:
    """Halide gives both sides of a tie the whole gradient."""

    def of_two(a: Any, b: Any) -> Any:
        if isinstance(a, int | float):
            a, b = b, a
        extreme = original(a, b)
        if isinstance(a, int | float) or not _is_float(extreme):
            return extreme
        bound = isinstance(b, int | float)
        a, b = hl.cast(extreme.type(), a), hl.cast(extreme.type(), b)
        return hl.select(a == b, b, extreme) if bound else split(a, b)  # A bound acts as in relu.

    return lambda *values: functools.reduce(of_two, values)


@contextlib.contextmanager
def corrected_derivatives() -> Iterator[None]:
    with mock.patch.multiple(
        hl,
        abs=_corrected_abs,
        erf=_corrected_erf,
        max=_corrected_extreme(hl.max, matching_torch.maximum),
        min=_corrected_extreme(hl.min, matching_torch.minimum),
    ):
        yield
