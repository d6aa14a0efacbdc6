"""Groups a call's sizes into the classes that kernels are scheduled for."""

import collections
import math
from collections.abc import Container, Mapping
from typing import TypeAlias

# Dimensions, each with its least and its greatest size. A kernel is right for the calls in its
# class, and the one for () is right for all.
SizeClass: TypeAlias = tuple[tuple[str, int, int], ...]

SHORT = 64  # A size up to this is compiled in as a constant, when it is known.
_WORTH_A_KERNEL, _LARGE = 1 << 14, 1 << 18
_EXACT_KERNELS = 2


def belongs(sizes: Mapping[str, int], size_class: SizeClass) -> bool:
    limits = {symbol: range(least, most + 1) for symbol, least, most in size_class}
    return all(size in limits[s] if s in limits else size for s, size in sizes.items())


def resemble(a: SizeClass, b: SizeClass) -> bool:
    """Whether each dimension is within a factor of four."""
    return len(a) == len(b) and all(
        p[1] <= 4 * q[2] and q[1] <= 4 * p[2] for p, q in zip(a, b, strict=True)
    )


def widened(size_class: SizeClass, keep: Container[str]) -> SizeClass:
    return tuple((s, *((a, b) if s in keep else _around(b))) for s, a, b in size_class)


def _around(size: int) -> tuple[int, int]:
    """From one power of four to the next."""
    ceiling = 4 ** (((size - 1).bit_length() + 1) // 2)
    return ceiling // 4 + 1, ceiling


class SizeClasses:
    """An operator's first large calls get kernels for their very sizes.

    After those, a dimension that has varied is known only roughly, so that compiling ends.
    """

    def __init__(self) -> None:
        self._first: dict[object, list[dict[str, int]]] = collections.defaultdict(list)

    def of(self, sizes: Mapping[str, int]) -> SizeClass:
        # One long dimension can be much work, if the formula pairs it with itself.
        work = max(math.prod(sizes.values()), max(sizes.values(), default=0) ** 2 // 64)
        if work < _WORTH_A_KERNEL or 0 in sizes.values():
            return tuple((symbol, 0, 0) for symbol, size in sizes.items() if not size)
        first = self._first[work >= _LARGE, frozenset(sizes)]  # A small warm-up uses up none.
        if sizes not in first and len(first) < _EXACT_KERNELS:
            first.append(dict(sizes))
        if sizes not in first and work < _LARGE:
            return ()
        steady = [sizes] if sizes in first else first
        return tuple(
            (symbol, *((size, size) if all(s[symbol] == size for s in steady) else _around(size)))
            for symbol, size in sizes.items()
        )
