"""Small calls of each function of ht.ops, with the arguments that real models pass."""

from typing import NamedTuple

import torch
from torch.testing import assert_close

import halide_torch as ht

from . import references


class Call(NamedTuple):
    name: str
    shapes: list  # A shape stands for a tensor drawn from 0 to 1; anything else for itself.
    options: dict = {}  # noqa: RUF012

    @property
    def ours(self):
        return getattr(ht.ops, self.name)

    @property
    def reference(self):
        return getattr(references, self.name)

    def arguments(self):
        return [
            s() if callable(s) else torch.rand(s).double() if type(s) is list else s
            for s in self.shapes
        ]


def scan(b=(2, 3, 5), c=(2, 3, 5), rest=([4], [2, 4, 5], [4]), length=5, **options):
    sequence = [2, 4, length]
    shapes = [sequence, sequence, lambda: -torch.rand(4, 3).double(), list(b), list(c), *rest]
    return Call("selective_scan", shapes, options)


def attention(queries=3, channels=3):
    def places():  # Some lie outside, and none on a kink.
        return (torch.randint(-7, 39, (2, queries, 2, 2, 2, 2)).double() * 2 + 1) / 64

    levels = [torch.tensor([[3, 4], [2, 1]]), torch.tensor([0, 12])]
    return Call("ms_deform_attn", [[2, 14, 2, channels], *levels, places, [2, queries, 2, 2, 2]])


def correlation(shape=(2, 3, 6, 7), **options):
    return Call("spatial_correlation_sample", [list(shape)] * 2, options)


def resampling(shape=(2, 2, 5, 6), taps=(4, 3), **options):
    return Call("upfirdn2d", [list(shape), list(taps)], options)


def blur(*sigmas, shape=(2, 3, 4, 5), size=(3, 5), **options):
    return Call("bilateral_blur", [list(shape), size, *(sigmas or (0.5, (1.0, 2.0)))], options)


def negative(*shape):
    return lambda: -torch.rand(shape).double()


def convolution(length=7, last=False, rest=([4],), **options):
    def x():
        return torch.rand(2, length, 4).double().mT if last else torch.rand(2, 4, length).double()

    return Call("causal_conv1d", [x, [4, 3], *rest], options)


def delta_rule(length=19, batch=2, channels=(), rest=(), **options):
    keys, heads = [batch, length, 1, 3], [batch, length, 2]
    shapes = [keys, keys, [*heads, 2], negative(*heads, *channels), heads, *rest]
    return Call("gated_delta_rule", shapes, {"use_qk_l2norm_in_kernel": True} | options)


def mamba2(length=35, groups=1, rest=(None, [2]), **options):
    states = [2, length, groups, 3]
    shapes = [[2, length, 2, 2], [2, length, 2], negative(2), states, states, *rest]
    return Call("mamba2_scan", shapes, options)


def deformable(size=(4, 5), shifts=1, weight=(3, 4, 3, 2), rest=([3],), **options):
    def offsets():  # Some lie outside, and none on a kink.
        shape = 2, 2 * shifts * weight[2] * weight[3], *size
        return (torch.randint(-20, 20, shape).double() * 2 + 1) / 16

    return Call("deform_conv2d", [[2, 4, 6, 6], offsets, list(weight), *rest], options)


def neighbourhood(shape=(2, 4, 5, 2, 3), size=3, **options):
    return Call("na2d", [list(shape)] * 3 + [size], options)


def on_a_grid(*shape):
    """With many ties, and exact in every dtype."""
    return lambda: torch.randint(8, shape).double() / 4


USUAL = [
    Call("linear_recurrence", [[2, 5, 3], [2, 5, 3]], {"dim": 1}),
    scan(delta_softplus=True),
    attention(),
    correlation(patch_size=3),
    resampling(up=2, pad=(2, 1)),
    blur(),
    Call("chamfer_distance", [[2, 5, 3], [2, 7, 3]]),
    convolution(activation="silu"),
    delta_rule(),
    mamba2(dt_softplus=True),
    deformable(),
    neighbourhood(),
    Call("knn", [on_a_grid(2, 5, 3), on_a_grid(2, 70, 3), 2]),
]

