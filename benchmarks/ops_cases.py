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


def _attention(scale: int) -> list[Any]:
    shapes = torch.tensor([[48, 64], [24, 32], [12, 16], [6, 8]])
    starts, samples = shapes.prod(1).cumsum(0) - shapes.prod(1), (scale, 4080, 8, 4, 4)
    return [normal(scale, 4080, 8, 32), shapes, starts, uniform(*samples, 2), uniform(*samples)]


def _resampling(scale: int) -> list[Any]:
    return [normal(4 * scale, 64, 64, 64), torch.rand(4, 4)]


CALLS = {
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
    "spatial_correlation_sample": Call(
        "spatial_correlation_sample",
        "4x64x48x64, 9x9 shifts",
        lambda scale: [normal(4 * scale, 64, 48, 64) for _ in "ab"],
        {"patch_size": 9},
    ),
    "ms_deform_attn": Call("ms_deform_attn", "4080 queries, 8x32, 4x4 samples", _attention),
    "linear_recurrence": Call(
        "linear_recurrence",
        "8x1024x512",
        lambda scale: [uniform(8, 1024 * scale, 512), normal(8, 1024 * scale, 512)],
        {"dim": 1},
    ),
}
