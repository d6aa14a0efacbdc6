"""Halide's float functions have torch's values, under either kind of schedule."""

import math

import pytest
import torch
from torch.testing import assert_close

from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler

x = hl.Var("x")
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 0.1, 88.5, 1.0001, 5e7, 1e10, 1.5e9, 3e38, 1e-30, math.inf]
FUNCTIONS = {
    "exp": (lambda a, b: hl.exp(a), lambda a, b: a.exp()),
    "log": (lambda a, b: hl.log(a), lambda a, b: a.log()),
    "pow": (lambda a, b: hl.pow(a, b), torch.pow),
    "root": (lambda a, b: a**0.5, lambda a, b: a**0.5),
    "min": (lambda a, b: hl.min(a, b), torch.minimum),
    "max": (lambda a, b: hl.max(a, b), torch.maximum),
    "relu": (lambda a, b: hl.max(0, a), lambda a, b: a.relu()),
    "clamp": (lambda a, b: hl.clamp(a, 0, hl.abs(b)), lambda a, b: a.clamp(0).minimum(b.abs())),
    "at_most": (lambda a, b: hl.cast(a.type(), a <= b), lambda a, b: (a <= b).double()),
    "mod": (lambda a, b: a % b, lambda a, b: remainder(a, b)),
    "mod3": (lambda a, b: a % 3, lambda a, b: remainder(a, torch.full_like(a, 3))),
}


def remainder(a, b):
    """Torch's vectors give up where the quotient overflows; Python's is exact."""
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return a.new_tensor([p % q if q and math.isfinite(p) else math.nan for p, q in pairs])


def scheduled(g, outputs):
    for output in outputs:
        if g.target().has_gpu_feature():
            output.gpu_tile(x, hl.Var(), hl.Var(), 32, hl.TailStrategy.GuardWithIf)
        else:
            output.vectorize(x, 8, hl.TailStrategy.GuardWithIf)


@pytest.mark.parametrize("schedule", [None, "manual"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_pair_of_special_values(dtype, schedule, device):
    outputs = ", ".join(f"{name}_of[N]" for name in FUNCTIONS)

    @operator(f"a[N], b[N] -> {outputs}", schedule=schedule)
    def functions(g):
        for name, (ours, _) in FUNCTIONS.items():
            getattr(g, f"{name}_of")[x] = ours(g.a[x], g.b[x])
        scheduled(g, [getattr(g, f"{name}_of") for name in FUNCTIONS if schedule])

    wide = [1e300, 3e-310] if dtype == torch.float64 else [1e-42] * (device == "cpu")
    values = torch.tensor([*SPECIAL, *wide], dtype=dtype)
    values = torch.cat([values, -values, values.new_tensor([math.nan])])
    a, b = (each.contiguous() for each in torch.cartesian_prod(values, values).T)
    found = functions(a.to(device), b.to(device))
    for (name, (_, theirs)), ours in zip(FUNCTIONS.items(), found, strict=True):
        expected, tolerance = theirs(a.double(), b.double()).to(dtype), 8 * torch.finfo(dtype).eps
        assert_close(
            {name: ours.cpu()},
            {name: expected},
            rtol=0 if "mod" in name else tolerance,
            atol=0 if "mod" in name else torch.finfo(dtype).tiny,
            equal_nan=True,
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_nan_survives_rounding_to_half_precision(dtype, device):
    @operator("a[N], b[N] -> out[N]")
    def larger(g):
        g.out[x] = hl.max(g.a[x], g.b[x])

    a = torch.tensor([1, math.nan, -2, math.nan, 3] * 9, dtype=dtype)
    found = larger(a.to(device), a.roll(1).to(device))
    assert_close(found.cpu(), a.maximum(a.roll(1)), equal_nan=True)


def test_a_nan_wins_a_reduction(device):
    @operator("a[N, W] -> most[N], least[N]")
    def extremes(g):
        r = hl.RDom([(0, g.a.width())]).x
        g.most[x], g.least[x] = hl.maximum(g.a[r, x]), hl.minimum(g.a[r, x])

    a = torch.randn(71, 70).fill_diagonal_(math.nan)
    found = extremes(a.to(device))
    assert_close(found, (a.amax(1), a.amin(1)), equal_nan=True, check_device=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", [None, "manual"])
def test_a_python_float_has_the_kernels_precision(schedule):
    from halide import select

    @operator(
        "a[N], single[N] -> out[N], narrow[N]",
        dict.fromkeys(("single", "narrow"), hl.Float(32)),
        schedule=schedule,
    )
    def literals(g):
        a, total = g.a[x], hl.Func()
        total[x] = 0.1
        total[x] += 0.3 * a + x * 0.7 + hl.pow(2.1, a) + 2**a + hl.clamp(a, 0.3, 0.6)
        padded = hl.BoundaryConditions.constant_exterior(g.a, 0.9)[x + 1]
        g.out[x] = total[x] + select(a > 0.2, 0.1, 1e-50) / hl.sqrt(g.a.width()) + padded
        g.narrow[x] = hl.select(x * 0.1 > 0, g.single[x] * 0.1, x * 0.1 + 0.2)

    a, i = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64), torch.arange(3.0).double()
    out, narrow = literals(a, torch.ones(3))
    total = 0.1 + 0.3 * a + i * 0.7 + 2.1**a + 2**a + a.clamp(0.3, 0.6)
    expected = total + (a > 0.2).double() * 0.1 / math.sqrt(3) + a.new_tensor([0.5, 0.9, 0.9])
    assert_close(out, expected, rtol=1e-15, atol=0)
    assert_close(narrow, torch.tensor([0.2, 0.1, 0.1]))


@pytest.mark.parametrize("schedule", [None, "manual"])
def test_a_running_sum_and_its_gradient_are_as_accurate_as_torchs(schedule):
    @operator("a[N] -> out[N]", schedule=schedule)
    def cumsum(g):
        r = hl.RDom([(1, g.a.width() - 1)]).x
        g.out[x] = g.a[x]
        g.out[r] += g.out[r - 1]

    assert cumsum(torch.ones(5)).tolist() == [1, 2, 3, 4, 5]
    a = torch.full((10**6,), 0.1)
    assert torch.equal(cumsum(a), a.cumsum(0))
    assert torch.equal(*gradients(lambda a: cumsum(a) * 0.1, a), a.cumsum(0).flip(0))
