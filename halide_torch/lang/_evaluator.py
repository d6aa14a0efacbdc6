"""What runs a function: the tracer, which makes a Program, or torch, for `op.eager`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from ._arrays import Array, Index, Reader, Value

Reduction: TypeAlias = Literal["sum", "prod", "amax", "amin", "logsumexp"]
Step: TypeAlias = Callable[[list["Array"], "Value"], tuple[list["Array"], list["Array"]]]


@dataclass(eq=False)
class Loop:
    """Its body runs once, with an index that stands for every step."""

    index: "Value"
    frame: FrameType | None = None  # Whose `for` goes through it.
    reduced: bool = False  # A reduction has taken a term from inside it.


class Evaluator(Protocol):
    """The `loops` that a method takes are the innermost open ones, the outermost first."""

    loops: list[Loop]

    def loop(self, start: "Value", stop: "Value") -> Loop:
        """To be opened next."""

    def value(self, given: Any) -> "Value":
        """A Python number becomes a value."""

    def like(self, given: Any, other: "Value") -> "Value":
        """In the other's dtype."""

    def size(self, caller: str, given: Any) -> "Value":
        """Checks that it is an integer which no index or tensor's contents can change."""

    def check_shape(self, what: str, found: Sequence["Value"], wanted: Sequence["Value"]) -> None:
        """Raises, now or when the sizes are known, unless they are the same."""

    def index(self, axis: str, given: Any, size: "Value | None") -> "Value":
        """Checks that it is an integer from 0 to below the size, if there is one."""

    def folded(self, index: "Value", size: "Value", mode: str) -> "Value":
        """Where a padded array is read."""

    def chosen(self, position: "Value", values: Sequence["Value"]) -> "Value": ...

    def stored(self, loops: Sequence[Loop], value: "Value") -> "Reader": ...

    def reduced(self, kind: Reduction, loops: Sequence[Loop], term: "Value") -> "Value": ...

    def best(
        self, caller: str, loops: Sequence[Loop], term: "Value", count: int, largest: bool
    ) -> tuple[list["Value"], list["Value"]]:
        """Those terms, and their positions."""

    def scattered(
        self, shape: Sequence["Value"], loops: Sequence[Loop], index: "Index", value: "Value"
    ) -> "Reader": ...

    def scan(
        self, step: Step, initial: list["Array"], length: "Value", reverse: bool
    ) -> tuple[list["Array"], list["Array"]]: ...

    def rand(self) -> "Value": ...


_current: contextvars.ContextVar[Evaluator] = contextvars.ContextVar("evaluator")


def current() -> Evaluator:
    if (evaluator := _current.get(None)) is None:
        raise RuntimeError(
            "halide_torch.lang works inside a function under @ht.operator. To run that function "
            "step by step on tensors, call op.eager(...)."
        )
    return evaluator


@contextlib.contextmanager
def evaluating(evaluator: Evaluator) -> Iterator[None]:
    token = _current.set(evaluator)
    try:
        yield
    finally:
        _current.reset(token)
