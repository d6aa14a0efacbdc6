"""Operators of each common kind, with no schedules, beside their PyTorch references."""

from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import halide_torch as ht

hl = pytest.importorskip("halide")
x, y, n, k = hl.vars("x y n k")


def over(buffer, dimension=0):
    return hl.RDom([(0, buffer.dim(dimension).extent())]).x


@ht.operator("image[N, H, W] -> out[N, H, W]")
@hl.generator(name="sharpen")
class sharpen:
    image = hl.InputBuffer(None, 3)
    amount = hl.InputScalar(None)
    out = hl.OutputBuffer(None, 3)

    def generate(self):
        src = hl.BoundaryConditions.repeat_edge(self.image)
        blur = (src[x - 1, y, n] + src[x, y, n] + src[x + 1, y, n]) / 3
        self.out[x, y, n] = src[x, y, n] + self.amount * (src[x, y, n] - blur)


def sharpen_reference(image, amount):
    padded = torch.cat([image[..., :1], image, image[..., -1:]], -1)
    return image + amount * (image - (padded[..., :-2] + image + padded[..., 2:]) / 3)


@ht.operator("image[H, W], taps[3, 3] -> out[H, W]")
@hl.generator(name="correlate")
class correlate:
    image = hl.InputBuffer(None, 2)
    taps = hl.InputBuffer(None, 2)
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        src = hl.BoundaryConditions.constant_exterior(self.image, 0)
        r = hl.RDom([(0, 3), (0, 3)])
        self.out[x, y] = hl.sum(src[x + r.x - 1, y + r.y - 1] * self.taps[r.x, r.y])


@ht.operator("a[H, W], b[H, W] -> loss[]")
@hl.generator(name="squared_error")
class squared_error:
    a = hl.InputBuffer(None, 2)
    b = hl.InputBuffer(None, 2)
    loss = hl.OutputBuffer(None, 0)

    def generate(self):
        r = hl.RDom([(0, self.a.width()), (0, self.a.height())])
        difference = self.a[r.x, r.y] - self.b[r.x, r.y]
        self.loss[()] = hl.sum(difference * difference)


@ht.operator("a[I, K], b[J, K] -> out[I, J]")
@hl.generator(name="distances")
class distances:
    a = hl.InputBuffer(None, 2)
    b = hl.InputBuffer(None, 2)
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        difference, r = hl.Func("difference"), over(self.a)
        difference[k, x, y] = self.a[k, y] - self.b[k, x]
        self.out[x, y] = hl.sqrt(hl.sum(difference[r, x, y] * difference[r, x, y]))


@ht.operator("table[V, D], index[N] -> out[N, D]")
@hl.generator(name="lookup")
class lookup:
    table = hl.InputBuffer(None, 2)
    index = hl.InputBuffer(hl.Int(64), 1)
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        self.out[x, n] = self.table[x, hl.clamp(hl.i32(self.index[n]), 0, self.table.height() - 1)]


@ht.operator("weights[N], bins[N] -> totals[4]")
@hl.generator(name="histogram")
class histogram:
    weights = hl.InputBuffer(None, 1)
    bins = hl.InputBuffer(hl.Int(32), 1)
    totals = hl.OutputBuffer(None, 1)

    def generate(self):
        r = over(self.weights)
        self.totals[x] = hl.cast(self.weights.type(), 0)
        self.totals[hl.clamp(self.bins[r], 0, 3)] += self.weights[r]


@ht.operator("logits[N, C] -> out[N, C]")
@hl.generator(name="softmax")
class softmax:
    logits = hl.InputBuffer(None, 2)
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        peak, scores, total = hl.funcs("peak scores total")
        r = over(self.logits)
        peak[n] = ht.math.amax(self.logits[r, n])
        scores[x, n] = ht.math.exp(self.logits[x, n] - peak[n])
        total[n] = hl.sum(scores[r, n])
        self.out[x, n] = scores[x, n] / total[n]


@ht.operator("rows[N, C] -> mean[N], centred[N, C], positives[N]")
@hl.generator(name="centre")
class centre:
    rows = hl.InputBuffer(None, 2)
    mean = hl.OutputBuffer(None, 1)
    centred = hl.OutputBuffer(None, 2)
    positives = hl.OutputBuffer(hl.Int(32), 1)

    def generate(self):
        r = over(self.rows)
        self.mean[n] = hl.sum(self.rows[r, n]) / self.rows.width()
        self.centred[x, n] = self.rows[x, n] - self.mean[n]
        self.positives[n] = hl.sum(hl.i32(self.rows[r, n] > 0))


