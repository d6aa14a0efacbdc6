"""Operators that use each part of a signature, beside their references."""

import pytest
import torch
from torch.nn import functional

import halide_torch as ht

from ..compiler.formulas import operator

hl = pytest.importorskip("halide")
x, y, c, n = hl.vars("x y c n")


def over(buffer, dimension=0):
    return hl.RDom([(0, buffer.dim(dimension).extent())]).x


@ht.operator("h[..., D], gain[D], bias[D]? -> out[..., D]", defaults={"eps": 1e-6})
@hl.generator(name="rms_norm")
class rms_norm:
    """Scales each row to a root mean square of 1."""

    h = hl.InputBuffer(None, 1)
    gain = hl.InputBuffer(None, 1)
    bias = hl.InputBuffer(None, 1)
    eps = hl.InputScalar(None)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        r, scale = over(self.h), hl.Func("scale")
        scale[()] = 1 / hl.sqrt(hl.sum(self.h[r] * self.h[r]) / self.h.width() + self.eps)
        self.out[x] = self.h[x] * scale[()] * self.gain[x] + self.bias[x]


def rms_norm_reference(h, gain, bias=None, eps=1e-6):
    out = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * gain
    return out if bias is None else out + bias


@operator("a[..., D], b[..., D] -> out[...]")
def dot(g):
    r = over(g.a)
    g.out[()] = hl.sum(g.a[r] * g.b[r])


@operator("a[N, W] -> out[N, W * k]", scalars={"k": hl.InputScalar(hl.Int(32))})
def stretch(g):
    g.out[x, n] = g.a[hl.clamp(x // g.k, 0, g.a.width() - 1), n]


@operator(
    "a[..., W] -> out[..., W - 2 * radius]",
    scalars={"radius": hl.GeneratorParam(1), "mean": hl.GeneratorParam(False)},
    variants=[{"radius": 2}],
)
def box(g):
    total = sum(g.a[x + offset] for offset in range(2 * g.radius + 1))
    g.out[x] = total / (2 * g.radius + 1) if g.mean else total


def box_reference(a, radius=1, mean=False):
    windows = a.unfold(-1, 2 * radius + 1, 1)
    return windows.mean(-1) if mean else windows.sum(-1)


def blur_with(**options):
    @operator("image[N, C, H, W] -> out[N, C, H, W]", **options)
    def blur(g):
        src = hl.BoundaryConditions.constant_exterior(g.image, ht.math.constant(0, g.image))
        g.out[x, y, c, n] = src[x - 1, y, c, n] + src[x, y + 1, c, n] * src[x, y, c, n]

    return blur


def blur_reference(image):
    return functional.pad(image, (1, -1)) + functional.pad(image, (0, 0, -1, 1)) * image


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def assert_same(ours, reference, *arguments, **named):
    """In values and in gradients. The reference runs on the CPU."""
    found = []
    for function, move in ((ours, False), (reference, True)):
        given = [
            a.detach().cpu().requires_grad_(a.requires_grad) if move and torch.is_tensor(a) else a
            for a in arguments
        ]
        out = function(*given, **named)
        upstream = torch.arange(out.numel()).view(out.shape).cos().to(out.device, out.dtype)
        wanted = [a for a in given if torch.is_tensor(a) and a.requires_grad]
        found.append([out, *torch.autograd.grad(out, wanted, upstream)])
    torch.testing.assert_close(*found, check_device=False)
