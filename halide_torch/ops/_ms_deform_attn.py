from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments, is_readable


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Multi-scale deformable attention, with the arguments of Deformable DETR's function.

    Each of Q queries takes, for each of M heads, P bilinear samples from each of L images, and
    adds them up by weight. The images are zero beyond their edges.

    Args:
        value: `[N, S, M, D]`: the images' pixels, row by row and level by level.
        spatial_shapes: `[L, 2]` integers: each image's height and width.
        level_start_index: `[L]` integers: where each starts along S. A level that does not fit
            raises if these two are on the CPU; on a GPU or when compiled, it gives NaN.
        sampling_locations: `[N, Q, M, L, P, 2]`: x and y, from 0 at an image's first edge to 1.
        attention_weights: `[N, Q, M, L, P]`.

    Returns:
        `[N, Q, M * D]`, in the dtype of `value`.

    Example:
        >>> value = torch.tensor([1.0, 2.0, 3.0, 4.0]).view(1, 4, 1, 1)
        >>> shapes, starts = torch.tensor([[2, 2]]), torch.tensor([0])
        >>> centre, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
        >>> ht.ops.ms_deform_attn(value, shapes, starts, centre, weights)
        tensor([[[2.5000]]])
    """
    check = Arguments("ms_deform_attn")
    pixels = check.shaped("value", value, "N", "S", "M", "D").shape[1]
    shapes = check.shaped("spatial_shapes", spatial_shapes, "L", 2, floating=False)
    starts = check.shaped("level_start_index", level_start_index, "L", floating=False)
    check.shaped("sampling_locations", sampling_locations, "N", "Q", "M", "L", "P", 2)
    check.shaped("attention_weights", attention_weights, "N", "Q", "M", "L", "P")
    if is_readable(shapes, starts):
        levels = shapes.tolist()
        areas = [height * width for height, width in levels]
        if sum(areas) != pixels or any(min(level) < 0 for level in levels):
            wanted = f"the sizes of the {pixels} pixels in 'value'"
            raise RuntimeError(check.expected("spatial_shapes", wanted, levels))
        if not all(
            0 <= at <= pixels - area for at, area in zip(starts.tolist(), areas, strict=True)
        ):
            wanted = f"such that levels of {areas} pixels lie within the {pixels} in 'value'"
            raise RuntimeError(check.expected("level_start_index", wanted, starts.tolist()))
    out: Tensor = OPERATORS["ms_deform_attn"].call(
        value,
        shapes.to(value.device),
        starts.to(value.device),
        sampling_locations,
        attention_weights,
    )
    return out.flatten(2).to(value.dtype)
