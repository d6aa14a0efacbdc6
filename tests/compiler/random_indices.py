"""Reads and sums at random index expressions, with int arguments, at sizes that overflow 32 bits.

Each formula is written once, for Halide's expressions and for torch's int64 tensors alike.
`python -m tests.compiler.random_indices FIRST LAST` runs a range of seeds, on CUDA if it can.
"""

import random
import sys
import types

import torch
from torch.testing import assert_close

from ..guard_pages import guarded
from .formulas import hl, operator
from .random_programs import run_seeds

TERMS = [
    *("x + k", "x - 3 * k", "x * k + r", "x + r * k", "x * 7919 + r", "x * N // M", "x * x // 4"),
    *("x % 100 + r", "x // k", "x % k - r", "(x + r) * k // 7", "x * y - N", "M - 1 - x + r"),
    *("(x * 73856093) ^ (y * 19349663 + r)", "(x * 40503) >> 4", "(x << 9) + k", "x + r"),
    *("hashed(x + k * y)", "x * M // (k + 1)", "ids[x] + r", "ids[x] * 31", "2 * x + r - k"),
]
BOUNDS = ["clamp({}, N)", "({}) % N", "padded({})", "wrapped({})"]
SHAPES = [(1, 1, 1), (2, 5, 3), (3, 19, 40), (2, 150, 131)]
LARGE_SHAPES = [(2, 70001, 50021), (17, 256, 157), (1, 3001, 200003), (3, 1100, 1001)]

OURS = types.SimpleNamespace(
    clamp=lambda i, n: hl.i32(hl.clamp(i, 0, n - 1)),
    hashed=lambda i: hl.i32((hl.u32(i) * 1664525 + 1013904223) >> 8),
)
THEIRS = types.SimpleNamespace(
    clamp=lambda i, n: i.clamp(0, n - 1),
    hashed=lambda i: (i * 1664525 + 1013904223) % 2**32 >> 8,
)


def recipe(seed):
    draw = random.Random(seed)
    reads = [draw.choice(BOUNDS).format(draw.choice(TERMS)) for _ in range(2)]
    return reads, draw.choice(["1", "3", "k"]), seed % 5 == 4


def as_operator(reads, steps, by_hand):
    x, y = hl.vars("x y")
    types, scalars = {"ids": hl.Int(32)}, {"k": hl.InputScalar(hl.Int(32))}
    options = {"schedule": "manual"} if by_hand else {}

    @operator("a[H, N], ids[M] -> out[H, M]", types, scalars, **options)
    def indexed(g):
        r = hl.RDom([(0, g.k if steps == "k" else int(steps))]).x
        names = {"x": x, "y": y, "r": r, "k": g.k, "N": g.a.width(), "M": g.ids.width()}
        names |= vars(OURS) | {"ids": g.ids}
        names["padded"] = lambda i: hl.BoundaryConditions.constant_exterior(g.a, 0.0)[i, y]
        names["wrapped"] = lambda i: hl.BoundaryConditions.repeat_image(g.a)[i, y]
        first, second = (eval(read, names) for read in reads)
        first, second = (
            v if v.type().is_float() else g.a[v, y] for v in map(as_expr, (first, second))
        )
        g.out[x, y] = hl.sum(first * hl.sqrt(second * second + 1) * (r + 1))
        if by_hand and g.target().has_gpu_feature():
            g.out.gpu_tile(x, hl.Var(), hl.Var(), 32, hl.TailStrategy.GuardWithIf)
        elif by_hand:
            g.out.vectorize(x, 4, hl.TailStrategy.GuardWithIf).parallel(y)

    return indexed


def as_expr(value):
    return value if isinstance(value, hl.Expr) else hl.Expr(value)


def reference(reads, steps, a, ids, k):
    (height, length), count = a.shape, k if steps == "k" else int(steps)
    y, x, r = torch.meshgrid(*map(torch.arange, (height, len(ids), count)), indexing="ij")
    names = {"x": x, "y": y, "r": r, "k": k, "N": length, "M": len(ids), "ids": ids.long()}
    names["padded"] = lambda i: a[y, i.clamp(0, length - 1)] * ((i >= 0) & (i < length))
    names["wrapped"] = lambda i: a[y, i % length]
    first, second = (eval(read, names | vars(THEIRS)) for read in reads)
    first, second = (v if v.is_floating_point() else a[y, v] for v in (first, second))
    return (first * (second * second + 1).sqrt() * (r + 1)).sum(2)


def check_seed(seed, device="cpu"):
    reads, steps, by_hand = recipe(seed)
    op, draw = as_operator(reads, steps, by_hand), random.Random(seed)
    large = [] if device == "cuda" else [draw.choice(LARGE_SHAPES)]
    for number, (height, length, count) in enumerate([*SHAPES, *large]):
        # The same plan must serve a small int and then a large one.
        for k in (
            (2, 100 if count < 2000 else 5)
            if steps == "k"
            else (3, draw.choice([1_000_003, 2**31 - 1]))
        ):
            a, upstream = (torch.randn(height, n, dtype=torch.float64) for n in (length, count))
            ids = torch.randint(-2000, 2000, (count,), dtype=torch.int32)
            expected = reference(reads, steps, a.requires_grad_(), ids, k)
            expected = [expected, *torch.autograd.grad(expected, a, upstream)]
            a, ids, upstream = (
                guarded(t.detach().to(device), number % 2) for t in (a, ids, upstream)
            )
            found = op(a.requires_grad_(), ids, k)
            found = [found, *torch.autograd.grad(found, a, upstream)]
            where = f"{reads} over {steps} at {height, length, count} with k = {k}"
            assert_close(
                found, expected, check_device=False, msg=lambda text, w=where: f"{w}: {text}"
            )


if __name__ == "__main__":
    sys.exit(bool(run_seeds(check_seed, recipe, *map(int, sys.argv[1:]))))
