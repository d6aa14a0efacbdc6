import math

import torch
from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments


def linear_recurrence(
    a: Tensor, b: Tensor, *, dim: int = -1, initial: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """`h[t] = a[t] * h[t - 1] + b[t]` along `dim`, as in linear RNNs and discounted returns.

    Args:
        a: Each step's factor. It broadcasts with `b`.
        b: Each step's term.
        dim: The dimension of the steps, in the broadcast shape.
        initial: `h` before the first step, which broadcasts to that shape without `dim`. Without
            it, the first step gives its `b`.
        reverse: Runs from the end: `h[t] = a[t] * h[t + 1] + b[t]`.

    Returns:
        `h`, of the broadcast shape.

    Example:
        >>> ht.ops.linear_recurrence(torch.tensor(0.5), torch.tensor([4.0, 2.0, 1.0]))
        tensor([4., 4., 3.])
    """
    check = Arguments("linear_recurrence")
    a, b = check.tensor("a", a), check.tensor("b", b)
    if not _broadcasts(a.shape, b.shape, both_ways=True):
        wanted = f"broadcastable with 'a' of shape {list(a.shape)}"
        raise RuntimeError(check.expected("b", wanted, list(b.shape)))
    shape = torch.broadcast_shapes(a.shape, b.shape)
    if not -len(shape) <= check.integer("dim", dim) < len(shape):
        raise IndexError(check.expected("dim", f"a dimension of the shape {list(shape)}", dim))
    dim %= len(shape)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    # A 0-d tensor is a number, whose dtype and device do not count.
    tensors = [a if a.dim() else a.to(b), b if b.dim() else b.to(a)]
    tensors = [t.expand(shape).reshape(outer, shape[dim], inner) for t in tensors]
    if initial is not None:
        rest = (*shape[:dim], *shape[dim + 1 :])
        if not _broadcasts(check.tensor("initial", initial).shape, rest, both_ways=False):
            wanted = f"broadcastable to {list(rest)}"
            raise RuntimeError(check.expected("initial", wanted, list(initial.shape)))
        tensors.append(initial.expand(rest).reshape(outer, inner))
    direction, start = (
        "reverse_True_" if reverse else "",
        "without_initial" if initial is None else "with_all",
    )
    h: Tensor = OPERATORS[f"linear_recurrence_{direction}{start}"].call(*tensors)
    return h.view(shape)


def _broadcasts(shape: tuple[int, ...], other: tuple[int, ...], both_ways: bool) -> bool:
    pairs = zip(reversed(shape), reversed(other), strict=False)
    fits = all(size == full or size == 1 or (both_ways and full == 1) for size, full in pairs)
    return fits and (both_ways or len(shape) <= len(other))
