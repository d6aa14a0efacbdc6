import torch
from torch import Tensor

from .._runtime.execute.layout import holds
from ._arguments import Arguments, builtin

_AT_ONCE = 16  # Neighbours.


def knn(x: Tensor, y: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each point's `k` nearest neighbours in another set. The first of a tie comes first.

    Args:
        x: `[N, P, D]`.
        y: `[N, Q, D]`.
        k: From 1 to Q. Every 16 take a pass over all pairs.

    Returns:
        The squared distances, which have gradients, and the indices in `y`. Each is `[N, P, k]`,
        with the nearest first.

    Example:
        >>> ht.ops.knn(torch.tensor([[[0.0]]]), torch.tensor([[[3.0], [1.0], [-2.0]]]), 2)
        (tensor([[[1., 4.]]]), tensor([[[1, 2]]]))
    """
    check = Arguments("knn")
    check.shaped("x", x, "N", "P", "D")
    count, k = check.shaped("y", y, "N", "Q", "D").shape[1], check.integer("k", k, 1)
    if holds(k > count):
        raise ValueError(check.expected("k", f"at most Q = {count}", k))
    held, points = next((n for n in (1, 4, 8) if n >= k), _AT_ONCE), (x.detach(), y.detach())
    constants = [f"k_{held}"] * (held > 1)
    parts = [builtin("nearest", *constants, after=None).call(*points)]
    while len(parts) * held < k:
        after = parts[-1][..., -1]
        parts.append(builtin("nearest", *constants, after=after).call(*points, after))
    neighbours = torch.cat(parts, 2)[..., :k].contiguous()
    return builtin("neighbour_distances").call(x, y, neighbours), neighbours


def farthest_points(points: Tensor, k: int) -> Tensor:
    """Farthest-point sampling. It starts from point 0, and the first of a tie wins.

    Args:
        points: `[N, P, D]`.
        k: How many to pick, at most P.

    Returns:
        `[N, k]` indices, in the order in which they were picked.

    Example:
        >>> ht.ops.farthest_points(torch.tensor([[[0.0], [1.0], [9.0], [5.0]]]), 3)
        tensor([[0, 2, 3]])
    """
    check = Arguments("farthest_points")
    count, k = check.shaped("points", points, "N", "P", "D").shape[1], check.integer("k", k, 0)
    if holds(k > count):
        raise ValueError(check.expected("k", f"at most P = {count}", k))
    picks: Tensor = builtin("farthest_points").call(points.detach().mT.contiguous(), k)
    return picks
