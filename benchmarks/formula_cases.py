"""The formulas' arguments, at the sizes that they are measured at, and their rivals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halide_torch as ht

from . import formula_rivals as rivals
from . import formulas, imaging_formulas
from . import imaging_references as references


class Case(NamedTuple):
    op: Any
    arguments: Callable[[], list[Any]]
    shape: str
    rivals: Sequence[Callable[..., Any]] = ()
    # Additions and products in the forward pass, with an exponential as 12. Backward has twice
    # as many again, unless the formula is linear in the one tensor that needs a gradient.
    operations: float = 0
    passes: int = 3
    compiles: bool = True  # torch.compile takes too long over a loop of hundreds of steps.
    by_hand: Callable[..., Any] | None = None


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


def _ssim_channels_last(a: Tensor, b: Tensor) -> Tensor:
    return references.ssim_map(*(t.contiguous(memory_format=torch.channels_last) for t in (a, b)))


def _slice_in_bands(grid: Tensor, guide: Tensor, image: Tensor) -> Tensor:
    return references.bilateral_slice_apply(grid, guide, image, bands=2)


_PIXELS, _IMAGE = 1024 * 1024, (1, 3, 1024, 1024)

CASES = {
    "SSIM": Case(
        imaging_formulas.ssim_map,
        lambda: [uniform(*_IMAGE), torch.rand(_IMAGE)],
        "1x3x1024x1024, one gradient",
        [references.ssim_map, _ssim_channels_last],
        3 * _PIXELS * (4 * 42 + 20),
        by_hand=ht.imaging.ssim_map,
    ),
    "bilateral slice": Case(
        imaging_formulas.bilateral_slice_apply,
        lambda: [uniform(1, 12, 8, 16, 16), uniform(1, 1024, 1024), uniform(*_IMAGE)],
        "1x3x1024x1024, 8x16x16 grid",
        [_slice_in_bands],
        _PIXELS * (12 * 7 * 3 + 18),
        by_hand=ht.imaging.bilateral_slice_apply,
    ),
    "pixel_conv": Case(
        imaging_formulas.pixel_conv,
        lambda: [uniform(*_IMAGE), uniform(1, 25, 1024, 1024)],
        "1x3x1024x1024, k = 5",
        [references.pixel_conv],
        3 * _PIXELS * 50,
        by_hand=ht.imaging.pixel_conv,
    ),
    "chain of six stencils": Case(
        imaging_formulas.diffusion,
        lambda: [uniform(*_IMAGE)],
        "1x3x1024x1024",
        [rivals.diffusion],
        3 * _PIXELS * 6 * 10,
    ),
    "linear recurrence": Case(
        formulas.linear_recurrence,
        lambda: [uniform(8, 1024, 512), normal(8, 1024, 512)],
        "8x1024x512",
        [rivals.linear_recurrence],
        8 * 1024 * 512 * 2,
        compiles=False,
    ),
    "selective scan": Case(
        formulas.selective_scan,
        _scan_arguments,
        "2x512x768, 16 states",
        [rivals.selective_scan],
        2 * 512 * 768 * 16 * 18,
        compiles=False,
    ),
    "deformable attention": Case(
        formulas.deformable_attention,
        _attention_arguments,
        "4080 queries, 8x32, 4x4 samples",
        [rivals.deformable_attention],
        4080 * 8 * 32 * 16 * 11,
    ),
    "correlation": Case(
        formulas.correlation,
        lambda: [normal(4, 64, 48, 64) for _ in "ab"],
        "4x64x48x64, radius 4",
        [rivals.correlation],
        4 * 64 * 48 * 64 * 81 * 2,
    ),
    "chamfer distance": Case(
        formulas.chamfer_distance,
        lambda: [normal(4, 2048, 3) for _ in "ab"],
        "4x2048x3",
        [rivals.chamfer_distance, rivals.chamfer_by_products],
        4 * 2048 * 2048 * 10,
        passes=1,
    ),
    "upsampling by 2": Case(
        formulas.upsample,
        _resampler_arguments,
        "4x64x64x64, 4x4 taps",
        [rivals.upsample, rivals.upsample_transposed],
        4 * 64 * 128 * 128 * 8,
        passes=2,
    ),
    "downsampling by 2": Case(
        formulas.downsample,
        _resampler_arguments,
        "4x64x64x64, 4x4 taps",
        [rivals.downsample],
        4 * 64 * 32 * 32 * 32,
        passes=2,
    ),
    "bilateral filter": Case(
        formulas.bilateral_filter,
        lambda: [uniform(2, 3, 256, 256), 7, 0.2, 2.0],
        "2x3x256x256, 7x7",
        [rivals.bilateral_filter],
        2 * 256 * 256 * 49 * 32,
    ),
    "forward warping": Case(
        formulas.forward_warp,
        lambda: [normal(2, 16, 256, 256), normal(2, 2, 256, 256, scale=2)],
        "2x16x256x256",
        [rivals.forward_warp],
        2 * 16 * 256 * 256 * 8,
    ),
    "RMS norm": Case(
        formulas.rms_norm,
        lambda: [normal(2048, 2048), normal(2048), 1e-6],
        "2048x2048",
        [rivals.rms_norm],
        2048 * 2048 * 4,
    ),
    "softmax": Case(
        formulas.softmax,
        lambda: [normal(4096, 1000)],
        "4096x1000",
        [rivals.softmax],
        4096 * 1000 * 16,
    ),
    "log-softmax": Case(
        formulas.log_softmax,
        lambda: [normal(4096, 1000)],
        "4096x1000",
        [rivals.log_softmax],
        4096 * 1000 * 16,
    ),
    "kernel sum": Case(
        formulas.kernel_sum,
        lambda: [normal(4096, 3), normal(4096, 3), normal(4096)],
        "4096x4096x3",
        [rivals.kernel_sum, rivals.kernel_sum_by_products],
        4096 * 4096 * 22,
    ),
    "unit vectors": Case(
        formulas.unit_vectors,
        lambda: [normal(10**6, 3), normal(3)],
        "1000000x3",
        [rivals.unit_vectors],
        10**6 * 13,
    ),
    "odd chain of six stencils": Case(
        imaging_formulas.diffusion,
        lambda: [uniform(1, 3, 1021, 1031)],
        "1x3x1021x1031",
        [rivals.diffusion],
        3 * 1021 * 1031 * 6 * 10,
    ),
    "odd RMS norm": Case(
        formulas.rms_norm,
        lambda: [normal(2039, 2053), normal(2053), 1e-6],
        "2039x2053",
        [rivals.rms_norm],
        2039 * 2053 * 4,
    ),
    "odd chamfer distance": Case(
        formulas.chamfer_distance,
        lambda: [normal(3, points, 3) for points in (2039, 2053)],
        "3x2039x3 and 3x2053x3",
        [rivals.chamfer_distance, rivals.chamfer_by_products],
        3 * 2039 * 2053 * 10,
        passes=1,
    ),
    **{
        f"pyramid of {levels} levels": Case(
            formulas.pyramid(levels), lambda: [uniform(3, 1024, 1024)], "3x1024x1024"
        )
        for levels in (4, 8)
    },
}
