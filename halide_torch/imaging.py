"""Imaging operators: HDRNet's bilateral slice, kernel-prediction filtering and SSIM.

Each takes any size and layout, has derivatives for every tensor, and computes half types
in float32. Under autocast the result is float32 too.
"""

import math as _math
import numbers as _numbers
import typing as _typing

import torch as _torch

from ._runtime.arithmetic import OPERATORS as _OPERATORS

__all__ = [
    "SSIM",
    "BilateralSliceApply",
    "PixelConv",
    "bilateral_slice_apply",
    "pixel_conv",
    "ssim",
    "ssim_map",
]

_HALF_TYPES = (_torch.float16, _torch.bfloat16)
_SSIM_RADIUS = 5


def bilateral_slice_apply(
    grid: _torch.Tensor, guide: _torch.Tensor, image: _torch.Tensor
) -> _torch.Tensor:
    """Applies to each pixel the affine colour map that it samples from a grid, as in HDRNet.

    The grid is sampled trilinearly at the pixel's centre and at depth `guide`, as
    `grid_sample(align_corners=False, padding_mode="border")` does.

    Args:
        grid: `[N, 12, D, GH, GW]`. Channel `4 * i + j` multiplies the image's channel `j` for the
            result's channel `i`, and `j = 3` is the offset.
        guide: `[N, H, W]`, from 0 to 1. Values beyond take the nearest plane of the grid.
        image: `[N, 3, H, W]`.

    Returns:
        `[N, 3, H, W]`.
    """
    tensors = _arguments("bilateral_slice_apply", grid=grid, guide=guide, image=image)
    if grid.dim() == 5:  # The operator itself reports a wrong rank.
        for name, cells in zip(("D", "GH", "GW"), grid.shape[2:], strict=True):
            if cells == 0:
                raise RuntimeError(
                    "bilateral_slice_apply: expected 'grid' of shape [N, 12, D, GH, GW] with at "
                    f"least one cell, got {list(grid.shape)}: {name} is 0"
                )
    out: _torch.Tensor = _OPERATORS["bilateral_slice_apply"].call(*tensors)
    return out


def pixel_conv(image: _torch.Tensor, weights: _torch.Tensor) -> _torch.Tensor:
    """Filters each pixel of a zero-padded image with a k x k filter of its own.

    Args:
        image: `[N, C, H, W]`. All channels of a pixel share its filter.
        weights: `[N, k * k, H, W]` for an odd `k`, with the taps row by row, as `unfold` has them.

    Returns:
        `[N, C, H, W]`.
    """
    tensors = _arguments("pixel_conv", image=image, weights=weights)
    if weights.dim() == 4:  # The operator itself reports a wrong rank.
        taps = weights.shape[1]
        size = round(_math.sqrt(taps))
        if size * size != taps or size % 2 == 0:
            raise RuntimeError(
                "pixel_conv: expected 'weights' of shape [N, K, H, W] with K = k * k for an odd k "
                f"(1, 9, 25, ...), got {list(weights.shape)}: K is {taps}"
            )
    out: _torch.Tensor = _OPERATORS["pixel_conv"].call(*tensors)
    return out


def ssim_map(a: _torch.Tensor, b: _torch.Tensor, *, data_range: float = 1.0) -> _torch.Tensor:
    """The structural similarity of two zero-padded images, at every pixel of every channel.

    The window is an 11-tap Gaussian of sigma 1.5, with K1 = 0.01 and K2 = 0.03.

    Args:
        a: `[N, C, H, W]`.
        b: `[N, C, H, W]`.
        data_range: The distance from black to white, such as 1 or 255.

    Returns:
        `[N, C, H, W]`, from -1 to 1, and 1 where the images agree.
    """
    tensors = _arguments("ssim_map", a=a, b=b)
    _check_data_range("ssim_map", data_range)
    out: _torch.Tensor = _OPERATORS["ssim_map"].call(*tensors, data_range)
    return out


