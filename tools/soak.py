"""Makes a million calls, some of which fail, and checks that memory stays flat. Linux only."""

import gc
import mmap
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import halide as hl
import torch
from torch import Tensor

import halide_torch as ht

CALLS = 1_000_000
CHECKPOINTS = 10
# If one kind of call lost even the smallest heap block each time, that would come to more.
ALLOWED_GROWTH = 1 << 20


@ht.operator("x[N] -> out[N]", backward=False)
@hl.generator(name="checked_steps")
class checked_steps:
    """Can fail inside Halide, while it holds an intermediate."""

    x = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self: Any) -> None:
        i, wave = hl.Var(), hl.Func("wave")
        wave[i] = hl.sin(hl.BoundaryConditions.repeat_edge(self.x)[i])
        self.out[i] = hl.require(self.x[i] >= 0, wave[i + 1] - wave[i])


def failing(call: Callable[[Tensor], object]) -> Callable[[Tensor], None]:
    def expect_failure(x: Tensor) -> None:
        try:
            call(x)
        except RuntimeError:
            return
        sys.exit("error: a call that should fail did not")

    return expect_failure


steps: Any = checked_steps  # mypy does not follow class decorators.
KINDS: list[Callable[[Tensor], object]] = [
    lambda x: ht.add(x, x),
    lambda x: ht.mul(x[::2], 2.5),
    lambda x: ht.muladd(x[:, None], x, 0.5),
    lambda x: ht.add(x, x.double()),
    lambda x: ht.add(x, x, out=torch.empty_like(x)),
    lambda x: ht.muladd(x.requires_grad_(), x, x).sum().backward(),
    steps,
    failing(lambda x: steps(-x)),
    failing(lambda x: ht.add(x, x[1:])),
    failing(lambda x: ht.add(x[1:], 1, out=x[:-1])),
]


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def main() -> None:
    sizes = []
    for checkpoint in range(1, CHECKPOINTS + 1):
        for _ in range(CALLS // CHECKPOINTS // len(KINDS)):
            for kind in KINDS:
                kind(torch.ones(16))  # A fresh tensor, so that a kept reference shows.
        sizes.append(resident_bytes())
        print(
            f"{checkpoint * CALLS // CHECKPOINTS:>9,} calls: {sizes[-1] / 1e6:.2f} MB", flush=True
        )
    growth = sizes[-1] - sizes[0]
    if growth > ALLOWED_GROWTH:
        sys.exit(f"error: memory grew by {growth:,} bytes")
    print(f"Memory is flat: it changed by {growth:,} bytes after the first checkpoint.")


if __name__ == "__main__":
    main()
