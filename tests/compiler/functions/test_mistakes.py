"""A mistake raises with the user's own line, and says the cure."""

import math
import traceback
from itertools import accumulate

import pytest
import torch

import halide_torch as ht
from halide_torch import lang

pytestmark = pytest.mark.compiler

OUTSIDE = torch.ones(5)


def steps(a, N):
    total = 0
    for i in lang.range(N):
        total = total + a[i]
        yield total


MISTAKES = [
    (lambda a, ids, i, N: a[i] if a[i] > 0 else 0, "Use torch.where"),
    (lambda a, ids, i, N: max(a[i], 0), "torch.maximum"),
    (lambda a, ids, i, N: a[min(N, 3) - 1], "keyword-only"),
    (lambda a, ids, i, N: lang.sum(a[j] for j in lang.range(N) if j < i), "Use torch.where"),
    (lambda a, ids, i, N: sum(a[j] for j in lang.range(N)), r"built-in such as sum.*lang\.sum\("),
    (lambda a, ids, i, N: lang.sum([a[j] for j in lang.range(N)]), "a list"),
    (
        lambda a, ids, i, N: lang.sum(a[j] * k for k, j in enumerate(lang.range(N))),
        "cannot go through",
    ),
    (lambda a, ids, i, N: lang.sum(steps(a, N)), r"generator function.*lang\.scan"),
    (lambda a, ids, i, N: next(a[j] for j in lang.range(N)), "left early|outside the loop"),
    (lambda a, ids, i, N: sum(a[j] for j in range(N)), r"Use lang\.range"),
    (lambda a, ids, i, N: lang.amax(accumulate(a[j] for j in lang.range(N))), "wrapped around"),
    (
        lambda a, ids, i, N: lang.sum(k * v for k, v in enumerate(a[j] for j in lang.range(N))),
        "wrapped around",
    ),
    (lambda a, ids, i, N: lang.sum((i := i + a[j]) for j in lang.range(N)), "no :="),
    (lambda a, ids, i, N: ids[i].byte() < 300, r"300 does not fit the uint8.*\.long"),
    (lambda a, ids, i, N: a[i].round(decimals=2), "round does not take 'decimals'"),
    (lambda a, ids, i, N: torch.max(a[i], 0), "needs two values. Use clamp"),
    (lambda a, ids, i, N: math.exp(a[i]), "in place of float, int or math"),
    (lambda a, ids, i, N: torch.cumsum(a[i], 0), "torch's cumsum cannot.*pointwise"),
    (lambda a, ids, i, N: a[i].add_(1), "never change; use add"),
    (lambda a, ids, i, N: torch.softmax(a, 0), "'a' is an array.*Index it"),
    (lambda a, ids, i, N: a * 2, "'a' is an array.*Index it"),
    (lambda a, ids, i, N: a.sum(), "'a' has .shape and .ndim, and no .sum"),
    (lambda a, ids, i, N: a[i, 0], "'a' has 1 dimensions, and got 2"),
    (lambda a, ids, i, N: a[1:][i], "one integer for each axis"),
    (lambda a, ids, i, N: a[i + 1], r"axis N of 'a' is read past its end.*lang\.pad"),
    (lambda a, ids, i, N: a[-1], "axis N of 'a' is read before its start.*from the end"),
    (lambda a, ids, i, N: a[i / 2], "axis N of 'a' needs an integer, got float"),
    (lambda a, ids, i, N: a[ids[i]], "axis N of 'a' is read at an index that has no bound. Clamp"),
    (lambda a, ids, i, N: lang.sum(a[j] for j in lang.range(ids[i])), "no bound. Clamp them"),
    (lambda a, ids, i, N: lang.array(i, lambda j: a[j])[0], "a size must be made of sizes"),
    (lambda a, ids, i, N: a[i] * OUTSIDE, "tensor from outside"),
    (lambda a, ids, i, N: OUTSIDE[i], "tensor from outside"),
    (lambda a, ids, i, N: lang.topk(a, N)[0][0], "k must be a Python int"),
    (lambda a, ids, i, N: lang.scan(lambda h, t: h, 0.0, N)[0], "must return a pair"),
]


@pytest.mark.parametrize(("mistake", "cure"), MISTAKES)
def test_in_the_body(mistake, cure):
    @ht.operator("a[N], ids[N]:int64 -> out[N]")
    def wrong(a, ids):
        return lambda i: mistake(a, ids, i, a.shape[0])

    with pytest.raises(Exception, match=cure) as caught:
        wrong(torch.ones(5), torch.arange(5))
    lines = [
        frame.lineno for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__
    ]
    assert "left early" in cure or mistake.__code__.co_firstlineno in lines


def test_a_read_that_fits_some_sizes_is_checked_on_each_call():
    @ht.operator("a[N], b[M] -> out[N]")
    def shifted(a, b, by: int):
        return lambda i: a[i] + b[i + by]

    a, b = torch.ones(3), torch.arange(5.0)
    assert shifted(a, b, 2).tolist() == [3, 4, 5]
    line = shifted._declaration.generator.__code__.co_firstlineno + 2
    message = (
        f"test_mistakes.py, line {line}: axis M of 'b' has 5 elements, and is read from 3 to 5"
    )
    with pytest.raises(RuntimeError, match=message):
        shifted(a, b, 3)
    with pytest.raises(IndexError, match="axis M of 'b' has 5 elements, and is read at 5"):
        shifted.eager(a, b, 3)


def test_swapped_axes_are_reported():
    @ht.operator("a[H, W] -> out[H, W]")
    def swapped(a):
        return lang.array(a.shape[::-1], lambda x, y: a[y, x])

    with pytest.raises(
        RuntimeError, match=r"axis 0 of the result 'out\[H, W\]' must have 2 .* not 3"
    ):
        swapped(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("signature", "function", "message"),
    [
        ("a[N] -> out[N]", lambda a: None, r"expected it to return \(out\), got 0"),
        ("a[N] -> out[N]", lambda a: a[0], "is one value. Return an array"),
        ("a[N] -> out[N]", lambda a: lambda y, x: 0, "needs a function of 1 indices"),
        ("a[N] -> out[N]", lambda b: b, "the function has no parameter 'a'"),
        ("a[N] -> out[N]", lambda a, k: a, "'k' is not in the signature.*annotate"),
        ("a[N] -> out[N]", lambda a, *, k: a, "'k' is a constant, and needs a .* default"),
        ("a[N] -> out[N]", lambda a=None: a, r"needs a \? in the signature"),
        ("a[N], b[N] -> out[N]", lambda b, a: a, "the function's order is b, a"),
        ("a[N]:long -> out[N]", lambda a: a, "expected a dtype among"),
    ],
)
def test_in_the_declaration(signature, function, message):
    function.__name__ = "wrong"
    with pytest.raises((TypeError, ValueError), match=message):
        ht.operator(signature)(function)(torch.ones(3))


def test_lang_needs_an_operator():
    with pytest.raises(RuntimeError, match=r"op\.eager"):
        lang.array(3, lambda i: i)


@pytest.mark.parametrize(
    ("reduce", "length"), [(lang.amax, 0), (lang.argmin, 0), (lambda a: lang.topk(a, 3)[0][0], 2)]
)
def test_too_few_terms(reduce, length):
    @ht.operator("a[N] -> out[]")
    def reduced(a):
        return reduce(a)

    with pytest.raises(RuntimeError, match="needs at least"):
        reduced(torch.ones(length))
