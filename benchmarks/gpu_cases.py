"""Work at a GPU's sizes, for the model and for a real GPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halide_torch as ht

from . import formula_rivals as rivals
from . import formulas, imaging_formulas, imaging_references


class GpuCase(NamedTuple):
    op: Callable[..., Any]
    arguments: Callable[[], list[Any]]  # On the CPU.
    shape: str
    target: float  # Times the limit.
    operations: float = 0  # In both passes, where arithmetic may be the limit.
    rival: Callable[..., Any] | None = None


def _small(*shape: int) -> Tensor:
    return (torch.rand(shape) / 100).requires_grad_()


def _trained(*shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Any]:
    return [torch.rand(shape).to(dtype).requires_grad_() for shape in shapes]


def _selective_scan() -> list[Any]:
    u, delta, z, B, C = _trained(*[(4, 1536, 2048)] * 3, *[(4, 16, 2048)] * 2)
    A = (-torch.rand(1536, 16)).requires_grad_()
    return [u, delta, A, B, C, *_trained([1536]), z, *_trained([1536]), True]


def _deformable_attention(batch: int, queries: int = 17821) -> list[Any]:
    shapes = torch.tensor([[100, 134], [50, 67], [25, 34], [13, 17]])
    starts, samples = shapes.prod(1).cumsum(0) - shapes.prod(1), (batch, queries, 8, 4, 4)
    value, places, weights = _trained((batch, 17821, 8, 32), (*samples, 2), samples)
    return [value, shapes, starts, places, weights]


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    return ht.ops.spatial_correlation_sample(first, second, patch_size=9)


def _upsample(image: Tensor, taps: Tensor) -> Tensor:
    return ht.ops.upfirdn2d(image, taps, up=2, pad=(2, 1))


def _rms_norm(rows: int, width: int, dtype: torch.dtype = torch.float32) -> GpuCase:
    def arguments() -> list[Any]:
        return [*_trained((rows, width), [width], dtype=dtype), 1e-6]

    return GpuCase(formulas.rms_norm, arguments, f"{rows}x{width}", 2, rival=rivals.rms_norm)


def _softmax(rows: int, width: int) -> GpuCase:
    shape = f"{rows}x{width}"
    return GpuCase(formulas.softmax, lambda: _trained((rows, width)), shape, 2, 0, rivals.softmax)


def _recurrence(target: float, *shape: int, dim: int = -1) -> GpuCase:
    def op(a: Tensor, b: Tensor) -> Tensor:
        return ht.ops.linear_recurrence(a, b, dim=dim)

    def by_doubling(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.movedim(dim, -1), b.movedim(dim, -1)
        for gap in (1 << level for level in range((a.shape[-1] - 1).bit_length())):
            a, b = a * F.pad(a, (gap, -gap), value=1), b + a * F.pad(b, (gap, -gap))
        return b.movedim(-1, dim)

    label = "x".join(map(str, shape))
    return GpuCase(op, lambda: _trained(shape, shape), label, target, rival=by_doubling)


_IMAGES = 4, 3, 1024, 1024
CASES = {
    "RMS norm": _rms_norm(16384, 2048),
    "RMS norm, bfloat16": _rms_norm(16384, 2048, torch.bfloat16),
    "RMS norm, odd": _rms_norm(20011, 1501),
    "RMS norm, short rows": _rms_norm(8_000_000, 3),
    "softmax": _softmax(8192, 4096),
    "softmax, odd": _softmax(30011, 1001),
    "softmax, long rows": _softmax(96, 262_144),
    "linear_recurrence": _recurrence(2, 8, 1536, 2048),
    "linear_recurrence, odd": _recurrence(2, 7, 1531, 1999),
    "linear_recurrence, down columns": _recurrence(2, 8, 2048, 1536, dim=1),
    "linear_recurrence, long": _recurrence(3, 16, 1 << 20),
    "selective_scan": GpuCase(
        ht.ops.selective_scan, _selective_scan, "4x1536x2048, 16 states", 5, 4 * 1536 * 2048 * 800
    ),
    "ms_deform_attn, encoder": GpuCase(
        ht.ops.ms_deform_attn,
        lambda: _deformable_attention(2),
        "2x17821 queries",
        25,
        rival=rivals.deformable_attention,
    ),
    "ms_deform_attn, decoder": GpuCase(
        ht.ops.ms_deform_attn,
        lambda: _deformable_attention(8, 300),
        "8x300 queries",
        3,
        rival=rivals.deformable_attention,
    ),
    "correlation": GpuCase(
        _correlation,
        lambda: _trained(*[(8, 64, 96, 128)] * 2),
        "8x64x96x128, 9x9 shifts",
        4,
        8 * 64 * 96 * 128 * 81 * 6,
        rivals.correlation,
    ),
    "upfirdn2d": GpuCase(
        _upsample,
        lambda: [*_trained((8, 128, 128, 128)), torch.rand(4, 4)],
        "8x128x128x128, up by 2",
        2,
        rival=rivals.upsample_transposed,
    ),
    "chamfer_distance": GpuCase(
        ht.ops.chamfer_distance,
        lambda: _trained(*[(16, 4096, 3)] * 2),
        "16x4096x3",
        4,
        16 * 4096 * 4096 * 20,
        rivals.chamfer_distance,
    ),
    "SSIM": GpuCase(
        imaging_formulas.ssim_map,
        lambda: [*_trained(_IMAGES), torch.rand(_IMAGES)],
        "4x3x1024x1024",
        6,
        4 * 3 * 1024 * 1024 * 500,
        imaging_references.ssim_map,
    ),
    "na2d": GpuCase(
        ht.ops.na2d,
        lambda: [*_trained(*[(64, 56, 56, 1, 32)] * 3), 7],
        "64x56x56x32, 7x7",
        6,
        64 * 56 * 56 * 32 * 49 * 12,
    ),
    "causal_conv1d": GpuCase(
        partial(ht.ops.causal_conv1d, activation="silu"),
        lambda: _trained((8, 2048, 2048), (2048, 4), (2048,)),
        "8x2048x2048",
        2,
    ),
    "causal_conv1d, channels last": GpuCase(
        lambda x, weight, bias: ht.ops.causal_conv1d(x.mT, weight, bias, activation="silu"),
        lambda: _trained((8, 2048, 2048), (2048, 4), (2048,)),
        "8x2048x2048",
        2,
    ),
    "gated_delta_rule": GpuCase(
        lambda q, k, v, g, beta: ht.ops.gated_delta_rule(q, k, v, g, beta)[0],
        lambda: [*_trained(*[(132, 256, 1, 128)] * 3), *(_small(132, 256, 1) for _ in "gb")],
        "132 heads, 256x128",
        4,
        132 * 256 * 128 * 128 * 21,
    ),
    "mamba2_scan": GpuCase(
        ht.ops.mamba2_scan,
        lambda: [
            *_trained((4, 1024, 32, 64)),
            _small(4, 1024, 32),
            _small(32),
            *_trained(*[(4, 1024, 1, 128)] * 2),
        ],
        "4x1024x32x64, 128 states",
        4,
        4 * 1024 * 32 * 64 * 128 * 15,
    ),
    "deform_conv2d": GpuCase(
        partial(ht.ops.deform_conv2d, padding=1),
        lambda: _trained((8, 64, 64, 64), (8, 18, 64, 64), (64, 64, 3, 3)),
        "8x64x64x64, 3x3",
        math.nan,
        8 * 64 * 64 * 64 * 9 * (64 + 4) * 6,
    ),
    "knn": GpuCase(
        lambda x, y: ht.ops.knn(x, y, 16)[0],
        lambda: _trained(*[(16, 4096, 3)] * 2),
        "16x4096x3, k = 16",
        5,
        16 * 4096 * 4096 * 9,
    ),
    "farthest_points": GpuCase(
        lambda points: ht.ops.farthest_points(points, 64),
        lambda: [torch.randn(32, 8192, 3)],
        "32x8192x3, k = 64",
        math.nan,
        32 * 8192 * 64 * 10,
    ),
}


def on_the_gpu(case: GpuCase) -> list[Any]:
    return [
        each.detach().cuda().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
        for each in case.arguments()
    ]


def both_passes(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    """Its results and gradients. The results serve as their own upstream gradients."""
    results = function(*arguments)
    results = (results,) if torch.is_tensor(results) else results
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    upstream = [result.detach() for result in results]
    return results, torch.autograd.grad(results, leaves, upstream) if leaves else ()
