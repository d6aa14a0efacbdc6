"""`ht.explain`."""

from typing import Any

from .operator import Operator


def explain(op: Operator, *args: Any) -> str:
    """Describes each pass of `op(*args)`: its stages, where each is computed, and their memory.

    The backward pass is that for the tensors that require grad; or for all, if none does. Nothing
    is compiled or run.
    """
    if not isinstance(op, Operator):
        raise TypeError(f"explain: expected an operator from @ht.operator, got {op!r}")
    tensors, _ = op._registration.split(op._bind(args, {}))
    return op._explain(tensors)
