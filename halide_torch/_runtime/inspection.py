"""`ht.explain` and `ht.tune`."""

import math
import numbers
import os
from pathlib import Path
from typing import Any

from .dispatch.operands import as_tensors
from .operator import Operator


def _bound(caller: str, op: Operator, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not isinstance(op, Operator):
        raise TypeError(f"{caller}: expected an operator from @ht.operator, got {op!r}")
    member, values = op._bind(args, named)
    operands, scalars = member.split(values)
    return member, member.join(as_tensors(member, operands)[0], scalars)


def explain(op: Operator, *args: Any, source: bool = False, **named: Any) -> str:
    """Describes each pass of `op(*args)`: its stages, where each is computed, and their memory.

    The backward pass is that for the tensors that require grad; or for all, if none does. Nothing
    is compiled or run. With `source`, the CUDA C of the automatic kernels follows each pass.
    """
    member, arguments = _bound("explain", op, args, named)
    return op._explain(member, arguments, source)


def tune(
    op: Operator,
    *args: Any,
    seconds: float = 60,
    save: str | os.PathLike[str] | None = None,
    **named: Any,
) -> None:
    """Searches for faster schedules of `op(*args)`, forward and backward; `op` then uses the best.

    The backward pass is that for the tensors that require grad; or for all, if none does. The
    choice is kept beside the kernel cache, for this formula, device type and dtype.

    Args:
        op: An operator from `@ht.operator`.
        args: Its arguments, at the sizes that matter to you.
        seconds: The time limit. The default schedule is compiled even if that takes longer.
        save: A file to write the choice to as well, for `@ht.operator(schedule=Path(...))`.
    """
    member, arguments = _bound("tune", op, args, named)
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ValueError(f"tune: expected 'seconds' to be a positive number, got {seconds!r}")
    if save is not None and not (folder := Path(save).absolute().parent).is_dir():
        raise FileNotFoundError(f"tune: cannot save to {save}, since {folder} is no folder")
    op._tune(member, arguments, seconds, None if save is None else Path(save))
