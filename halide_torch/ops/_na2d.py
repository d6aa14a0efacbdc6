import itertools

from torch import Tensor

from .._runtime.execute.layout import holds
from ._arguments import Arguments, Pair, builtin


def na2d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Pair,
    dilation: Pair = 1,
    scale: float | None = None,
) -> Tensor:
    """Neighbourhood attention, with the arguments of NATTEN's `na2d`.

    Each position attends to a window around it. At a border the window moves, and keeps its size.

    Args:
        query: `[B, X, Y, heads, D]`.
        key: The same.
        value: `[B, X, Y, heads, V]`.
        kernel_size: The window's sides: an int, or a pair.
        dilation: The distance between its positions. Each of their lattices is a call.
        scale: Of the scores; `D ** -0.5` by default.

    Returns:
        `[B, X, Y, heads, V]`, in the dtype of `query`.

    Example:
        >>> query, key, value = torch.randn(3, 2, 8, 9, 4, 16)
        >>> ht.ops.na2d(query, key, value, kernel_size=3).shape
        torch.Size([2, 8, 9, 4, 16])
    """
    check, dims = Arguments("na2d"), ("B", "X", "Y", "heads")
    depth = check.shaped("query", query, *dims, "D").shape[4]
    tensors = query, check.shaped("key", key, *dims, "D"), check.shaped("value", value, *dims, "V")
    window, gaps = check.pair("kernel_size", kernel_size, 1), check.pair("dilation", dilation, 1)
    if any(holds(window[d] * gaps[d] > query.shape[1 + d]) for d in range(2)):
        wanted = f"within {list(query.shape[1:3])} when times 'dilation'"
        raise ValueError(check.expected("kernel_size", wanted, kernel_size))
    scalars = *window, max(depth, 1) ** -0.5 if scale is None else float(scale)
    if gaps == (1, 1):
        out: Tensor = builtin("na2d").call(*tensors, *scalars)
        return out.to(query.dtype)
    for x, y in itertools.product(*map(range, gaps)):
        lattice = slice(None), slice(x, None, gaps[0]), slice(y, None, gaps[1])
        part = builtin("na2d").call(*(tensor[lattice] for tensor in tensors), *scalars)
        if x == y == 0:  # So that it is batched under vmap if any input is.
            out = part.new_empty(value.shape, dtype=query.dtype)
        out[lattice] = part
    return out
