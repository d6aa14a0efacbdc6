"""Composes programs from random_steps.py, and compares every derivative with torch's.

`python -m tests.compiler.random_programs FIRST LAST` runs a range of seeds, on CUDA if it can.
"""

import contextlib
import random
import sys
import time
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import halide_torch as ht
from halide_torch._spec.sizes import ANY, widened

from .. import simulator
from ..guard_pages import guarded
from .random_steps import SCALAR_STEPS, STEPS, Context, hl, x, y

SHAPES = [(1, 1), (1, 4), (3, 1), (2, 2), (5, 7), (3, 19)]


def recipe(seed):
    """Each step's name, operands and parameter, and whether it runs down the columns."""
    draw, steps = random.Random(seed), []
    structural = [name for name in STEPS if name not in SCALAR_STEPS]
    for position in range(2, 2 + draw.randint(2, 4)):
        name = draw.choice(SCALAR_STEPS if draw.random() < 0.3 else structural)
        operands = draw.sample([position - 1, draw.randrange(position - 1)], 2)
        steps.append((name, *operands, draw.randint(1, 3), draw.random() < 0.4))
    return steps


def transposed(func):
    result = hl.Func()
    result[x, y] = func[y, x]
    return result


def as_operator(steps):
    @ht.operator("a[H, W], b[H, W], k[H, W] -> out[H, W]")
    @hl.generator(name="random_program")
    class random_program:
        a = hl.InputBuffer(None, 2)
        b = hl.InputBuffer(None, 2)
        k = hl.InputBuffer(hl.Int(32), 2)
        out = hl.OutputBuffer(None, 2)

        def generate(self):
            funcs = [hl.Func(self.a), hl.Func(self.b)]
            for name, first, second, p, down in steps:
                turn = transposed if down else lambda func: func
                sizes = (self.a.width(), self.a.height())[:: -1 if down else 1]
                operands = map(turn, (funcs[first], funcs[second], hl.Func(self.k)))
                context = Context(*operands, *sizes, p, self.a.type())
                funcs.append(turn(context.func(STEPS[name][0](context))))
            self.out[x, y] = funcs[-1][x, y] + funcs[-2][x, y]

    return random_program


def as_torch(steps):
    def reference(a, b, k):
        values = [a, b]
        for name, first, second, p, down in steps:
            turn = torch.t if down else lambda tensor: tensor
            operands = map(turn, (values[first], values[second], k.long()))
            values.append(turn(STEPS[name][1](*operands, p)))
        return values[-1] + values[-2]

    return reference


def derivatives(function, a, b, k, upstream, directions):
    leaves = [guarded(t, len(a) % 2).detach().requires_grad_() for t in (a, b, upstream)]
    value = function(*leaves[:2], k)
    first = torch.autograd.grad(
        value, leaves[:2], leaves[2], create_graph=True, materialize_grads=True
    )
    along = sum((g * d).sum() for g, d in zip(first, directions, strict=True)) + 0 * leaves[2].sum()
    second = torch.autograd.grad(along, leaves, materialize_grads=True)
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, (a, b), directions)
        tangent = forward_ad.unpack_dual(function(*duals, k)).tangent
    return {"value": value, "gradient": first, "tangent": tangent, "second order": second}


def check(steps, device="cpu", shapes=SHAPES):
    op, reference = as_operator(steps), as_torch(steps)
    draw = torch.Generator().manual_seed(0)
    for shape in shapes:
        a, b, upstream, *directions = torch.randn(5, *shape, dtype=torch.float64, generator=draw)
        k = torch.randint(-1, max(shape) + 1, shape, dtype=torch.int32, generator=draw)
        expected = derivatives(reference, a, b, k, upstream, directions)
        moved = [tensor.to(device) for tensor in (a, b, k, upstream, *directions)]
        actual = derivatives(op, *moved[:4], moved[4:])
        assert_close(
            actual,
            expected,
            check_device=False,
            rtol=1e-6,
            atol=1e-8,
            msg=lambda text, shape=shape: f"{steps} at {shape}: {text}",
        )


def drawn_schedules(seed):
    """Half of the scheduler's decisions go to any option, whatever it costs."""

    def pick(self, question, costs):
        draw = random.Random(f"{seed} {question}")
        return draw.choice(list(costs)) if draw.random() < 0.5 else min(costs, key=costs.get)

    return mock.patch("halide_torch._compiler.rewrites.choices.Choices.pick", pick)


def kernels_for(exact):
    """As large calls get: for their very sizes, or for sizes like theirs."""

    def size_class(self, sizes):
        self._seen[:], self._made[:] = [dict(sizes)], []
        own = tuple((s, size, size) for s, size in sizes.items())
        if exact or sum(sizes.values()) % 2:
            return widened(own, sizes if exact else ())
        self._made.append(tuple((s, 1, ANY) for s in sizes))
        return self._made[0]

    return mock.patch("halide_torch._spec.sizes.SizeClasses.of", size_class)


def check_seed(seed, device="cpu"):
    """Odd seeds draw their schedules. Two seeds in three get kernels for one class of sizes."""
    with drawn_schedules(seed) if seed % 2 else contextlib.nullcontext():
        if seed % 3 == 1:
            return check(recipe(seed), device, SHAPES if device == "cpu" else SHAPES[:-1:2])
        shapes = [(2, 70), (70, 3), (17, 19), (1, 33), (16, 32), (4, 12), (66, 130), (5, 300)]
        if simulator.is_active():  # Still more than a block's threads, in a fifth of the pairs.
            shapes[-1] = (5, 140)
        with kernels_for(exact=seed % 9 != 2):
            check(recipe(seed), device, [random.Random(seed).choice(shapes)])


def run_seeds(check_seed, recipe, first, last):
    failures, device = 0, "cuda" if torch.cuda.is_available() else "cpu"
    if simulator.is_active():
        simulator.install_torch_kernels()
    for seed in range(first, last + 1):
        start, verdict = time.perf_counter(), "ok"
        try:
            check_seed(seed, device)
        except (AssertionError, RuntimeError) as error:
            failures, verdict = failures + 1, f"FAILED {recipe(seed)}\n{error}"
        print(f"{seed}: {time.perf_counter() - start:.0f} s {verdict}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(run_seeds(check_seed, recipe, *map(int, sys.argv[1:]))))
