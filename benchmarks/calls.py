"""What a call costs beside its kernel: small tensors, vmap and channels-last."""

from collections.abc import Callable
from functools import partial
from typing import Any

import halide as hl
import torch
import torch.nn.functional as F
from torch import Tensor

import halide_torch as ht

from .formulas import along, c, formula, n, x, y
from .race import print_table, race


@formula("a[N, W] -> out[N, W // 2]")
def halved(g: Any) -> None:
    g.out[x, n] = (g.a[2 * x, n] + g.a[2 * x + 1, n]) / 2


@formula("a[W] -> out[W]")
def centred(g: Any) -> None:
    g.out[x] = g.a[x] - hl.sum(g.a[along(g.a, 0).x])


@formula("a[N, W] -> out[N, W]")
def centred_rows(g: Any) -> None:
    g.out[x, n] = g.a[x, n] - hl.sum(g.a[along(g.a, 0).x, n])


@formula("image[N, C, H, W] -> out[N, C, H, W]", memory_format=torch.preserve_format)
def blurred(g: Any) -> None:
    source = hl.BoundaryConditions.repeat_edge(g.image)
    g.out[x, y, c, n] = sum(source[x + i, y + j, c, n] for i in (-1, 0, 1) for j in (-1, 0, 1)) / 9


def step(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Callable[[], object]:
    leaf = tensor.detach().requires_grad_()
    upstream = torch.randn_like(function(leaf))
    return lambda: torch.autograd.grad(function(leaf), leaf, upstream)


def main() -> None:
    row, rows, long = torch.randn(1, 64), torch.randn(256, 64), torch.randn(2**18)
    pairs: dict[str, tuple[Callable[[], object], ...]] = {
        "add on 64 elements | torch.add": (partial(ht.add, row, row), partial(torch.add, row, row)),
        "add on 2^18 | torch.add": (partial(ht.add, long, long), partial(torch.add, long, long)),
        "pooling 64 elements | torch.add": (partial(halved, row), partial(torch.add, row, row)),
        "the same with backward | avg_pool1d": (
            step(halved, row),
            step(lambda a: F.avg_pool1d(a, 2), row),
        ),
    }
    for width in (64, 1024):
        rows = torch.randn(256, width)
        batched = partial(torch.vmap(centred), rows), partial(centred_rows, rows)
        pairs[f"vmap over 256 rows of {width} | a batch dimension"] = batched
    pairs["torch's own vmap over 256 rows of 64 | a batch dimension"] = (
        partial(torch.vmap(torch.neg), rows[:, :64].contiguous()),
        partial(torch.neg, rows[:, :64].contiguous()),
    )
    for shape in ((4, 3, 512, 512), (4, 64, 128, 128)):
        image = torch.randn(shape)
        last = image.contiguous(memory_format=torch.channels_last)
        name = f"a stencil on {list(shape)}, channels-last, with backward | contiguous"
        pairs[name] = step(blurred, last), step(blurred, image)

    def cells(name: str) -> list[str]:
        first, second = race(dict(zip("ab", pairs[name], strict=True)), seconds=2).values()
        return [name, f"{first * 1e6:,.1f}", f"{second * 1e6:,.1f}", f"{first / second:.2f}"]

    header = ["Call", "Against", "µs", "against, µs", "ratio"]
    print_table("What a call costs", header, map(cells, pairs))
