"""Each function in the table has torch's values, dtypes and gradients."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halide_torch as ht
from halide_torch._compiler.frontend.functions.pointwise import FUNCTIONS

pytestmark = pytest.mark.compiler

UNARY = """sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf sigmoid log1p expm1
exp log rsqrt reciprocal exp2 log2 log10 frac logit floor ceil round trunc relu neg positive abs
sign square nan_to_num isnan isinf isfinite logical_not zeros_like ones_like detach"""
BINARY = """add sub mul div true_divide pow atan2 maximum minimum max min logaddexp hypot xlogy fmod
remainder floor_divide lt le gt ge eq ne logical_and logical_or logical_xor clamp_min clamp_max"""
ACTIVATIONS = """silu mish logsigmoid softsign leaky_relu elu relu6 hardsigmoid hardswish gelu
softplus hardtanh"""
ON_INTEGERS = """add sub mul div floor_divide remainder fmod maximum minimum lt eq bitwise_and
bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"""


def unary(function):
    return lambda a, b: function(a)


FLOAT_CASES = {
    **{name: unary(getattr(torch, name)) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{name: unary(getattr(F, name)) for name in ACTIVATIONS.split()},
    "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "elu of 2": lambda a, b: F.elu(a, 2.0),
    "where": lambda a, b: torch.where(a > b, a, 0.1),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, 0.1),
    "clamp": lambda a, b: a.clamp(b, torch.ones_like(b)),
    "clamp to numbers": lambda a, b: a.clamp(-1, 2.5),
    "lerp": lambda a, b: torch.lerp(a, b, 0.7),
    "full_like": lambda a, b: torch.full_like(a, 0.1),
    "type_as": lambda a, b: (a > 0).type_as(b),
    "to": lambda a, b: (a > 0).to(b.dtype),
    "operators": lambda a, b: 2 ** (-a).clamp(max=9) + 1 / b - (3 - a) * +b,
}
INTEGER_CASES = {
    **{name: getattr(torch, name) for name in ON_INTEGERS.split()},
    **{name: unary(getattr(torch, name)) for name in ("abs", "neg", "sign", "relu", "bitwise_not")},
    **{
        name: lambda a, b, name=name: getattr(a, name)()
        for name in ("float", "double", "long", "int", "short", "char", "byte", "bool")
    },
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "cube": lambda a, b: a**3,
    "clamp": lambda a, b: a.clamp(b, torch.full_like(b, 4)),
    "bytes wrap": lambda a, b: a.byte() * 77 + b.byte(),
    "fmod of the least": lambda a, b: (a.char() * 0 - 127 - 1).fmod(5),
    "mixed widths": lambda a, b: a.byte() * b.char(),
    "bools": lambda a, b: ((a > 0) + (b > 0)) ^ ((a > 3) * (b < 2)) | ~(a != b),
}


def each_of(cases, dtype):
    """One operator for all, since compiling is the slow part. Row k has case k."""

    @ht.operator(f"a[K, N]{dtype}, b[K, N]{dtype} -> out[K, N]" + ":float64" * bool(dtype))
    def table(a, b):
        def element(k, i):
            result = 0
            for number, case in enumerate(cases.values()):
                value = case(a[k, i], b[k, i])
                kinds[number] = value.dtype
                result += torch.where(k == number, value.double() if dtype else value, 0)
            return result

        return element

    kinds = {}
    return table, kinds


def pairs(values, cases, dtype):
    grid = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T
    return [each.repeat(len(cases), 1) for each in grid]


def test_the_cases_and_the_docs_cover_the_table():
    assert FUNCTIONS.keys() <= FLOAT_CASES.keys() | INTEGER_CASES.keys()
    manual = (inspect.getfile(ht).rpartition("halide_torch")[0]) + "docs/functions.md"
    with open(manual, encoding="utf-8") as file:
        text = file.read()
    assert [name for name in FUNCTIONS if f"`{name}`" not in text] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_of_floats(dtype):
    values = [0.0, 1e-12, 0.3, 1.0, 2.5, 3.0, 7.0, 30.0, math.inf]
    a, b = pairs([*values, *(-v for v in values[1:]), math.nan], FLOAT_CASES, dtype)
    found = each_of(FLOAT_CASES, "")[0](a, b)
    wrong = []
    for row, (name, case) in zip(found, FLOAT_CASES.items(), strict=True):
        expected, tolerance = case(a[0], b[0]).to(dtype), 16 * torch.finfo(dtype).eps
        # torch's own kernels for these disagree with one another at infinity.
        known = a[0].isfinite() if name in ("gelu", "lerp") else torch.ones_like(row).bool()
        floor = 0 if name in ("log1p", "expm1", "tanh", "sin") else tolerance
        close = torch.isclose(row, expected, tolerance, floor, equal_nan=True) | ~known
        if not close.all():
            wrong.append((name, *(t[~close][0].item() for t in (a[0], b[0], row, expected))))
    assert not wrong, str(wrong)


def test_gradients_of_floats_at_ties_too():
    cases = {name: case for name, case in FLOAT_CASES.items() if name != "floor_divide"}
    if torch.func.grad(lambda a: a.clamp(0))(torch.zeros(())):  # An older torch, with other ties.
        cases = {name: case for name, case in cases.items() if "clamp" not in name}
    a, b = pairs([0.0, 0.3, -0.3, 1.0, -1.0, 2.5, 3.0, -3.0, 6.0], cases, torch.float64)
    leaves = a.requires_grad_(), b.requires_grad_()
    ours = torch.autograd.grad(each_of(cases, "")[0](a, b).sum(), leaves)
    values = torch.stack([case(a[k], b[k]) for k, case in enumerate(cases.values())])
    theirs = torch.autograd.grad(values.sum(), leaves)
    wrong = []
    for found, expected in zip(ours, theirs, strict=True):
        close = torch.isclose(found, expected, 1e-7, 1e-12) | ~(expected + values).isfinite()
        for k, name in enumerate(cases):
            if not close[k].all():
                wrong.append((name, *(t[k][~close[k]][0].item() for t in (a, b, found, expected))))
    assert not wrong, str(wrong)


def test_integers(device):
    a, b = pairs([1, 2, 7, 70, 300, -1, -2, -7, 2**40], INTEGER_CASES, torch.int64)
    table, kinds = each_of(INTEGER_CASES, ":int64")
    found = table(a.to(device), b.to(device)).cpu()
    for number, (name, case) in enumerate(INTEGER_CASES.items()):
        expected = case(a[0], b[0])
        assert_close(
            found[number], expected.double(), rtol=1e-7 * (name == "div"), atol=0, msg=name
        )
        assert kinds[number] == expected.dtype or name == "div"
