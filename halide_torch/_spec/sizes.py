"""Groups a call's sizes into the classes that kernels are scheduled for."""

import math
from collections.abc import Mapping
from typing import TypeAlias

# Dimensions with the power of four that each does not exceed, or with 0. A kernel is right for the
# calls in its class, and the one for () is right for all.
SizeClass: TypeAlias = tuple[tuple[str, int], ...]

_UNLIMITED = 4**8  # Stands for every larger size too.
_WORTH_A_KERNEL = 1 << 18


def size_class(sizes: Mapping[str, int]) -> SizeClass:
    # One long dimension can be much work, if the formula pairs it with itself.
    work = max(math.prod(sizes.values()), max(sizes.values(), default=0) ** 2 // 64)
    if work < _WORTH_A_KERNEL or 0 in sizes.values():
        return tuple((symbol, 0) for symbol, size in sizes.items() if not size)
    powers = (4 ** (((size - 1).bit_length() + 1) // 2) for size in sizes.values())
    return tuple(zip(sizes, (min(power, _UNLIMITED) for power in powers), strict=True))


def sizes_in(ceiling: int) -> tuple[float, float]:
    """The least and the greatest."""
    return ceiling // 4 + bool(ceiling), ceiling if ceiling < _UNLIMITED else math.inf
