import enum
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from torch import Tensor

View: TypeAlias = tuple[Sequence[int], Sequence[int]]  # Sizes and strides.

class Cause(enum.Enum):
    FAILED = 0
    OUT_OF_MEMORY = 1
    NOT_ALLOCATED = 2
    REJECTED_SIZES = 3

class Kernel: ...

class Plan:
    def __init__(
        self,
        device: int,  # -1 for the CPU.
        pointwise: bool,
        inputs: Sequence[tuple[View, int]],  # With the size of a number that is passed by value.
        tables: Sequence[tuple[int, View]],  # With their addresses.
        # As allocated, as the kernel sees it, a tensor of its dtype, its bytes and its origin.
        outputs: Sequence[tuple[View, View, Tensor, int, Sequence[int]]],
        steps: Sequence[tuple[Kernel, Sequence[int]]],  # With the outputs that each writes.
        fail: Callable[[Cause, str, int], None],
        owner: object,
        /,
    ) -> None: ...
    def launch(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], outputs: Sequence[Tensor], /
    ) -> list[Tensor]: ...

class Plans:
    def __init__(
        self,
        kinds: str,
        limits: Sequence[tuple[int, int]],
        modes: tuple[Callable[[], object], ...],
        context: Callable[[], object] | None,
        most: int,
        writes_last: bool,
        /,
    ) -> None: ...
    def remember(
        self,
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
        plan: Plan | Callable[[Sequence[Tensor], Sequence[float]], list[Tensor]],
        sizes: Sequence[tuple[int, int]],
        fixed: Sequence[int],
        /,
    ) -> None: ...
    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], unseen: bool, /
    ) -> list[Tensor] | None: ...
    def shortcut(self, record: Callable[..., Any], /) -> Callable[..., Any]: ...
    def clear(self) -> None: ...
    def __len__(self) -> int: ...

def bind_to_torch(internals: ModuleType, rejection: type[Exception], /) -> None: ...
def builtin_library() -> int: ...
def read_manifest(library: int, /) -> str: ...
def load_kernels(library: int, /) -> list[Kernel]: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
