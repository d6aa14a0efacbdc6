import math

import torch
from torch import Tensor

from .._runtime.execute.layout import holds
from ._arguments import Arguments, Pair, builtin


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution, with the arguments of `torchvision.ops.deform_conv2d`.

    Each tap is a bilinear sample at its usual place plus an offset. The image is zero outside.

    Args:
        input: `[N, C, H, W]`.
        offset: `[N, 2 * offset_groups * KH * KW, Y, X]`: for each tap, down and then right.
        weight: `[O, C // groups, KH, KW]`.
        bias: `[O]`.
        stride: An int, or a pair `(y, x)`, as the next two are.
        padding: On each side.
        dilation: The distance between taps.
        mask: `[N, offset_groups * KH * KW, Y, X]`, a factor for each sample.

    Returns:
        `[N, O, Y, X]`, contiguous, in the dtype of `input`.

    Example:
        >>> image, offset = torch.arange(4.0).view(1, 1, 2, 2), torch.full((1, 2, 2, 2), 0.5)
        >>> ht.ops.deform_conv2d(image, offset, torch.ones(1, 1, 1, 1))[0, 0, 0, 0]
        tensor(1.5000)
    """
    check = Arguments("deform_conv2d")
    batch, channels, *sides = check.shaped("input", input, "N", "C", "H", "W").shape
    outputs, each, *kernel = check.shaped("weight", weight, "O", "C // groups", "KH", "KW").shape
    steps, pads = check.pair("stride", stride, 1), check.pair("padding", padding, 0)
    gaps, taps = check.pair("dilation", dilation, 1), kernel[0] * kernel[1]
    spans = [side + 2 * pads[d] - gaps[d] * (kernel[d] - 1) for d, side in enumerate(sides)]
    if any(holds(each < 1) for each in (*spans, *sides, taps, each)):
        raise RuntimeError(check.expected("weight", "within the padded input", list(weight.shape)))
    check.reach("'padding' and 'input'", sides[0] + sides[1] + 2 * max(pads))
    size = [(span - 1) // step + 1 for span, step in zip(spans, steps, strict=True)]
    rows = check.shaped("offset", offset, "N", "2 * offset_groups * KH * KW", *size).shape[1]
    shifts = check.groups("offset", 2 * taps, "its channels", rows)[1]
    groups = check.groups("weight", each, "C", channels)[1]
    check.groups("offset", shifts, "C", channels)
    check.groups("weight", groups, "O", outputs)
    if mask is None:
        mask = offset.new_ones(size[1]).expand(batch, shifts * taps, *size)
    check.shaped("mask", mask, "N", shifts * taps, *size)
    # A unit of channels lies within one group of each kind.
    units = groups if shifts == 1 else math.lcm(int(groups), int(shifts))
    split = groups, units // groups

    def in_units(tensor: Tensor, *inner: int) -> Tensor:
        each = tensor.unflatten(1, (shifts, 1, *kernel, *inner))
        repeated = each.expand(-1, -1, units // shifts, *each.shape[3:]).flatten(1, 2)
        return torch.unflatten(repeated, 1, split)

    out: Tensor = builtin("deform_conv2d").call(
        input.permute(0, 2, 3, 1).contiguous().unflatten(3, (*split, channels // units)),
        in_units(offset, 2),
        in_units(mask),
        weight.reshape(groups, outputs // groups, split[1], channels // units, *kernel)
        .permute(0, 2, 4, 5, 3, 1)
        .contiguous(),
        *steps,
        *pads,
        *gaps,
    )
    out = out.flatten(3)
    out = out if bias is None else out + check.shaped("bias", bias, "O")
    return out.permute(0, 3, 1, 2).contiguous().to(input.dtype)
