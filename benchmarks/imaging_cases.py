"""What the imaging benchmark runs: each operator's inputs, its rivals and its least work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytorch_msssim
import torch
from torch import Tensor

import halide_torch as ht

from . import imaging_references as references

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Baseline:
    name: str
    function: Function
    channels_last: bool = False

    def prepare(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs in this baseline's layout. The conversion is not timed."""
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        return [t.detach().to(memory_format=layout).requires_grad_(t.requires_grad) for t in inputs]


@dataclass(frozen=True)
class Work:
    """Per pixel: the numbers that a call cannot avoid moving, and our algorithm's arithmetic."""

    reads: int
    writes: int
    operations: int

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.reads + other.reads,
            self.writes + other.writes,
            self.operations + other.operations,
        )


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[int, int], list[Tensor]]  # From a height and a width.
    ours: Function
    baselines: list[Baseline]
    forward: Work
    backward: Work


def _leaf(*shape: int) -> Tensor:
    return torch.rand(shape, requires_grad=True)


def _bands(height: int) -> int:
    """The fewest bands of rows that divide the height and give every thread one."""
    threads = min(torch.get_num_threads(), height)
    return next(bands for bands in range(threads, height + 1) if height % bands == 0)


def _grid_sample(grid: Tensor, guide: Tensor, image: Tensor) -> Tensor:
    bands = _bands(image.shape[2])
    return references.bilateral_slice_apply(grid, guide, image, bands=bands)


def _conv2d_ssim(a: Tensor, b: Tensor) -> Tensor:
    return references.ssim_map(a, b).mean()


def _msssim(a: Tensor, b: Tensor) -> Tensor:
    similarity: Tensor = pytorch_msssim.ssim(a, b, data_range=1.0)
    return similarity


_MIX = 3  # a + f * (b - a)
_BLUR = 2 * (6 + 10)  # Two passes of a symmetric window: 6 products and 10 sums each.

CASES = [
    Case(
        "bilateral_slice_apply, 8x16x16 grid",
        lambda h, w: [_leaf(1, 12, 8, 16, 16), _leaf(1, h, w), _leaf(1, 3, h, w)],
        ht.imaging.bilateral_slice_apply,
        [Baseline("grid_sample", _grid_sample)],
        forward=Work(reads=4, writes=3, operations=3 * _MIX * 12 + 18),
        # The image's gradient, the guide's and the grid's.
        backward=Work(7, 4, (3 * _MIX * 12 + 15) + ((2 * _MIX + 1) * 12 + 24) + (9 + 4 * 2 * 12)),
    ),
    Case(
        "pixel_conv, k = 5",
        lambda h, w: [_leaf(1, 3, h, w), _leaf(1, 25, h, w)],
        ht.imaging.pixel_conv,
        [Baseline("addcmul", references.pixel_conv)],
        forward=Work(reads=3 + 25, writes=3, operations=2 * 25 * 3),
        backward=Work(3 + 25 + 3, 3 + 25, 2 * 2 * 25 * 3),
    ),
    Case(
        "ssim, one image's gradient",
        lambda h, w: [_leaf(1, 3, h, w), torch.rand(1, 3, h, w)],
        ht.imaging.ssim,
        [
            Baseline("conv2d", _conv2d_ssim),
            Baseline("conv2d, channels-last", _conv2d_ssim, channels_last=True),
            Baseline("pytorch-msssim", _msssim),
            Baseline("pytorch-msssim, channels-last", _msssim, channels_last=True),
        ],
        forward=Work(reads=6, writes=0, operations=3 * (4 * _BLUR + 20)),
        backward=Work(6, 3, 3 * (7 * _BLUR + 40)),
    ),
]
