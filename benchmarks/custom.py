"""Operators from @ht.operator with no schedule written, beside torch.compile."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import halide as hl
import torch
from torch import Tensor
from torch.nn import functional

import halide_torch as ht

from .race import print_table, race

x, y, n = hl.vars("x y n")


@ht.operator("image[N, H, W] -> out[N, H, W]")
@hl.generator(name="sharpen")
class sharpen:
    image = hl.InputBuffer(None, 3)
    amount = hl.InputScalar(None)
    out = hl.OutputBuffer(None, 3)

    def generate(self) -> None:
        src = hl.BoundaryConditions.repeat_edge(self.image)
        blur = (src[x - 1, y, n] + src[x, y, n] + src[x + 1, y, n]) / 3
        self.out[x, y, n] = src[x, y, n] + self.amount * (src[x, y, n] - blur)


def torch_sharpen(image: Tensor, amount: float) -> Tensor:
    padded = functional.pad(image, (1, 1), mode="replicate")
    return image + amount * (image - (padded[..., :-2] + image + padded[..., 2:]) / 3)


@ht.operator("value[...], opening[...] -> out[...]")
@hl.generator(name="gate")
class gate:
    value = hl.InputBuffer(None, None)
    opening = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self) -> None:
        self.out[hl._] = self.value[hl._] * ht.math.sigmoid(self.opening[hl._])


def torch_gate(value: Tensor, opening: Tensor) -> Tensor:
    return value * opening.sigmoid()


@ht.operator("image[N, H, W], taps[5, 5] -> out[N, H, W]")
@hl.generator(name="stencil")
class stencil:
    image = hl.InputBuffer(None, 3)
    taps = hl.InputBuffer(None, 2)
    out = hl.OutputBuffer(None, 3)

    def generate(self) -> None:
        src, r = hl.BoundaryConditions.repeat_edge(self.image), hl.RDom([(0, 5), (0, 5)])
        self.out[x, y, n] = hl.sum(src[x + r.x - 2, y + r.y - 2, n] * self.taps[r.x, r.y])


def stencil_by_slices(image: Tensor, taps: Tensor) -> Tensor:
    padded, (height, width) = functional.pad(image, (2,) * 4, mode="replicate"), image.shape[1:]
    terms = [
        padded[:, i : i + height, j : j + width] * taps[i, j] for i in range(5) for j in range(5)
    ]
    return sum(terms[1:], terms[0])


def stencil_by_convolution(image: Tensor, taps: Tensor) -> Tensor:
    padded = functional.pad(image, (2,) * 4, mode="replicate")
    return functional.conv2d(padded, taps.expand(len(image), 1, 5, 5), groups=len(image))


@ht.operator("a[I, K], b[J, K] -> out[I, J]")
@hl.generator(name="distances")
class distances:
    a = hl.InputBuffer(None, 2)
    b = hl.InputBuffer(None, 2)
    out = hl.OutputBuffer(None, 2)

    def generate(self) -> None:
        r = hl.RDom([(0, self.a.width())]).x
        difference = self.a[r, y] - self.b[r, x]
        self.out[x, y] = hl.sqrt(hl.sum(difference * difference))


def torch_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] - b).square().sum(-1).sqrt()


def steps(
    ours: Any, theirs: Sequence[Callable[..., Tensor]], *inputs: Tensor
) -> dict[str, Callable[[], object]]:
    """Forward and backward, by our operator and then by each of torch's, compiled."""
    torch.compiler.reset()
    upstream = torch.randn_like(ours(*inputs))

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        fresh = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        leaves = [tensor for tensor in fresh if tensor.requires_grad]
        return torch.autograd.grad(function(*fresh), leaves, upstream)

    for gradient, expected in zip(step(ours), step(theirs[0]), strict=True):
        torch.testing.assert_close(
            gradient, expected, rtol=0, atol=1e-3 * expected.abs().max().item()
        )
    compiled = {f.__name__: partial(step, torch.compile(f, dynamic=False)) for f in theirs}
    return {"ours": partial(step, ours), **compiled}


def races(device: str) -> Iterator[tuple[str, dict[str, Callable[[], object]]]]:
    """Each has about 3 million elements."""
    leaf = partial(torch.randn, device=device, requires_grad=True)
    image, taps = leaf(3, 1024, 1024), leaf(5, 5)
    stencils = [stencil_by_slices, stencil_by_convolution]
    yield "pointwise gate", steps(gate, [torch_gate], image, leaf(image.shape))
    yield "5x5 stencil", steps(stencil, stencils, image, taps.detach())
    yield "5x5 stencil, taps learned", steps(stencil, stencils[1:], image, taps)
    for k in (3, 32):
        points = leaf(1732, k), leaf(1732, k)
        yield f"pairwise distances, K = {k}", steps(distances, [torch_distances], *points)


def speed_row(name: str, contenders: dict[str, Callable[[], object]]) -> list[str]:
    times = race(contenders, seconds=2)
    time_taken, best = times.pop("ours"), min(times.values())
    return [name, f"{time_taken * 1e3:.1f}", f"{best * 1e3:.1f}", f"{best / time_taken:.1f}"]


def main() -> None:
    print_table(
        "No schedule written, 3 million elements, forward and backward",
        ["Operator", "ours (ms)", "torch.compile (ms)", "times faster"],
        [speed_row(name, contenders) for name, contenders in races("cpu")],
    )
