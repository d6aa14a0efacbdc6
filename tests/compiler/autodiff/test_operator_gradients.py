"""A derived gradient is right; a hand-written one is used as it is."""

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import hl, results, unary, x

pytestmark = pytest.mark.compiler


def strided(a, out):
    r = hl.RDom([(0, 2)]).x
    out[x] = hl.cast(a.type(), 0)
    out[x] += a[2 * x + r] * (1 + 9 * r)


def strided_clamped(a, out):
    r = hl.RDom([(0, 2)]).x
    out[x] = hl.cast(a.type(), 0)
    out[x] += a[hl.clamp(2 * x + r, 0, a.width() - 1)] * (1 + 9 * r)


def scan(a, out):
    r = hl.RDom([(1, a.width() - 1)]).x
    out[x] = a[x]
    out[r] = out[r - 1] + a[r]


def diagonal(a, out):
    out[x] = a[x, x]


def largest(a, out):
    out[()] = hl.maximum(a[hl.RDom([(0, a.width())]).x])


def product(a, out):
    out[()] = hl.product(a[hl.RDom([(0, a.width())]).x])


def two_sums(a, out):
    sums, value, zero = hl.Func(), a[hl.RDom([(0, a.width())]).x], hl.cast(a.type(), 0)
    sums[()] = (zero, zero)
    sums[()] = (sums[()][0] + value, sums[()][1] + value * value)
    out[()] = sums[()][0] * sums[()][1]


def elementwise(name, function):
    def body(a, out):
        out[x] = function(a)

    body.__name__ = name
    return body


def every_other(a):
    return a[0::2] + 10 * a[1::2]


HALVED, SAME = "a[N] -> out[N // 2]", "a[N] -> out[N]"
SUSPECTS = [
    (strided, HALVED, every_other),
    (scan, SAME, lambda a: a.cumsum(0)),
    (diagonal, "a[N, N] -> out[N]", torch.diagonal),
    (largest, "a[N] -> out[]", torch.amax),
    (product, "a[N] -> out[]", torch.prod),
    (
        elementwise("mux", lambda a: hl.mux(x % 2, [a[x], 2 * a[x]])),
        SAME,
        lambda a: a * (1 + torch.arange(len(a)) % 2),
    ),
    (elementwise("strict", lambda a: hl.strict_float(a[x] * a[x])), SAME, torch.square),
    (
        elementwise("promise", lambda a: hl.unsafe_promise_clamped(a[x], -999, 999)),
        SAME,
        torch.clone,
    ),
    (
        elementwise("fast_log", lambda a: hl.cast(a.type(), hl.fast_log(hl.f32(a[x])))),
        SAME,
        torch.log,
    ),
    (
        elementwise("float32_only", lambda a: hl.erf(a[x]) + hl.strict_float(a[x] * a[x]) / 20),
        SAME,
        lambda a: a.erf() + a * a / 20,
    ),
    (two_sums, "a[N] -> out[]", lambda a: a.sum() * a.square().sum()),
    (
        elementwise("one_lost", lambda a: a[x] + hl.strict_float(a[x] * a[x]) / 50),
        SAME,
        lambda a: a + a * a / 50,
    ),
]


@pytest.mark.parametrize(
    ("body", "signature", "reference"), SUSPECTS, ids=[s[0].__name__ for s in SUSPECTS]
)
def test_what_halides_own_autodiff_gets_wrong(body, signature, reference):
    a = torch.rand([4, 4] if body is diagonal else [4]) + 0.5
    computed = results(unary(body, signature), [a])
    assert_close(computed, results(reference, [a]), atol=1e-4, rtol=1e-4)


