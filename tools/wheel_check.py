"""Trains a step through every function of ht.ops, with a wheel that can compile nothing."""

import importlib.util
import shutil
from collections.abc import Callable

import torch
from torch import Tensor

import halide_torch as ht


def scan(w: Tensor, states: int, z: Tensor | None) -> Tensor:
    B = w.flatten()[: 2 * states * 12].view(2, states, 12)
    out: Tensor = ht.ops.selective_scan(
        w[0], w[1], -B.flatten()[: 10 * states].view(10, -1), B, B, z=z
    )
    return out


def attend(w: Tensor, channels: int) -> Tensor:
    value, places = w.flatten()[: 6 * channels].view(1, 6, 1, -1), w[0, 0, :5, :8]
    levels = torch.tensor([[2, 3]]), torch.tensor([0])
    places = places.reshape(1, 5, 1, 1, 4, 2)
    return ht.ops.ms_deform_attn(value, *levels, places, places[..., 0])


# Of a tensor [3, 2, 10, 12]: with common arguments, and with others.
FUNCTIONS: list[Callable[[Tensor], Tensor]] = [
    lambda w: ht.muladd(w, w, 0.5),
    lambda w: ht.imaging.ssim_map(w, w.flip(0)),
    lambda w: ht.ops.linear_recurrence(w[0], w[1]),
    lambda w: ht.ops.linear_recurrence(w[0], w[1], dim=1, initial=w[2, :, 0], reverse=True),
    lambda w: scan(w, 16, w[2]),
    lambda w: scan(w, 3, None),
    lambda w: attend(w, 32),
    lambda w: attend(w, 5),
    lambda w: ht.ops.spatial_correlation_sample(w, w.flip(0), patch_size=9),
    lambda w: ht.ops.spatial_correlation_sample(w, w.flip(0), 3, (1, 3), stride=2),
    lambda w: ht.ops.upfirdn2d(w, torch.ones(4, 4), up=2, pad=(2, 1)),
    lambda w: ht.ops.upfirdn2d(w, w[0, 0, :3, :2], up=3, down=2, pad=(-1, 4)),
    lambda w: ht.ops.bilateral_blur(w.transpose(0, 1), 5, 0.5, (1.0, 1.0)),
    lambda w: ht.ops.bilateral_blur(w, 3, 0.5, (1.0, 1.0), "replicate", "l2"),
    lambda w: ht.ops.chamfer_distance(w[0].view(2, 40, 3), w[1].view(2, 40, 3))[0],
    lambda w: ht.ops.chamfer_distance(w[0], w[1])[1],
    lambda w: ht.ops.causal_conv1d(w[0], w[1, 0, :, :4], activation="silu"),
    lambda w: ht.ops.causal_conv1d(w[0].mT, w[1, 0].T[:, :2], None, None, w[2].mT[..., :1]),
    lambda w: ht.ops.gated_delta_rule(w, w / 4, w, -w[..., 0], w[..., 1])[0],
    lambda w: ht.ops.gated_delta_rule(w, w / 4, w, -w, w[..., 1])[0],
    lambda w: ht.ops.mamba2_scan(w, w[..., 0], -w[0, 0, :, 0], w, w),
    lambda w: ht.ops.deform_conv2d(w, w / 2 + 0.2, w[:, :, :1, :1]),
    lambda w: ht.ops.na2d(w[None], w[None], w[None], (3, 1)),
    lambda w: ht.ops.knn(w[0], w[1], 3)[0],
    lambda w: w[0, 0, ht.ops.farthest_points(w[1].round(), 3)],
]

if __name__ == "__main__":
    assert not importlib.util.find_spec("halide") and not shutil.which("c++")
    for number, function in enumerate(FUNCTIONS):
        torch.manual_seed(0)
        weights = torch.rand(3, 2, 10, 12, requires_grad=True)
        before = function(weights).double().square().sum()
        (gradient,) = torch.autograd.grad(before, weights)
        after = function(weights - 1e-3 * gradient / gradient.norm()).double().square().sum()
        # A short step lowers the loss by as much as the gradient foretells.
        ratio = ((before - after) / (1e-3 * gradient.norm())).item()
        assert 0.9 < ratio < 1.1, (number, ratio)
    print(f"trained a step with {ht.__file__}")
