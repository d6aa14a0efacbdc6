"""A generator's mistake names the axis, and says the cure."""

import pytest
import torch

from ..formulas import hl, operator

pytestmark = pytest.mark.compiler

x, y = hl.vars("x y")


def sum_in_a_step(g):
    r, k = hl.RDom([(0, 3), (1, 2)]), hl.RDom([(0, 3)])
    g.out[x, y] = g.a[x, y]
    g.out[r.x, r.y] = hl.sum(g.a[k.x, r.x] * g.out[k.x, r.y - 1])


def defined_as(value):
    def wrong(g):
        g.out[x, y] = value(g.a)

    return wrong


@pytest.mark.parametrize(
    ("generate", "cure"),
    [
        (sum_in_a_step, "give one RDom both loops"),
        (defined_as(lambda a: a[x + 1, y]), "axis W of 'a'. Clamp"),
        (defined_as(lambda a: a[x, y - 1]), "axis H of 'a'. Clamp"),
        (defined_as(lambda a: a[hl.i32(a[x, y]), y]), "has no bound. Clamp it"),
        (defined_as(lambda a: max(a[x, y], 0)), r"Use hl\.select"),
        (defined_as(lambda a: torch.exp(a[x, y])), r"such as hl\.exp"),
        (defined_as(lambda a: a[hl.RDom([(0, 2)]).x, y]), "Reduce over the RDom"),
    ],
)
def test_the_message(generate, cure):
    with pytest.raises(RuntimeError, match=cure):
        operator("a[..., H, W] -> out[..., H, W]")(generate)(torch.ones(2, 3, 3))


def test_the_axis_of_a_tensor_that_is_taken_transposed():
    op = operator("a[H, W] -> out[H, W]")(defined_as(lambda a: a[x + 1, y]))
    with pytest.raises(RuntimeError, match=r"in dimension 1\. That is axis W of 'a'"):
        op(torch.ones(1000, 600).T)
