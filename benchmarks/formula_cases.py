"""The formulas' arguments, at the sizes that they are measured at."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import formulas


class Case(NamedTuple):
    op: Any
    arguments: Callable[[], list[Any]]
    shape: str


def normal(*shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).requires_grad_()


def uniform(*shape: int, scale: float = 1) -> Tensor:
    return (torch.rand(shape) * scale).requires_grad_()


def _scan_arguments() -> list[Any]:
    u, step, decay = (
        normal(2, 512, 768),
        uniform(2, 512, 768, scale=0.1),
        uniform(768, 16, scale=-1),
    )
    return [u, step, decay, normal(2, 512, 16), normal(2, 512, 16), normal(768)]


def _attention_arguments() -> list[Any]:
    shapes = torch.tensor([[48, 64], [24, 32], [12, 16], [6, 8]])
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    samples = (1, 4080, 8, 4, 4)
    return [normal(1, 4080, 8, 32), shapes, starts, uniform(*samples, 2), uniform(*samples)]


def _resampler_arguments() -> list[Any]:
    return [normal(4, 64, 64, 64), torch.rand(4, 4)]


CASES = {
    "linear recurrence": Case(
        formulas.linear_recurrence,
        lambda: [uniform(8, 1024, 512), normal(8, 1024, 512)],
        "8x1024x512",
    ),
    "selective scan": Case(formulas.selective_scan, _scan_arguments, "2x512x768, 16 states"),
    "deformable attention": Case(
        formulas.deformable_attention, _attention_arguments, "4080 queries, 8x32, 4x4 samples"
    ),
    "correlation": Case(
        formulas.correlation, lambda: [normal(4, 64, 48, 64) for _ in "ab"], "4x64x48x64, radius 4"
    ),
    "upsampling by 2": Case(formulas.upsample, _resampler_arguments, "4x64x64x64, 4x4 taps"),
    "downsampling by 2": Case(formulas.downsample, _resampler_arguments, "4x64x64x64, 4x4 taps"),
    "bilateral filter": Case(
        formulas.bilateral_filter,
        lambda: [uniform(2, 3, 256, 256), 7, 0.2, 2.0],
        "2x3x256x256, 7x7",
    ),
    "chamfer distance": Case(
        formulas.chamfer_distance, lambda: [normal(4, 2048, 3) for _ in "ab"], "4x2048x3"
    ),
    "forward warping": Case(
        formulas.forward_warp,
        lambda: [normal(2, 16, 256, 256), normal(2, 2, 256, 256, scale=2)],
        "2x16x256x256",
    ),
    "RMS norm": Case(
        formulas.rms_norm, lambda: [normal(2048, 2048), normal(2048), 1e-6], "2048x2048"
    ),
    **{
        f"pyramid of {levels} levels": Case(
            formulas.pyramid(levels), lambda: [uniform(3, 1024, 1024)], "3x1024x1024"
        )
        for levels in (4, 8)
    },
}
