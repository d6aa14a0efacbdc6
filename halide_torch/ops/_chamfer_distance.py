from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments


def chamfer_distance(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's least squared distance to the other set, with no table of all pairs.

    Neighbours that are equally near share the gradient. The usual loss is the sum of the two means.
    These are not pytorch3d's results, which are that loss and one for the normals.

    Args:
        x: `[N, P, K]`: N sets of P points.
        y: `[N, Q, K]`.

    Returns:
        `[N, P]` for the points of `x`, and `[N, Q]` for those of `y`.

    Example:
        >>> x, y = torch.tensor([[[0.0, 0.0], [3.0, 0.0]]]), torch.tensor([[[1.0, 0.0]]])
        >>> ht.ops.chamfer_distance(x, y)
        (tensor([[1., 4.]]), tensor([[1.]]))
    """
    check = Arguments("chamfer_distance")
    check.shaped("x", x, "N", "P", "K")
    check.shaped("y", y, "N", "Q", "K")
    for name, points, others in (("x", x, y), ("y", y, x)):
        if points.shape[1] == 0 and others.shape[1] != 0:
            raise RuntimeError(check.expected(name, "at least one point", list(points.shape)))
    distances: tuple[Tensor, Tensor] = OPERATORS["chamfer_distance"].call(x, y)
    return distances
