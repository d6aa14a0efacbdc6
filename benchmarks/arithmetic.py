"""add and muladd, through the public functions."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import halide_torch as ht

from .race import print_table, race

Contenders = dict[str, Callable[[], object]]
COLUMNS = ("ours", "eager", "torch.compile")


def eager_add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def eager_muladd(a: Tensor, b: Tensor, c: Tensor | float) -> Tensor:
    return a * b + c


def add_contenders(a: Tensor, b: Tensor) -> Contenders:
    return {
        "ours": partial(ht.add, a, b),
        "eager": partial(torch.add, a, b),
        "torch.compile": partial(torch.compile(eager_add, dynamic=False), a, b),
    }


def out_contenders(*shape: int) -> Contenders:
    a, b, out = (torch.randn(shape) for _ in range(3))
    return {"ours": partial(ht.add, a, b, out=out), "eager": partial(torch.add, a, b, out=out)}


def shapes_in_turn(count: int) -> Contenders:
    """Each time is that of all the calls."""
    rows = [torch.randn(size + 1) for size in range(count)]
    return {
        "ours": lambda: [ht.add(row, row) for row in rows],
        "eager": lambda: [torch.add(row, row) for row in rows],
    }


def muladd_contenders(size: int, c: float | None = None, backward: bool = False) -> Contenders:
    tensors = [torch.randn(size, requires_grad=backward) for _ in range(2 if c else 3)]
    operands: list[Tensor | float] = [*tensors, *([c] if c else [])]
    upstream = torch.randn(size)

    def contender(function: Callable[..., Tensor]) -> Callable[[], object]:
        if backward:
            return lambda: torch.autograd.grad(function(*operands), tensors, upstream)
        return partial(function, *operands)

    return {
        "ours": contender(ht.muladd),
        "eager": contender(eager_muladd),
        "torch.compile": contender(torch.compile(eager_muladd, dynamic=False)),
    }


def table(title: str, cases: dict[str, Callable[[], Contenders]]) -> None:
    rows = []
    for name, make in cases.items():
        torch.compiler.reset()
        times = race(make(), seconds=1.5)
        ours = times["ours"]
        others = [
            f"{times[c] * 1e6:,.1f} ({ours / times[c]:.2f})" if c in times else ""
            for c in COLUMNS[1:]
        ]
        rows.append([name, f"{ours * 1e6:,.1f}", *others])
    print_table(f"{title}: microseconds (our time / theirs)", ["Case", *COLUMNS], rows)


def large(title: str) -> None:
    size = 2**24 + 1
    table(
        title,
        {
            "add": lambda: add_contenders(torch.randn(size), torch.randn(size)),
            "muladd, forward and backward": lambda: muladd_contenders(size, backward=True),
        },
    )


def gradients_table() -> None:
    rows = []
    for size in (64, 2**18, 2**24):
        tensors = [torch.randn(size, requires_grad=True) for _ in range(3)]
        upstream = torch.randn(size)

        def step(module: ht.nn.MulAdd, tensors: list[Tensor], upstream: Tensor) -> object:
            return torch.autograd.grad(module(*tensors), tensors, upstream)

        modules = (ht.nn.MulAdd(), ht.nn.MulAdd("manual"), ht.nn.MulAdd("derived"))
        times = race({str(m.gradient): partial(step, m, tensors, upstream) for m in modules})
        rows.append([f"{size:,}", *(f"{time * 1e6:,.1f}" for time in times.values())])
    header = ["Elements", "None", "manual", "derived"]
    print_table("ht.nn.MulAdd by gradient, forward and backward: microseconds", header, rows)


def allocation_report() -> None:
    tensors = [torch.randn(2**24, requires_grad=True) for _ in range(3)]
    upstream = torch.randn(2**24)
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(ht.muladd(*tensors), tensors, upstream)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events() or ())
    print(f"\nmuladd and its backward at 2^24 allocate {allocated / upstream.nbytes:.2f} tensors.")


def main() -> None:
    def odd(dtype: torch.dtype = torch.float32, offset: int = 0) -> Tensor:
        return torch.randn(offset + 517 * 509, dtype=dtype)[offset:].view(517, 509)

    table(
        "64 elements",
        {
            "add": lambda: add_contenders(torch.randn(64), torch.randn(64)),
            "add, out=": lambda: out_contenders(64),
            "add, 250 shorter and longer shapes in turn": lambda: shapes_in_turn(250),
            "add, 300 in turn": lambda: shapes_in_turn(300),
            "muladd": lambda: muladd_contenders(64),
            "muladd, c a number": lambda: muladd_contenders(64, c=0.5),
            "muladd, forward and backward": lambda: muladd_contenders(64, backward=True),
        },
    )
    table(
        "517x509 elements",
        {
            "add": lambda: add_contenders(odd(), odd()),
            "add, 100,001 elements": lambda: add_contenders(*(torch.randn(100_001) for _ in "ab")),
            "add, out=": lambda: out_contenders(517, 509),
            "muladd": lambda: muladd_contenders(517 * 509),
            "add, float16": lambda: add_contenders(odd(torch.half), odd(torch.half)),
            "add, bfloat16": lambda: add_contenders(odd(torch.bfloat16), odd(torch.bfloat16)),
            "add, unaligned": lambda: add_contenders(odd(offset=1), odd(offset=3)),
            "add, row broadcast": lambda: add_contenders(odd(), torch.randn(509)),
            "add, column broadcast": lambda: add_contenders(odd(), torch.randn(517, 1)),
            "add, both transposed": lambda: add_contenders(odd().t(), odd().t()),
            "add, one transposed": lambda: add_contenders(odd(), torch.randn(509, 517).t()),
            "add, `[:, ::2]`": lambda: add_contenders(*torch.randn(2, 517, 1018)[..., ::2]),
        },
    )
    large("2^24 elements")
    # Torch reads this switch once, so it takes another process.
    script = (
        f"import torch; torch.set_num_threads({torch.get_num_threads()});"
        "from benchmarks.arithmetic import large; large('2^24 elements, THP_MEM_ALLOC_ENABLE=1')"
    )
    environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    gradients_table()
    allocation_report()
