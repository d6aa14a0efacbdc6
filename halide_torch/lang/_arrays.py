"""An array as a function sees it: a shape, and a way to read one element."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from ._evaluator import current

Value: TypeAlias = Any  # A Python number, or what the evaluator computes with.
Index: TypeAlias = tuple[Value, ...]
Reader: TypeAlias = Callable[[Index], Value]


def as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def as_shape(caller: str, shape: Any) -> tuple[Value, ...]:
    return tuple(current().size(caller, size) for size in as_tuple(shape))


class Array:
    """Index it in torch's order. Fewer indices, or `:`, leave an array."""

    def __init__(
        self,
        name: str,
        shape: Sequence[Value],
        read: Reader,
        axes: Sequence[str] = (),
        bounded: bool = True,
    ) -> None:
        self.name, self.shape, self.read, self._bounded = name, tuple(shape), read, bounded
        self.axes = tuple(axes) or tuple(map(str, range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        given = key if isinstance(key, tuple) else (key,)
        if len(given) > self.ndim:
            raise IndexError(
                f"{self!r} has {self.ndim} dimensions, and got {len(given)} indices. A function "
                "sees no `...` dimensions."
            )
        fixed = {
            axis: self._checked(axis, index)
            for axis, index in enumerate(given)
            if not (isinstance(index, slice) and all(part is None for part in _parts(index)))
        }
        free = [axis for axis in range(self.ndim) if axis not in fixed]

        def read(index: Index) -> Value:
            every = fixed | dict(zip(free, index, strict=True))
            return self.read(tuple(every[axis] for axis in range(self.ndim)))

        if not free:
            return read(())
        shape, axes = ([each[axis] for axis in free] for each in (self.shape, self.axes))
        return Array(self.name, shape, read, axes, self._bounded)

    def _checked(self, axis: int, index: Any) -> Value:
        if index is None or index is ... or isinstance(index, slice | list | Array):
            raise TypeError(
                f"{self!r} takes one integer for each axis, or `:`. For a part of it, write "
                "lang.array(n, lambda i: a[start + i])."
            )
        size = self.shape[axis] if self._bounded else None
        return current().index(f"axis {self.axes[axis]} of {self!r}", index, size)

    def __len__(self) -> int:
        if not isinstance(self.shape[0], int):
            raise TypeError(f"len() needs a Python int. Use {self.name}.shape[0].")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.shape[0], int):
            self._not_a_value()
        return (self[i] for i in range(self.shape[0]))

    def __repr__(self) -> str:
        return self.name if self.name.startswith("lang.") else f"'{self.name}'"

    def _not_a_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is an array, and a function computes with one element at a time. Index it, "
            "as in `lambda i: a[i] * 2` or `lang.sum(a[i] for i in lang.range(N))`."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _not_a_value
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __lt__ = __gt__ = _not_a_value
    __le__ = __ge__ = __eq__ = __ne__ = __bool__ = _not_a_value

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be changed. Make another with lang.array or lang.scatter."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"{self!r} has .shape and .ndim, and no .{name}. Index it for a value, as in a[i]."
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arrays = (arg for arg in args if isinstance(arg, cls))
        next(arrays, cls("lang.array", (), lambda _: None))._not_a_value()


def _parts(index: slice) -> tuple[Any, ...]:
    return index.start, index.stop, index.step
