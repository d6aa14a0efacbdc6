"""Random float32 functions, large enough to get vectors, at their own sizes and at any size.

`python -m tests.compiler.functions.random_layers FIRST LAST` tries those seeds.
"""

import math
import random
import sys

import torch
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

from ..random_programs import run_seeds
from .random_functions import MODES, blend, stencil, triangle

# The second shape gets the kernel for any size, which the others then run.
SHAPES = [(131, 150), (141, 203), (70, 7), (3, 33), (1, 1)]

# Each step also takes the operator's int argument.


def blur(p, q, n, radius):
    wide, taps = lang.pad(p, MODES[n // 7 * 2]), lang.range(-radius, radius + 1)
    rows = lang.array(p.shape, lambda y, x: lang.sum(wide[y, x + i] / (3 + i * i) for i in taps))
    tall = lang.pad(rows)
    return lambda y, x: sum(w * tall[y + j - 2, x] for j, w in enumerate((0.1, 0.2, 0.4, 0.2, 0.1)))


def window(p, q, n, radius):
    wide = lang.pad(lang.array(p.shape, lambda y, x: p[y, x] * q[y, x].tanh()))
    return lambda y, x: lang.sum(
        wide[y + j, x * (1 + n % 2) + i] * (q[0, 0] + i - j) / 9
        for j in lang.range(-1, 2)
        for i in lang.range(-1, n % 3 + 1)
    )


def softmax(p, q, n, radius):
    def element(y, x):
        line, k = (p[y], x) if n % 2 else (p[:, x], y)
        top = lang.amax(line)
        total = lang.sum(((line[i] - top) * 0.7).exp() for i in lang.range(line.shape[0]))
        weight = ((line[k] - top) * 0.7).exp()
        return (weight / total * 9, weight / (total + 1), line[k] - top - total.log())[n % 3]

    return element


def normalized(p, q, n, radius):
    H, W = p.shape

    def mean(f, y):
        if n % 2:
            return lang.sum(f(y, i) for i in lang.range(W)) / W
        return lang.sum(f(j, i) for j in lang.range(H) for i in lang.range(W)) / (H * W)

    def element(y, x):
        centre = mean(lambda j, i: p[j, i], y)
        spread = mean(lambda j, i: (p[j, i] - centre) ** 2, y)
        return (p[y, x] - centre) * (spread + radius).rsqrt() * q[0, x]

    return element


def attention(p, q, n, radius):
    H, W = p.shape
    dots = lang.array((H, H), lambda y, j: lang.sum(p[y, i] * q[j, i] for i in lang.range(W)) / W)
    shares = lang.array((H, H), lambda y, j: (dots[y, j] - lang.logsumexp(dots[y])).exp())
    return lambda y, x: lang.sum(shares[y, j] * q[j, x] for j in lang.range(H))


def polynomial(p, q, n, radius):
    def element(y, x):
        a, b = p[y, x].clamp(-2, 2), q[y, x].tanh()
        terms = (a * b + a, a * 0.5 - a * b + b * b, (a * 2 - 1) * 0.3 + b, torch.lerp(a, b, b))
        value = terms[n % 4] * terms[n % 3] + (b * b + 1) ** (0.3 * radius) - a * terms[n % 2]
        return torch.where(value.isnan(), 7, value / 4) if n > 5 else value / 4

    return element


def resampled(p, q, n, radius):
    wide = lang.pad(p, MODES[n % 2 * 2])

    def element(y, x):
        place = x * 0.75 + y * 0.125 + radius * 0.5
        cell = place.floor().long()
        return torch.lerp(wide[y, cell], wide[y, cell + 1], (place - cell).type_as(q[y, x]))

    return element


def without_an_int(step):
    return lambda p, q, n, radius: step(p, q, n)


WITH_AN_INT = (blur, window, softmax, normalized, attention, polynomial, resampled)
STEPS = {step.__name__: step for step in WITH_AN_INT}
STEPS |= {step.__name__: without_an_int(step) for step in (blend, triangle, stencil)}


def recipe(seed):
    """Each step's name, the earlier array that is its second operand, and its number."""
    draw, names = random.Random(seed), list(STEPS)
    steps = [names[seed % len(names)], *draw.choices(names, k=draw.randint(1, 2))]
    draw.shuffle(steps)
    return [(step, draw.randint(0, i + 1), draw.randint(1, 9)) for i, step in enumerate(steps)]


def with_gradients(function, tensors, **conversion):
    a, b, upstream = (t.to(**conversion, copy=True).requires_grad_() for t in tensors)
    value = function(a, b, 2)
    gradients = torch.autograd.grad(value, (a, b), upstream, materialize_grads=True)
    return [t.detach().cpu().double() for t in (value, *gradients)]


def check_seed(seed, device="cpu"):
    @ht.operator("a[H, W], b[H, W] -> out[H, W]")
    def random_layers(a, b, radius: int):
        arrays = [b, a]
        for step, other, n in recipe(seed):
            arrays.append(lang.array(a.shape, STEPS[step](arrays[-1], arrays[other], n, radius)))
        return arrays[-1]

    generator = torch.Generator().manual_seed(seed)
    for shape in SHAPES:
        tensors = torch.randn(3, *shape, generator=generator)
        expected = with_gradients(random_layers.eager, tensors, dtype=torch.float64)
        found = with_gradients(random_layers, tensors, device=device)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, rtol=0, atol=1e-4 * (1 + theirs.abs().max().item()))
        a, b = tensors[:2]
        a[-1, -1] = math.nan
        found = random_layers(a.to(device), b.to(device), 2).cpu()
        assert torch.equal(found.isnan(), random_layers.eager(a, b, 2).isnan())


if __name__ == "__main__":
    sys.exit(bool(run_seeds(check_seed, recipe, *map(int, sys.argv[1:]))))