OTHERS = [
    Call("linear_recurrence", [[3, 1], [2, 3, 6]], {"reverse": True}),
    Call("linear_recurrence", [[], [1]]),
    scan(rest=(), return_last_state=True),
    scan((2, 2, 3, 5), (2, 2, 3, 5), delta_softplus=True, return_last_state=True),
    scan((2, 2, 3, 5), (2, 3, 5), rest=(None, [2, 4, 5])),
    scan((4, 3), (2, 2, 3, 5)),
    scan((2, 3, 1), (4, 3), (), length=1),
    correlation(),
    correlation(kernel_size=(3, 2), patch_size=(2, 5), stride=(2, 1), padding=(1, 2)),
    correlation(kernel_size=2, patch_size=3, dilation=(1, 3), dilation_patch=(4, 2)),
    correlation(patch_size=4, dilation_patch=2),
    resampling(),
    resampling(down=2, pad=(1, 1)),
    resampling(up=3, down=2, pad=(-2, 3)),
    resampling(taps=(1, 1), pad=(1, -2)),
    resampling(up=(3, 1), down=(1, 2), pad=(2, -1, 0, 3)),
    blur([2], [2, 2]),
    blur([1], [1, 2], size=3),
    blur(border_type="constant", color_distance_type="l2"),
    blur(border_type="replicate"),
    blur(border_type="circular", color_distance_type="l2"),
    Call("chamfer_distance", [[1, 1, 5], [1, 33, 5]]),
    scan(rest=(None, None, None, False, True, [2, 4, 3])),
    convolution(last=True, rest=(None, torch.tensor([[0, 0, 0, 1, 2, 2, -1]] * 2))),
    convolution(rest=(None, None, [2, 4, 2], True)),
    convolution(1, rest=(None, None, [2, 4, 2], True)),
    delta_rule(channels=[3]),
    delta_rule(channels=[3], rest=(0.7, [2, 2, 3, 2], True)),
    delta_rule(1, rest=(None, [2, 2, 3, 2], True), use_qk_l2norm_in_kernel=False),
    delta_rule(40, 1, cu_seqlens=torch.tensor([0, 3, 3, 16, 35, 40])),
    delta_rule(9, 1, rest=(None, [2, 2, 3, 2], True), cu_seqlens=torch.tensor([0, 4, 9])),
    mamba2(groups=2, rest=(8, [2, 2], None, [2], [2, 2, 2, 3]), return_final_states=True),
    mamba2(70, seq_idx=torch.arange(140).view(2, 70) // 16 // 2 * 3 + 1, dt_limit=(0.2, 0.8)),
    mamba2(seq_idx=torch.arange(70).view(2, 35) // 11, return_final_states=True),
    mamba2(1, rest=(None, None, [2, 1, 2, 2], None, [2, 2, 2, 3]), return_final_states=True),
    deformable((3, 4), 4, (4, 2, 2, 2), (None, 2, (0, 2), (1, 2), [2, 16, 3, 4])),
    neighbourhood((1, 7, 9, 1, 2), (3, 4), dilation=2, scale=0.3),
    Call("knn", [on_a_grid(1, 9, 2), on_a_grid(1, 3, 2), 3]),
    Call("knn", [on_a_grid(1, 9, 2), on_a_grid(1, 333, 2), 37]),
]

# Large enough that their sizes and their ints are compiled in.
LARGE = [
    Call("linear_recurrence", [[40, 500], [40, 500]]),
    scan((2, 3, 700), (2, 3, 700), ([4], [2, 4, 700], [4]), 700, delta_softplus=True),
    attention(queries=50, channels=19),
    correlation((2, 5, 41, 43), kernel_size=3, patch_size=(3, 5), stride=2, dilation_patch=2),
    resampling((2, 3, 19, 21), up=2, pad=(2, 1)),
    resampling((2, 3, 19, 21), up=2, pad=(1, -1), down=3),
    blur(shape=(2, 3, 51, 55), size=3),
    Call("chamfer_distance", [[2, 70, 3], [2, 67, 3]]),
    convolution(1001, last=True, activation="silu"),
    neighbourhood((1, 21, 23, 2, 5), 5),
]


def moved(arguments, device="cpu", dtype=None):
    return [
        a.to(device, dtype if a.is_floating_point() else None) if torch.is_tensor(a) else a
        for a in arguments
    ]


def outputs(result):
    return [r for r in result if r is not None] if isinstance(result, tuple) else [result]


def with_gradients(function, arguments, options):
    given = [
        a.detach().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
        for a in arguments
    ]
    results = outputs(function(*given, **options))
    leaves = [a for a in given if torch.is_tensor(a) and a.requires_grad]
    varied = [result for result in results if result.is_floating_point()]
    upstream = [(torch.arange(r.numel()) % 5 - 1.5).view(r.shape).to(r) for r in varied]
    return [*results, *torch.autograd.grad(varied, leaves, upstream, materialize_grads=True)]


def assert_agrees(call, function, reference, device="cpu", dtype=torch.float64):
    """With the reference in float64, on the same rounded inputs."""
    arguments = moved(call.arguments(), dtype=dtype)
    expected = with_gradients(reference, moved(arguments, dtype=torch.float64), call.options)
    found = with_gradients(function, moved(arguments, device), call.options)
    assert found[0].dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 2e-5 if dtype != torch.float64 else 1e-11)
    for ours, theirs in zip(found, expected, strict=True):
        scale = theirs.abs().max().item()
        assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=tolerance * max(scale, 1))
