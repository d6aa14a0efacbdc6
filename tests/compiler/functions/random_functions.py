"""Random functions, which must agree with their eager form to the second order.

`python -m tests.compiler.functions.random_functions FIRST LAST` tries those seeds.
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

from ..random_programs import run_seeds

MODES = ("constant", "reflect", "replicate", "circular")
SHAPES = [(1, 1), (2, 5), (4, 3), (3, 17)]

# Each step takes two arrays of one shape and a small number, and gives a function of y and x.


def blend(p, q, n):
    function = (F.silu, torch.tanh, F.softplus)[n % 3]
    return lambda y, x: function(p[y, x]) * q[y, x] + 0.1 * x


def stencil(p, q, n):
    wide = lang.pad(p, MODES[n % 4], 0.3)
    return lambda y, x: wide[y - 1, x + n % 3] * q[y, x] + wide[y + 2, 2 * x - 1]


def row_statistic(p, q, n):
    reduce = (lang.sum, lang.logsumexp, lang.amax, lang.amin, lang.prod)[n % 5]
    return lambda y, x: q[y, x] * reduce(p[y, k].sin() for k in lang.range(p.shape[1]))


def triangle(p, q, n):
    def element(y, x):
        steps = lang.range(x + 1) if n % 2 else lang.range((x - 2).clamp(0), x)
        return lang.sum(p[y, k] * q[y, x - k] for k in steps)

    return element


def at_the_best(p, q, n):
    def element(y, x):
        best = (lang.argmin if n % 2 else lang.argmax)(p[:, x])
        return q[best, x] * p[y, x] + lang.topk(q[y], 1)[0][0]

    return element


def gather(p, q, n):
    return lambda y, x: (
        lang.pad(p, MODES[n % 4])[y, x + (q[y, x] * 3 + 0.37).floor().long()] * q[y, x]
    )


def scatter(p, q, n):
    H, W = p.shape
    entries = (
        ((y, (x * n + (q[y, x] > 0.37).long()) % W), p[y, x] * q[y, x])
        for y in lang.range(H)
        for x in lang.range(W)
    )
    total = lang.scatter((H, W), entries)
    return lambda y, x: total[y, x]


def scan_of_rows(p, q, n):
    H, W = p.shape

    def step(state, y):
        row, level = state
        shifted = lang.pad(row, "replicate")
        new = lang.array(W, lambda x: (shifted[x + n % 2] * p[y, x] + level).tanh())
        output = lang.array(W, lambda x: new[x] + lang.sum(row) * q[y, x])
        return (new, level * 0.5 + q[y, 0]), output

    rows = lang.scan(step, (q[0], 0), H, reverse=n > 4)[1]
    return lambda y, x: rows[y, x]


def scan_in_a_scan(p, q, n):
    H, W = p.shape

    def down(above, y):
        def across(left, x):
            return (left * q[y, x].cos() + p[y, x],) * 2

        last, row = lang.scan(across, 0.0, W, reverse=n % 2 == 1)

        def refined(x):
            return lang.scan(lambda v, t: ((v * last).sin() + t, None), row[x], 2)[0]

        return (lang.array(W, lambda x: above[x] * 0.5 + refined(x)),) * 2

    rows = lang.scan(down, lang.array(W, lambda x: 1.0), H)[1]
    return lambda y, x: rows[y, x]


STEPS = [blend, stencil, row_statistic, triangle, at_the_best, gather, scatter]
STEPS += [scan_of_rows, scan_in_a_scan]


def recipe(seed):
    """Each step's name, the earlier array that is its second operand, and its number."""
    draw = random.Random(seed)
    steps = [STEPS[seed % len(STEPS)], *draw.choices(STEPS, k=draw.randint(0, 1))]
    draw.shuffle(steps)
    return [(step, draw.randint(0, i + 1), draw.randint(1, 9)) for i, step in enumerate(steps)]


def derivatives(function, tensors, device):
    a, b, upstream, *directions = (t.to(device, copy=True).requires_grad_() for t in tensors)
    value = function(a, b)
    first = torch.autograd.grad(value, (a, b), upstream, create_graph=True, materialize_grads=True)
    along = sum((g * direction).sum() for g, direction in zip(first, directions, strict=True))
    second = torch.autograd.grad(along, (a, b, upstream), materialize_grads=True)
    return [t.detach().cpu() for t in (value, *first, *second)]


def check_seed(seed, device="cpu"):
    @ht.operator("a[..., H, W], b[H, W] -> out[..., H, W]")
    def random_function(a, b):
        arrays = [b, a]
        for step, other, n in recipe(seed):
            arrays.append(lang.array(a.shape, step(arrays[-1], arrays[other], n)))
        return arrays[-1]

    generator = torch.Generator().manual_seed(seed)
    for shape in SHAPES if device == "cpu" else SHAPES[1:3]:
        shapes = [(2, *shape), shape, (2, *shape), (2, *shape), shape]
        tensors = [torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes]
        expected = derivatives(random_function.eager, tensors, "cpu")
        assert_close(derivatives(random_function, tensors, device), expected, rtol=1e-9, atol=1e-9)


if __name__ == "__main__":
    sys.exit(bool(run_seeds(check_seed, recipe, *map(int, sys.argv[1:]))))
