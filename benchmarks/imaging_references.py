"""The imaging operators in plain PyTorch: what the tests compare with and the benchmark races."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def bilateral_slice_apply(grid: Tensor, guide: Tensor, image: Tensor, *, bands: int = 1) -> Tensor:
    """`grid_sample`, then an affine map per pixel.

    On the CPU `grid_sample` gives each thread whole batch items, so one image runs on one thread
    unless its rows are split into `bands`, which must divide the height.
    """
    batch, height, width = guide.shape
    columns = (torch.arange(width, dtype=guide.dtype, device=guide.device) + 0.5) / width
    rows = (torch.arange(height, dtype=guide.dtype, device=guide.device) + 0.5) / height
    points = torch.stack(torch.broadcast_tensors(columns, rows[:, None], guide), dim=-1) * 2 - 1
    samples = F.grid_sample(
        grid.repeat_interleave(bands, dim=0),
        points.view(batch * bands, 1, height // bands, width, 3),
        padding_mode="border",
        align_corners=False,
    )
    *gains, out = samples.view(batch, bands, 3, 4, height // bands, width).transpose(1, 2).unbind(3)
    for gain, channel in zip(gains, image.unbind(1), strict=True):
        out = torch.addcmul(out, gain, channel.view(batch, 1, bands, height // bands, width))
    return out.reshape(image.shape)


def pixel_conv(image: Tensor, weights: Tensor) -> Tensor:
    """One `addcmul` per tap, on shifted slices of the padded image."""
    height, width = image.shape[-2:]
    size = round(math.sqrt(weights.shape[1]))
    padded = F.pad(image, [size // 2] * 4)
    out = torch.zeros_like(image)
    for tap, weight in enumerate(weights.unbind(1)):
        top, left = divmod(tap, size)
        shifted = padded[..., top : top + height, left : left + width]
        out = torch.addcmul(out, weight[:, None], shifted)
    return out


def ssim_map(a: Tensor, b: Tensor, *, data_range: float = 1.0) -> Tensor:
    """Four local moments, each from a separable depthwise `conv2d`."""
    channels = a.shape[1]
    bell = torch.exp(-(torch.arange(-5, 6, dtype=a.dtype, device=a.device) ** 2) / (2 * 1.5**2))
    window = (bell / bell.sum()).repeat(channels, 1, 1, 1)

    def blur(image: Tensor) -> Tensor:
        image = F.conv2d(image, window, padding=(0, 5), groups=channels)
        return F.conv2d(image, window.mT, padding=(5, 0), groups=channels)

    mean_a, mean_b = blur(a), blur(b)
    mean_product, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    covariance, variances = blur(a * b) - mean_product, blur(a * a + b * b) - mean_squares
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    return (
        (2 * mean_product + c1) * (2 * covariance + c2) / ((mean_squares + c1) * (variances + c2))
    )
