"""Groups a call's sizes into the classes that kernels are scheduled for."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple, TypeAlias

# Dimensions, each with its least and its greatest size. A kernel is right for the calls in its
# class, and the one for () is right for all.
SizeClass: TypeAlias = tuple[tuple[str, int, int], ...]
Constants: TypeAlias = tuple[tuple[str, int], ...]  # Int and bool arguments that are compiled in.

SHORT = 64  # A size up to this is compiled in as a constant, when it is known.
ANY = 2**31 - 1  # As a greatest size.
_WORTH_A_KERNEL, _WARM_UP = 1 << 14, 8  # Work; and how many times less a warm-up has.
_STALLS, _SETS_OF_CONSTANTS = 3, 6
_FAR = 3  # Doublings.
_ROUND = 32  # A model's own long sizes are multiples of this, and those of its data seldom are.


class Measures(NamedTuple):
    """Of one call."""

    sizes: Mapping[str, int]
    ints: Mapping[str, int] = {}  # Its int and bool arguments.
    wide: bool = False  # The usual kernel has rejected it.
    deterministic: bool = False  # The usual kernel adds with atomics, which torch has forbidden.


class Specialty(NamedTuple):
    """The calls that a kernel is for."""

    size_class: SizeClass = ()
    constants: Constants = ()
    wide: bool = False
    deterministic: bool = False
    typical: Constants = ()  # For the dimensions of any size.
    tiny: bool = False  # Its calls take so little time that compiling matters more.

    @property
    def is_sized(self) -> bool:
        return any(least for _, least, _ in self.size_class)

    def covers(self, call: Measures) -> bool:
        same = all(call.ints[name] == value for name, value in self.constants)
        same = same and (self.wide, self.deterministic) == (call.wide, call.deterministic)
        return same and belongs(call.sizes, self.size_class)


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


def _free(size_class: SizeClass) -> list[str]:
    return [symbol for symbol, _, most in size_class if most == ANY]


def _is_steady(size: int) -> bool:
    return size <= SHORT or size % _ROUND == 0


class SizeClasses:
    """At most three calls get a new class, whatever their sizes, so that compiling ends.

    The first large one gets its very sizes. In later classes, a dimension may have any size if it
    has varied or is likely to, as the `leading` ones are.
    """

    def __init__(self, leading: Container[str] = (), made: Iterable[SizeClass] = ()) -> None:
        self._leading, self._made, self._seen = leading, list(made), list[dict[str, int]]()

    def of(self, sizes: Mapping[str, int]) -> SizeClass:
        if 0 in sizes.values():
            return tuple((symbol, 0, 0) for symbol, size in sizes.items() if not size)
        is_small = _work(sizes) < _WORTH_A_KERNEL
        fitting = [made for made in self._made if belongs(sizes, made) and (made or is_small)]
        best = min(fitting, key=lambda made: len(_free(made)) if made else math.inf, default=None)
        has_room = len(self._made) < _STALLS
        if best is not None and not (has_room and not is_small and self._suits_ill(best, sizes)):
            return best
        if not has_room:
            return tuple((symbol, 1, ANY) for symbol in sizes)
        self._made.append(self._new(sizes, is_small))
        return self._made[-1]

    def _stays(self, symbol: str, size: int) -> bool:
        """A width far from the others is likely another layer's, and no varying length."""
        varies = any(0 < abs(math.log2(seen[symbol] / size)) < _FAR for seen in self._seen)
        return not varies and _is_steady(size) and symbol not in self._leading

    def _suits_ill(self, made: SizeClass, sizes: Mapping[str, int]) -> bool:
        new = (s for s in _free(made) if all(seen[s] != sizes[s] for seen in self._seen))
        return any(self._stays(symbol, sizes[symbol]) for symbol in new)

    def _new(self, sizes: Mapping[str, int], is_small: bool) -> SizeClass:
        is_last = len(self._made) + 1 == _STALLS
        if is_small and not is_last:
            return ()
        warmed_up = all(_work(sizes) >= _WARM_UP * _work(seen) for seen in self._seen)
        self._seen.append(dict(sizes))
        if warmed_up and not is_last:
            return tuple((symbol, size, size) for symbol, size in sizes.items())
        return tuple((s, n, n) if self._stays(s, n) else (s, 1, ANY) for s, n in sizes.items())

    def spare(self, size_class: SizeClass) -> SizeClass | None:
        """With the last class comes one for all the calls that are left."""
        if self._made[_STALLS - 1 :] != [size_class]:
            return None
        return tuple((symbol, 1, ANY) for symbol, _, _ in size_class)

    def typical(self, size_class: SizeClass) -> Constants:
        """As of when it was made, and rounded, so that other runs find it in the cache."""
        count = sum(map(bool, self._made[: (*self._made, size_class).index(size_class) + 1]))
        calls = self._seen[:count]
        calls = [seen for seen in calls if belongs(seen, size_class)] or calls
        return tuple((s, _around(max(seen[s] for seen in calls))[1]) for s in _free(size_class))


class Specialties:
    """Its first large calls also get their small ints compiled in; later ones, the steady ints."""

    def __init__(self, leading: Container[str] = ()) -> None:
        self._leading, self._first = leading, list[Constants]()
        self._classes: dict[object, SizeClasses] = {}

    def of(self, call: Measures) -> list[Specialty]:
        """The call's own, and any other that should be compiled with it."""
        small = ((name, int(value)) for name, value in call.ints.items() if abs(value) <= SHORT)
        constants = tuple(small)
        if constants not in self._first:
            if _work(call.sizes) < _WORTH_A_KERNEL:
                constants = ()
            elif len(self._first) < _SETS_OF_CONSTANTS:
                self._first.append(constants)
            else:
                constants = tuple(c for c in constants if all(c in first for first in self._first))
        key = constants, frozenset(call.sizes)
        has_one_for_all = bool(constants) and ((), key[1]) in self._classes
        classes = self._classes.setdefault(key, SizeClasses(self._leading, [()] * has_one_for_all))
        own = classes.of(call.sizes)
        constants = constants if own else ()
        return [
            Specialty(
                each, constants, call.wide, call.deterministic, classes.typical(each), not each
            )
            for each in (own, classes.spare(own))
            if each is not None
        ]
