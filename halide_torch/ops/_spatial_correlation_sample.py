from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments, Pair


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Pair = 1,
    patch_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    dilation_patch: Pair = 1,
) -> Tensor:
    """FlowNet's cost volume, with the arguments of spatial-correlation-sampler's function.

    Each window of `input1` is multiplied with shifted windows of `input2`, and summed over the
    window and the channels. Both images are zero beyond their edges. Each option is an int, or a
    pair for the height and the width.

    Args:
        input1: `[B, C, H, W]`.
        input2: `[B, C, H, W]`.
        kernel_size: The window's size.
        patch_size: The number of shifts, which start at `-((patch_size - 1) // 2)`.
        stride: The step between windows.
        padding: Added at each edge.
        dilation: The step within a window.
        dilation_patch: The step between shifts.

    Returns:
        `[B, PatchH, PatchW, oH, oW]`, with `oH` and `oW` as a convolution's.

    Example:
        >>> first, second = torch.rand(2, 1, 16, 24, 32)
        >>> ht.ops.spatial_correlation_sample(first, second, patch_size=9).shape
        torch.Size([1, 9, 9, 24, 32])
    """
    check = Arguments("spatial_correlation_sample")
    sizes = check.shaped("input1", input1, "B", "C", "H", "W").shape[2:]
    check.shaped("input2", input2, "B", "C", "H", "W")
    kernel, patch = (
        check.pair("kernel_size", kernel_size, 1),
        check.pair("patch_size", patch_size, 1),
    )
    steps, margins = check.pair("stride", stride, 1), check.pair("padding", padding)
    spacing = check.pair("dilation", dilation, 1)
    shifts = check.pair("dilation_patch", dilation_patch, 1)
    for axis in (0, 1):
        window, padded = (kernel[axis] - 1) * spacing[axis] + 1, sizes[axis] + 2 * margins[axis]
        if window > padded:
            wanted = f"no larger, once dilated, than the padded image's {padded} pixels"
            raise RuntimeError(check.expected("kernel_size", wanted, window))
        check.reach("'padding' and 'dilation_patch'", padded + patch[axis] * shifts[axis])
    out: Tensor = OPERATORS["spatial_correlation_sample"].call(
        input1, input2, *kernel, *patch, *steps, *margins, *spacing, *shifts
    )
    return out
