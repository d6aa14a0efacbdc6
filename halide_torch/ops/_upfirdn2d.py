from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments, Pair


def upfirdn2d(
    input: Tensor, kernel: Tensor, up: int = 1, down: int = 1, pad: Pair = (0, 0)
) -> Tensor:
    """StyleGAN's resampling, with the arguments of diffusers' `upfirdn2d_native`.

    It puts `up - 1` zeros after each pixel, pads, convolves each channel with `kernel`, and keeps
    every `down`th pixel.

    Args:
        input: `[N, C, H, W]`.
        kernel: `[KH, KW]`.
        up: The factor to upsample by.
        down: The factor to downsample by.
        pad: The zeros before and after, in both dimensions. A negative number crops.

    Returns:
        `[N, C, (H * up + pad[0] + pad[1] - KH) // down + 1, ...]`, in the dtype of `input`.

    Example:
        >>> ht.ops.upfirdn2d(torch.tensor([[[[1.0, 2.0]]]]), torch.ones(2, 2), up=2, pad=(1, 0))
        tensor([[[[1., 1., 2., 2.],
                  [1., 1., 2., 2.]]]])
    """
    check = Arguments("upfirdn2d")
    sizes = check.shaped("input", input, "N", "C", "H", "W").shape[2:]
    taps = check.shaped("kernel", kernel, "KH", "KW").shape
    up, down = check.integer("up", up, 1), check.integer("down", down, 1)
    before, after = check.pair("pad", pad)
    for size, width in zip(sizes, taps, strict=True):
        if width > (padded := size * up + before + after):
            wanted = f"no larger than the upsampled and padded image's {padded} pixels"
            raise RuntimeError(check.expected("kernel", wanted, list(taps)))
        check.reach("'up' and 'pad'", size * up + abs(before) + abs(after))
    out: Tensor = OPERATORS["upfirdn2d"].call(input, kernel, up, down, before, after)
    return out.to(input.dtype)