def ssim(
    a: _torch.Tensor,
    b: _torch.Tensor,
    *,
    data_range: float = 1.0,
    padding: _typing.Literal["same", "valid"] = "same",
) -> _torch.Tensor:
    """The mean of `ssim_map`, as a 0-d tensor. `1 - ssim(a, b)` is the usual loss.

    Args:
        a: `[N, C, H, W]`.
        b: `[N, C, H, W]`.
        data_range: The distance from black to white, such as 1 or 255.
        padding: "same" averages every pixel, as Gaussian splatting does. "valid" leaves out the
            5-pixel border, where the window overhangs, as scikit-image and pytorch-msssim do.
    """
    a, b = _arguments("ssim", a=a, b=b)
    _check_data_range("ssim", data_range)
    _check_padding("ssim", padding)
    dtype = _torch.promote_types(a.dtype, b.dtype)
    # Half types are rounded once, after the mean.
    similarity = ssim_map(_widened(a), _widened(b), data_range=data_range)
    if padding == "valid":
        for name, size in zip("HW", similarity.shape[2:], strict=True):
            if size <= 2 * _SSIM_RADIUS:
                raise RuntimeError(
                    f"ssim: expected images of at least 11 x 11 with padding='valid', got "
                    f"{list(a.shape)}: {name} is {size}"
                )
        similarity = similarity[..., _SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS]
    # The gradient of a sum is one number, broadcast. That of mean() is a whole image.
    return (similarity.sum() / similarity.numel()).to(dtype)


class BilateralSliceApply(_torch.nn.Module):
    """`bilateral_slice_apply` as a module. It has no parameters."""

    def forward(
        self, grid: _torch.Tensor, guide: _torch.Tensor, image: _torch.Tensor
    ) -> _torch.Tensor:
        return bilateral_slice_apply(grid, guide, image)


class PixelConv(_torch.nn.Module):
    """`pixel_conv` as a module. It has no parameters: the weights are an input."""

    def forward(self, image: _torch.Tensor, weights: _torch.Tensor) -> _torch.Tensor:
        return pixel_conv(image, weights)


class SSIM(_torch.nn.Module):
    """`ssim` as a module: a similarity, so the loss is one minus it."""

    def __init__(
        self, *, data_range: float = 1.0, padding: _typing.Literal["same", "valid"] = "same"
    ) -> None:
        super().__init__()
        _check_data_range("SSIM", data_range)
        _check_padding("SSIM", padding)
        self.data_range = data_range
        self.padding = padding

    def forward(self, a: _torch.Tensor, b: _torch.Tensor) -> _torch.Tensor:
        return ssim(a, b, data_range=self.data_range, padding=self.padding)

    def extra_repr(self) -> str:
        return f"data_range={self.data_range}, padding={self.padding!r}"


def _arguments(operator: str, **tensors: _torch.Tensor) -> list[_torch.Tensor]:
    """The tensors in order, with half types widened where autocast is on."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, _torch.Tensor):
            raise TypeError(
                f"{operator}: expected '{name}' to be a tensor, got {type(tensor).__name__}"
            )
    return [_widened(tensor) if _autocasts(tensor) else tensor for tensor in tensors.values()]


def _autocasts(tensor: _torch.Tensor) -> bool:
    device = tensor.device.type
    return device in ("cpu", "cuda") and _torch.is_autocast_enabled(device)


def _widened(tensor: _torch.Tensor) -> _torch.Tensor:
    return tensor.float() if tensor.dtype in _HALF_TYPES else tensor


def _check_data_range(operator: str, data_range: float) -> None:
    if not isinstance(data_range, (float, int, _torch.SymFloat, _torch.SymInt, _numbers.Real)):
        raise TypeError(
            f"{operator}: expected 'data_range' to be a number, got {type(data_range).__name__}"
        )
    if not 0 < data_range < _math.inf:
        raise ValueError(
            f"{operator}: expected 'data_range' to be positive and finite, got {data_range}"
        )


def _check_padding(operator: str, padding: str) -> None:
    if padding not in ("same", "valid"):
        raise ValueError(f"{operator}: expected 'padding' to be 'same' or 'valid', got {padding!r}")