@ht.operator("image[H, W] -> out[H // 2, W * 2 + 1]")
@hl.generator(name="resample")
class resample:
    image = hl.InputBuffer(None, 2)
    shift = hl.InputScalar(hl.Int(32))
    negate = hl.InputScalar(hl.Bool())
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        value = hl.BoundaryConditions.repeat_edge(self.image)[x // 2 + self.shift, y]
        self.out[x, y] = hl.select(self.negate, -value, value)


def resample_reference(image, shift, negate):
    height, width = image.shape
    columns = (torch.arange(2 * width + 1, device=image.device) // 2 + shift).clamp(0, width - 1)
    return image[: height // 2, columns] * (-1 if negate else 1)


@ht.operator("value[...], gate[...] -> out[...], opening[...]")
@hl.generator(name="gated")
class gated:
    value = hl.InputBuffer(None, None)
    gate = hl.InputBuffer(None, None)
    scale = hl.InputScalar(None)
    out = hl.OutputBuffer(None, None)
    opening = hl.OutputBuffer(None, None)

    def generate(self):
        self.opening[hl._] = ht.math.sigmoid(self.gate[hl._])
        self.out[hl._] = self.value[hl._] * self.opening[hl._] * self.scale


class Case(NamedTuple):
    op: object
    reference: object
    arguments: object  # From a height and a width.

    def make(self, height=4, width=5, dtype=torch.float64, device="cpu"):
        return [
            a.to(device, dtype if a.is_floating_point() else None) if torch.is_tensor(a) else a
            for a in self.arguments(height, width)
        ]


randn = torch.randn
CASES = {
    "stencil": Case(sharpen, sharpen_reference, lambda h, w: (randn(2, h, w), 0.5)),
    "learned stencil": Case(
        correlate,
        lambda image, taps: functional.conv2d(image[None].cpu(), taps[None, None].cpu(), padding=1)[
            0
        ].to(image.device),
        lambda h, w: (randn(h, w), randn(3, 3)),
    ),
    "reduction": Case(
        squared_error, lambda a, b: (a - b).square().sum(), lambda h, w: randn(2, h, w)
    ),
    "pairwise": Case(
        distances,
        lambda a, b: (a[:, None] - b).square().sum(-1).sqrt(),
        lambda h, w: (randn(h, 3), randn(w, 3)),
    ),
    "gather": Case(
        lookup,
        lambda table, index: table[index],
        lambda h, w: (randn(h, w), torch.randint(h, (7,))),
    ),
    "scatter": Case(
        histogram,
        lambda weights, bins: weights.new_zeros(4).index_add(0, bins, weights),
        lambda h, w: (randn(h * w), torch.randint(4, (h * w,), dtype=torch.int32)),
    ),
    "softmax": Case(softmax, lambda logits: logits.softmax(-1), lambda h, w: (randn(h, w),)),
    "several outputs": Case(
        centre,
        lambda rows: (rows.mean(1), rows - rows.mean(1, True), (rows > 0).sum(1).int()),
        lambda h, w: (randn(h, w),),
    ),
    "shape arithmetic": Case(resample, resample_reference, lambda h, w: (randn(h, w), 1, True)),
    "pointwise": Case(
        gated,
        lambda value, gate, scale: torch.broadcast_tensors(
            value * gate.sigmoid() * scale, gate.sigmoid()
        ),
        lambda h, w: (randn(h, w), randn(w), 1.5),
    ),
}


def each_case(*names):
    names = names or list(CASES)
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def as_leaves(arguments):
    return [
        a.detach().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a
        for a in arguments
    ]


def results(function, arguments):
    """The outputs, then the gradients."""
    arguments = as_leaves(arguments)
    outputs = function(*arguments)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    tracked = [output for output in outputs if output.requires_grad]
    random = torch.Generator().manual_seed(1)
    upstream = [torch.randn(output.shape, generator=random).half().to(output) for output in tracked]
    leaves = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]
    return [*outputs, *torch.autograd.grad(tracked, leaves, upstream)]


def unary(body, signature="a[N] -> out[N]", **options):
    """An operator whose generate() is `body(a, out)`."""

    @ht.operator(signature, **options)
    @hl.generator(name=body.__name__)
    class generator:
        a = hl.InputBuffer(None, None)
        out = hl.OutputBuffer(None, None)

        def generate(self):
            body(self.a, self.out)

    return generator