SOUND = [
    (strided_clamped, HALVED, every_other),
    (elementwise("kink", lambda a: hl.abs(a[x] - 1)), SAME, lambda a: (a - 1).abs()),
    (
        elementwise("domain", lambda a: hl.log(a[x]) + hl.sqrt(a[x])),
        SAME,
        lambda a: a.log() + a.sqrt(),
    ),
    (elementwise("narrow", lambda a: hl.acosh(a[x] + 0.5)), SAME, lambda a: (a + 0.5).acosh()),
    (elementwise("steps", lambda a: hl.floor(a[x] * 4)), SAME, lambda a: (a * 4).floor()),
    (elementwise("erf", lambda a: a[x] * hl.erf(a[x])), SAME, lambda a: a * a.erf()),
    (elementwise("single", lambda a: hl.cast(a.type(), hl.sin(hl.f32(a[x])))), SAME, torch.sin),
]


@pytest.mark.parametrize(
    ("body", "signature", "reference"), SOUND, ids=[s[0].__name__ for s in SOUND]
)
def test_a_right_gradient_is_not_refused(body, signature, reference):
    a = torch.rand(6) + 0.6
    assert_close(results(unary(body, signature), [a]), results(reference, [a]))


@pytest.mark.parametrize(
    ("function", "name", "reference"),
    [
        (lambda v: hl.abs(v), "abs", torch.abs),
        (lambda v: hl.max(v, 0), "relu", torch.relu),
        (lambda v: hl.erf(v), "erf", torch.erf),
    ],
    ids=["abs", "relu", "erf"],
)
def test_halides_own_functions_at_zero(function, name, reference):
    op = unary(elementwise(f"at_zero_{name}", lambda a: hl.cast(a.type(), function(hl.f32(a[x])))))
    a = torch.tensor([-1.0, 0.0, 2.0])
    assert_close(results(op, [a]), results(reference, [a]), atol=1e-4, rtol=1e-4)


def product_operator(name, backward):
    @ht.operator("a[N], b[N] -> out[N]", backward=backward)
    @hl.generator(name=name)
    class generator:
        a = hl.InputBuffer(None, 1)
        b = hl.InputBuffer(None, 1)
        out = hl.OutputBuffer(None, 1)

        def generate(self):
            self.out[x] = self.a[x] * self.a[x] * self.b[x]

    return generator


class ProductGradient:
    a = hl.InputBuffer(None, 1)
    b = hl.InputBuffer(None, 1)
    d_out = hl.InputBuffer(None, 1)
    d_a = hl.OutputBuffer(None, 1)
    d_b = hl.OutputBuffer(None, 1)
    factor = 2

    def generate(self):
        self.shared = hl.Func("shared")
        self.shared[x] = self.a[x] * self.d_out[x]
        self.d_a[x] = self.factor * self.shared[x] * self.b[x]
        self.d_b[x] = self.shared[x] * self.a[x]


def test_a_hand_written_backward_has_right_higher_derivatives():
    op = product_operator("by_hand", hl.generator(name="by_hand_gradient")(ProductGradient))
    arguments = [torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(op, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, arguments, fast_mode=True)


def test_a_hand_written_backward_is_trusted_and_check_catches_it():
    @hl.generator(name="wrong_gradient")
    class WrongGradient(ProductGradient):
        factor = 3

    op = product_operator("wrong", WrongGradient)
    a, b = torch.randn(2, 5, dtype=torch.float64)
    assert_close(torch.autograd.grad(op(a.requires_grad_(), b).sum(), a)[0], 3 * a * b)
    with pytest.raises(AssertionError, match="wrong failed gradcheck"):
        ht.check(op, a, b)


def test_a_backward_whose_schedule_ties_its_outputs_together():
    @hl.generator(name="tied_gradient")
    class TiedGradient(ProductGradient):
        def schedule(self):
            self.d_b.compute_with(self.d_a, x)

    op = product_operator("tied", TiedGradient)
    a, b = torch.randn(2, 5)
    assert_close(torch.autograd.grad(op(a, b.requires_grad_()).sum(), b)[0], a * a)


def test_not_differentiable():
    op = product_operator("opaque", False)
    a = torch.randn(3, requires_grad=True)
    assert not op(a, a).requires_grad
    assert not op.function.apply(a, a).requires_grad


def test_an_unused_input_has_a_zero_gradient():
    def constant(a, out):
        out[x] = hl.cast(a.type(), x)

    assert not results(unary(constant), [torch.randn(3)])[1].any()
