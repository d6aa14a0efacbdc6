"""A maximum that only shifts an exponential gets no gradient, and any other keeps its own."""

import pytest
import torch

import halide_torch as ht
from halide_torch import lang

from ..functions.comparing import agrees_with_eager, doubles

pytestmark = pytest.mark.compiler

# Of an element's score, its row's maximum, the sum of the row's weights, and row 0's maximum.
CANCELLED = {
    "softmax": lambda x, top, total, _: (x - top).exp() / total,
    "log-softmax": lambda x, top, total, _: x - top - total.log(),
    "logsumexp": lambda x, top, total, _: x * (top + total.log()),
}
KEPT = {
    "no division": lambda x, top, total, _: (x - top).exp(),
    "an epsilon": lambda x, top, total, _: (x - top).exp() / (total + 0.1),
    "another rate": lambda x, top, total, _: ((x - top) * 2).exp() / total,
    "another row": lambda x, top, total, first: (x - first).exp() / total,
    "squared": lambda x, top, total, _: (x - top).exp() / (total * total),
}


@pytest.mark.parametrize("name", [*CANCELLED, *KEPT])
def test_the_gradient_is_right_either_way(name):
    @ht.operator("scores[N, D] -> out[N, D]")
    def shifted(scores):
        N, D = scores.shape
        top = lang.array(N, lambda n: lang.amax(scores[n]))
        total = lang.array(
            N, lambda n: lang.sum((scores[n, d] - top[n]).exp() for d in lang.range(D))
        )
        return lambda n, d: (CANCELLED | KEPT)[name](scores[n, d], top[n], total[n], top[0])

    agrees_with_eager(shifted, doubles((5, 7)), "cpu")
    backward = ht.explain(shifted, torch.empty(512, 512)).partition("(backward")[2]
    assert ("lang.amax's gradient" in backward) == (name in KEPT)
