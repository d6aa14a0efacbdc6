"""Checks a function's arguments, under the names that its caller knows them by."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._runtime import torch_internals as internals
from .._runtime.arithmetic import OPERATORS
from .._runtime.dispatch.registration import Registration
from .._runtime.execute.layout import holds

Pair: TypeAlias = int | Sequence[int]

_FARTHEST, _FEW_STEPS = 2**30, 2


class Arguments:
    def __init__(self, function: str) -> None:
        self._function = function
        self._sizes: dict[str, tuple[int, str]] = {}  # With the argument that each came from.

    def tensor(self, name: str, value: Any, floating: bool = True) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(self.expected(name, "a tensor", type(value).__name__))
        if value.is_complex():
            raise NotImplementedError(self.expected(name, "real", value.dtype))
        if floating and not value.is_floating_point():
            raise RuntimeError(self.expected(name, "of a floating dtype", value.dtype))
        return value

    def shaped(self, name: str, value: Any, *dims: str | int, floating: bool = True) -> Tensor:
        """A dimension's name stands for the same size in every argument."""
        tensor = self.tensor(name, value, floating)
        if tensor.dim() != len(dims):
            raise RuntimeError(self.expected(name, _shape(dims), list(tensor.shape)))
        for dim, size in zip(dims, tensor.shape, strict=True):
            if isinstance(dim, str) and dim not in self._sizes:
                self._sizes[dim] = size, name
            wanted, owner = self._sizes[dim] if isinstance(dim, str) else (dim, "")
            if holds(size != wanted):
                clash = f": {dim} is {wanted} in '{owner}'" if owner else ""
                raise RuntimeError(
                    self.expected(name, _shape(dims), f"{list(tensor.shape)}{clash}")
                )
        return tensor

    def integers(self, name: str, value: Any, *dims: str | int) -> Tensor:
        if self.shaped(name, value, *dims, floating=False).is_floating_point():
            raise RuntimeError(self.expected(name, "of an integer dtype", value.dtype))
        return value  # type: ignore[no-any-return]

    def groups(self, name: str, count: int, whole: str, size: int) -> tuple[int, int]:
        """Their count, and the size of each."""
        if holds(count == 0) or holds(size % count != 0):
            raise RuntimeError(
                self.expected(name, f"in groups that divide {whole} = {size}", count)
            )
        return count, size // count

    def integer(self, name: str, value: Any, least: int = -_FARTHEST) -> int:
        if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
            raise TypeError(self.expected(name, "an int", repr(value)))
        if value < least:
            raise ValueError(self.expected(name, f"at least {least}", value))
        return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]

    def pair(self, name: str, value: Any, least: int = -_FARTHEST) -> tuple[int, int]:
        both = value if isinstance(value, (tuple, list)) else (value, value)
        if len(both) != 2:
            raise ValueError(self.expected(name, "an int or a pair of ints", value))
        return self.integer(name, both[0], least), self.integer(name, both[1], least)

    def choice(self, name: str, value: Any, choices: Sequence[str | None]) -> None:
        if value not in choices:
            raise ValueError(self.expected(name, f"one of {list(choices)}", repr(value)))

    def reach(self, names: str, farthest: int) -> None:
        """Kernels index with 32 bits."""
        if holds(farthest >= _FARTHEST):
            raise ValueError(f"{self._function}: {names} reach {farthest} pixels, past 2**30")

    def expected(self, name: str, wanted: str, got: object) -> str:
        return f"{self._function}: expected '{name}' to be {wanted}, got {got}"


def _shape(dims: Sequence[str | int]) -> str:
    return f"of shape [{', '.join([f'{dim}' for dim in dims])}]"


def builtin(name: str, *constants: str, **optional: Tensor | None) -> Registration:
    """The member of that family for these constants, and for the optional inputs that are given."""
    absent = [f"without_{each}" for each, tensor in optional.items() if tensor is None]
    return OPERATORS["_".join([name, *constants, *(absent or ["with_all"] * bool(optional))])]


def chunking(length: int) -> list[str]:
    """The constant for a scan. A few steps are taken one by one."""
    return ["chunk_1"] if holds(length <= _FEW_STEPS) else []


def widened(tensor: Tensor) -> Tensor:
    """A small input in float32 keeps a scan's last state from being rounded."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def is_readable(*tensors: Tensor) -> bool:
    """Whether their values can be looked at, with no wait for a device and no trace to break."""
    if torch.compiler.is_compiling() or internals.is_traced():
        return False
    return all(internals.is_plain(t) and t.device.type == "cpu" for t in tensors)
