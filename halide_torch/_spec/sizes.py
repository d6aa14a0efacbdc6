"""Groups a call's sizes into the classes that kernels are scheduled for."""

import collections
import math
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeAlias

# Dimensions, each with its least and its greatest size. A kernel is right for the calls in its
# class, and the one for () is right for all.
SizeClass: TypeAlias = tuple[tuple[str, int, int], ...]
Constants: TypeAlias = tuple[tuple[str, int], ...]  # Int and bool arguments that are compiled in.

SHORT = 64  # A size up to this is compiled in as a constant, when it is known.
_WORTH_A_KERNEL, _LARGE = 1 << 14, 1 << 18
_EXACT_KERNELS, _SETS_OF_CONSTANTS = 2, 6


class Measures(NamedTuple):
    """Of one call."""

    sizes: Mapping[str, int]
    ints: Mapping[str, int] = {}  # Its int and bool arguments.
    wide: bool = False  # The usual kernel has rejected it.


class Specialty(NamedTuple):
    """The calls that a kernel is for."""

    size_class: SizeClass = ()
    constants: Constants = ()
    wide: bool = False

    def covers(self, call: Measures) -> bool:
        same = all(call.ints[name] == value for name, value in self.constants)
        return same and self.wide == call.wide and belongs(call.sizes, self.size_class)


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


def _work(sizes: Mapping[str, int]) -> int:
    """One long dimension can be much work, if the formula pairs it with itself."""
    return max(math.prod(sizes.values()), max(sizes.values(), default=0) ** 2 // 64)


class SizeClasses:
    """An operator's first large calls get kernels for their very sizes.

    After those, a dimension that has varied is known only roughly, so that compiling ends.
    """

    def __init__(self) -> None:
        self._first: dict[object, list[dict[str, int]]] = collections.defaultdict(list)

    def of(self, sizes: Mapping[str, int]) -> SizeClass:
        work = _work(sizes)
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


class Specialties:
    """Its first large calls also get their small ints compiled in; later ones, the steady ints."""

    def __init__(self) -> None:
        self._first: list[Constants] = []
        self._classes: dict[Constants, SizeClasses] = collections.defaultdict(SizeClasses)

    def of(self, call: Measures) -> Specialty:
        ints = call.ints if _work(call.sizes) >= _WORTH_A_KERNEL else {}
        constants = tuple((name, int(value)) for name, value in ints.items() if abs(value) <= SHORT)
        if constants and constants not in self._first:
            if len(self._first) < _SETS_OF_CONSTANTS:
                self._first.append(constants)
            else:
                constants = tuple(c for c in constants if all(c in first for first in self._first))
        return Specialty(self._classes[constants].of(call.sizes), constants, call.wide)
