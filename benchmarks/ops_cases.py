"""Calls of `ht.ops` at the sizes that they are measured at. `scale` multiplies the data."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .formula_cases import normal, uniform


class Call(NamedTuple):
    function: str
    shape: str
    arguments: Callable[[int], list[Any]]
    options: Mapping[str, Any] = {}


def _scan(scale: int) -> list[Any]:
    length = 512 * scale
    u, delta, z = (normal(2, 768, length) for _ in range(3))
    B, C = (normal(2, 16, length) for _ in range(2))
    return [u, delta, uniform(768, 16, scale=-4), B, C, normal(768), z, uniform(768, scale=-4)]


def _attention(scale: int, levels: int = 4) -> list[Any]:
    shapes = torch.tensor([[48, 64], [24, 32], [12, 16], [6, 8]])[:levels]
    pixels = int(shapes.prod(1).sum())
    starts, samples = shapes.prod(1).cumsum(0) - shapes.prod(1), (scale, pixels, 8, levels, 4)
    return [normal(scale, pixels, 8, 32), shapes, starts, uniform(*samples, 2), uniform(*samples)]


def _resampling(scale: int) -> list[Any]:
    return [normal(4 * scale, 64, 64, 64), torch.rand(4, 4)]


def _convolution(scale: int, last: bool = False) -> list[Any]:
    x = normal(4, 1536, 1024 * scale)
    return [
        x.detach().mT.contiguous().mT.requires_grad_() if last else x,
        normal(1536, 4),
        normal(1536),
    ]


def _delta_rule(scale: int, *channels: int) -> list[Any]:
    heads = 1, 2048 * scale, 4
    return [
        *(normal(*heads, 128) for _ in "qkv"),
        uniform(*heads, *channels, scale=-0.1),
        uniform(*heads),
    ]


def _mamba2(scale: int) -> list[Any]:
    heads, states = (2, 1024 * scale, 12), (2, 1024 * scale, 1, 128)
    steps = [normal(*heads, 64), uniform(*heads, scale=0.1), uniform(12, scale=-4)]
    return [*steps, normal(*states), normal(*states), 256, normal(12)]


def _deformable(scale: int) -> list[Any]:
    image, offset = (normal(4 * scale, channels, 64, 64) for channels in (64, 18))
    return [image, offset, normal(64, 64, 3, 3), normal(64), 1, 1, 1, uniform(4 * scale, 9, 64, 64)]


_SILU, _NORMALIZED = {"activation": "silu"}, {"use_qk_l2norm_in_kernel": True}

CALLS = {
    "causal_conv1d": Call("causal_conv1d", "4x1536x1024, 4 wide", _convolution, _SILU),
    "causal_conv1d, channels last": Call(
        "causal_conv1d", "the same", lambda scale: _convolution(scale, last=True), _SILU
    ),
    "gated_delta_rule": Call("gated_delta_rule", "2048x4x128", _delta_rule, _NORMALIZED),
    "gated_delta_rule, per channel": Call(
        "gated_delta_rule", "the same", lambda scale: _delta_rule(scale, 128), _NORMALIZED
    ),
    "mamba2_scan": Call("mamba2_scan", "2x1024x12x64, 128 states", _mamba2),
    "deform_conv2d": Call("deform_conv2d", "4x64x64x64, 3x3", _deformable),
    "na2d": Call(
        "na2d",
        "4x56x56x4x32, 7x7",
        lambda scale: [*(normal(4 * scale, 56, 56, 4, 32) for _ in "qkv"), 7],
    ),
    "knn": Call(
        "knn",
        "4x4096x3, k = 16",
        lambda scale: [normal(4, 4096 * scale, 3), normal(4, 4096, 3), 16],
    ),
    "farthest_points": Call(
        "farthest_points",
        "4x32768x3, k = 512",
        lambda scale: [torch.randn(4, 32768 * scale, 3), 512],
    ),
    "selective_scan": Call(
        "selective_scan", "2x768x512, 16 states", _scan, {"delta_softplus": True}
    ),
    "upfirdn2d, up": Call("upfirdn2d", "4x64x64x64, 4x4", _resampling, {"up": 2, "pad": (2, 1)}),
    "upfirdn2d, down": Call(
        "upfirdn2d", "4x64x64x64, 4x4", _resampling, {"down": 2, "pad": (1, 1)}
    ),
    "chamfer_distance": Call(
        "chamfer_distance", "4x2048x3", lambda scale: [normal(4, 2048 * scale, 3) for _ in "xy"]
    ),
    "bilateral_blur": Call(
        "bilateral_blur",
        "2x3x256x256, 7x7",
        lambda scale: [uniform(2, 3, 256 * scale, 256), 7, 0.2, (2.0, 2.0)],
    ),
    "bilateral_blur, small": Call(
        "bilateral_blur",
        "the same, 5x5",
        lambda scale: [uniform(2, 3, 256 * scale, 256), 5, 0.2, (2.0, 2.0)],
    ),
    "spatial_correlation_sample": Call(
        "spatial_correlation_sample",
        "4x64x48x64, 9x9 shifts",
        lambda scale: [normal(4 * scale, 64, 48, 64) for _ in "ab"],
        {"patch_size": 9},
    ),
    "ms_deform_attn": Call("ms_deform_attn", "4080 queries, 8x32, 4x4 samples", _attention),
    "ms_deform_attn, 3 levels": Call(
        "ms_deform_attn", "4032 queries, 8x32, 3x4 samples", lambda scale: _attention(scale, 3)
    ),
    "linear_recurrence": Call(
        "linear_recurrence",
        "8x1024x512",
        lambda scale: [uniform(8, 1024 * scale, 512), normal(8, 1024 * scale, 512)],
        {"dim": 1},
    ),
}
