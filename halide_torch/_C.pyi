import enum
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

Memory: TypeAlias = tuple[int, Sequence[int], Sequence[int]]
Failure: TypeAlias = tuple[Cause, str] | None

class Cause(enum.Enum):
    FAILED = 0
    OUT_OF_MEMORY = 1
    REJECTED_SIZES = 2

class Kernel:
    def launch(self, arguments: Sequence[Memory | float], device: int, /) -> Failure: ...
    def launch_pointwise(
        self,
        inputs: Sequence[Memory | float],
        scalars: Sequence[float],
        outputs: Sequence[Memory],
        device: int,
        /,
    ) -> Failure: ...

class FastPath:
    def register_with_torch(self, namespace: str, /) -> None: ...
    def set_kernel(self, cuda: bool, dtype: int, kernel: Kernel, /) -> None: ...

def claim_fast_path(
    name: str,
    overload: str,
    kinds: str,
    outputs: int,
    internals: ModuleType,
    fallback: Callable[..., Sequence[Any]],
    /,
) -> FastPath | None: ...
def make_shortcut(
    kinds: str, internals: ModuleType, twin: Callable[..., Any], record: Callable[..., Any], /
) -> Callable[..., Any]: ...
def builtin_library() -> int: ...
def read_manifest(library: int, /) -> str: ...
def load_kernels(library: int, /) -> list[Kernel]: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
