"""Batch dimensions, ints in shapes, optional inputs, defaults, GeneratorParams and dtypes."""

import inspect
import pydoc

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import halide_torch as ht

from ..compiler.formulas import hl, operator
from .operators import (
    assert_same,
    box,
    box_reference,
    dot,
    leaves,
    over,
    rms_norm,
    rms_norm_reference,
    stretch,
    x,
)

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 2), (0,), (2, 0)], ids=str)
def test_any_number_of_batch_dimensions(batch, device):
    assert_same(rms_norm, rms_norm_reference, *leaves(device, (*batch, 5), 5, 5))


def test_a_batch_that_cannot_be_viewed_as_one_dimension(device):
    h, gain = leaves(device, (3, 2, 5), 5)
    for _ in range(2):
        assert_same(rms_norm, rms_norm_reference, h.transpose(0, 1), gain)


@pytest.mark.parametrize("shapes", [((2, 1, 4), (3, 4)), ((4,), (3, 4)), ((4,), (4,))], ids=str)
def test_batches_broadcast(shapes, device):
    for _ in range(2):
        assert_same(dot, lambda a, b: (a * b).sum(-1), *leaves(device, *shapes))


def test_every_derivative_over_a_batch():
    for op, shapes in ((rms_norm, [(2, 2, 3), 3, 3]), (dot, [(2, 1, 3), (2, 3)])):
        tensors = leaves("cpu", *shapes)
        assert gradcheck(op, tensors, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(op, tensors)
    ht.check(rms_norm, *leaves("cpu", (2, 2, 3), 3), reference=rms_norm_reference)


def test_a_backward_generator_is_written_for_one_item(device):
    @hl.generator(name="scaled_backward")
    class backward:
        a, gain, d_out = (hl.InputBuffer(None, 1) for _ in range(3))
        d_a, d_gain = (hl.OutputBuffer(None, 1) for _ in range(2))

        def generate(self):
            self.d_a[x] = self.d_out[x] * self.gain[x]
            self.d_gain[x] = self.d_out[x] * self.a[x]

    @operator("a[..., D], gain[D] -> out[..., D]", backward=backward)
    def scaled(g):
        g.out[x] = g.a[x] * g.gain[x]

    assert_same(scaled, torch.mul, *leaves(device, (2, 3, 4), 4))
    assert gradgradcheck(scaled, leaves(device, (2, 2), 2))


def test_a_hand_written_schedule_takes_a_batch_item_by_item():
    @operator("a[..., D], gain[D] -> out[..., D]", schedule="manual")
    def scheduled(g):
        g.out[x] = g.a[x] * g.gain[x]
        g.out.vectorize(x, 4, hl.TailStrategy.GuardWithIf)

    for batch in ((), (2, 3), (0,)):
        assert_same(scheduled, torch.mul, *leaves("cpu", (*batch, 6), 6))
    assert gradcheck(scheduled, leaves("cpu", (2, 3), 3), check_forward_ad=True)


def test_an_int_decides_a_shape(device):
    (a,) = leaves(device, (2, 3))
    for k in (1, 3, 2, 3, 0):
        assert_same(stretch, lambda a, k: a[..., None].expand(2, 3, k).flatten(1), a, k)
    assert stretch(a.to("meta"), k=4).shape == (2, 12)


def test_optional_inputs_and_defaults(device):
    h, gain, bias = leaves(device, (2, 5), 5, 5)
    for rest, named in [
        ((), {}),
        ((bias,), {}),
        ((None, 0.5), {}),
        ((bias, 0.5), {}),
        ((), {"eps": 0.25}),
    ] * 2:
        assert_same(rms_norm, rms_norm_reference, h, gain, *rest, **named)
        assert_same(rms_norm.op, rms_norm_reference, h, gain, *rest, **named)
    assert_same(rms_norm.function.apply, rms_norm_reference, h, gain, None, 0.5)


def test_a_generator_can_ask_what_was_given():
    @operator("a[N], gain[N]? -> out[N]")
    def gained(g):
        g.out[x] = g.a[x] * g.gain[x] if ht.math.given(g.gain) else -g.a[x]

    a, gain = leaves("cpu", 4, 4)
    assert_same(gained, torch.mul, a, gain)
    assert_same(gained, torch.neg, a)


def test_an_optional_pointwise_input(device):
    @operator("a[...], shift[...]? -> out[...]")
    def shifted(g):
        g.out[hl._] = g.a[hl._] * g.a[hl._] + g.shift[hl._]

    a, shift = leaves(device, (2, 3), 3)
    assert_same(shifted, lambda a, shift: a * a + shift, a, shift)
    assert_same(shifted, torch.square, a)


def test_generator_params_are_keywords(device):
    (a,) = leaves(device, (2, 9))
    for named in ({}, {"radius": 3, "mean": True}, {"radius": 1}):
        assert_same(box, box_reference, a, **named)
    assert box.op.name().endswith("::box")
    assert [argument.name for argument in box.op._schema.arguments] == ["a"]


def test_help_shows_the_arguments_and_the_docstring():
    shown = "(h: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor | None = None, eps: float"
    assert str(inspect.signature(rms_norm)) == f"{shown} = 1e-06)"
    assert str(inspect.signature(box)).endswith("*, radius: int = 1, mean: bool = False)")
    text = pydoc.render_doc(rms_norm, renderer=pydoc.plaintext)
    assert "eps: float = 1e-06" in text
    assert "Scales each row to a root mean square of 1." in text


def test_buffers_declared_as_float16(device):
    @operator("a[N], b[N] -> out[N]", types={"a": hl.Float(16), "out": hl.Float(16)})
    def mixed(g):
        g.out[x] = hl.cast(hl.Float(16), hl.cast(g.b.type(), g.a[x]) * g.b[x])

    (a,), (b,) = leaves(device, 9, dtype=torch.half), leaves(device, 9, dtype=torch.float32)
    assert_same(mixed, lambda a, b: (a * b).half(), a, b)
    with pytest.raises(RuntimeError, match=r"expected 'a' to be torch\.float16"):
        mixed(b, b)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_a_narrower_index_is_widened(dtype, device):
    @operator("table[T], at[N] -> out[N]", types={"at": hl.Int(64)})
    def gathered(g):
        g.out[x] = g.table[hl.clamp(hl.i32(g.at[x]), 0, g.table.width() - 1)]

    table, at = torch.arange(256.0).to(device), torch.tensor([200, 0, 7], dtype=dtype).to(device)
    assert gathered(table, at).tolist() == [200, 0, 7]


@pytest.mark.parametrize(
    ("autocast", "given", "expected"),
    [
        (None, torch.float32, torch.float32),
        (torch.float32, torch.bfloat16, torch.float32),
        ("lower", torch.float32, torch.bfloat16),
        ("lower", torch.float64, torch.float64),
    ],
)
def test_autocast(autocast, given, expected):
    @operator("a[N] -> out[]", autocast=autocast)
    def total(g):
        g.out[()] = hl.sum(g.a[over(g.a)])

    a = torch.arange(4, dtype=given, requires_grad=True)
    assert total(a).dtype == given
    with torch.autocast("cpu", torch.bfloat16):
        results = [total(a), torch.compile(total, backend="aot_eager", fullgraph=True)(a)]
    for result in results:
        assert (result.dtype, result.item()) == (expected, 6)
        assert_close(torch.autograd.grad(result, a)[0], torch.ones_like(a))


def test_numbers_and_out_for_any_pointwise_operator(device):
    @operator("a[...], b[...] -> out[...]")
    def difference(g):
        g.out[hl._] = g.a[hl._] - 2 * g.b[hl._]

    a, out = torch.arange(3.0).to(device), torch.zeros(3).to(device)
    assert difference(a, 0.5).tolist() == [-1, 0, 1]
    assert difference(1, a, out=out) is out
    assert out.tolist() == [1, -1, -3]
    with pytest.raises(RuntimeError, match=r"difference: expected 'out' to have shape \[2, 3\]"):
        difference(a.expand(2, 3), a, out=out)


ONES = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: dot(ONES, torch.ones(3, 4)),
            RuntimeError,
            r"dot: expected 'b' to broadcast with 'a' of batch shape \[2\], got batch shape \[3\]",
        ),
        (lambda: dot(ONES, ONES[0, 0]), RuntimeError, r"dot: expected 'b' of shape \[\.\.\., D\]"),
        (
            lambda: stretch(ONES, -2),
            RuntimeError,
            r"stretch: dimension W \* k of 'out' would be -8 with .*'k': -2",
        ),
        (lambda: stretch(ONES, 2.0), TypeError, "stretch: expected 'k' to be an int, got float"),
        (
            lambda: box(ONES, raduis=2),
            TypeError,
            r"box: expected a keyword among \(a, radius, mean\), got 'raduis'",
        ),
        (lambda: box(ONES, radius=1.5), TypeError, "box: expected 'radius' to be int, got 1.5"),
        (lambda: box(ONES, radius=3), RuntimeError, "box: dimension .* of 'out' would be -2"),
        (lambda: rms_norm(ONES, None), TypeError, "rms_norm: expected 'gain' to be a Tensor"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [
        ("a[..., D] -> out[D]", {}, "every buffer after '->' needs"),
        ("a[D] -> out[..., D]", {}, "must come from a required input's"),
        ("a[D, ...] -> out[D]", {}, r"\.\.\. comes first"),
        ("a[D], b[E]? -> out[D]", {}, "no required input has the dimension E"),
        ("a[D] -> out[D * k]", {}, "no input has the dimension k"),
        ("a[D] -> out[D]", {"defaults": {"eps": 1.0}}, "defaults names 'eps'"),
        ("a[D] -> out[D]", {"variants": [{"radius": 1}]}, "no GeneratorParam is named 'radius'"),
        ("a[D] -> out[D]", {"origin": {"a": [1]}}, "origin names 'a', but the outputs are"),
        ("a[D] -> out[D]", {"origin": {"out": [1, 2]}}, "the origin of 'out' to be 1 ints"),
        ("a[D] -> out[D]", {"autocast": "upper"}, "autocast must be"),
        ("a[D] -> out[D]", {"memory_format": torch.channels_last}, "memory_format must be"),
    ],
)
def test_bad_declarations(signature, options, message):
    def copied(g):
        g.out[x] = g.a[x]

    with pytest.raises((ValueError, TypeError), match=message):
        operator(signature, **options)(copied)


@pytest.mark.parametrize("schedule", [None, "manual"])
def test_an_output_that_starts_past_zero(schedule):
    @operator("a[N] -> out[N - 3]", origin={"out": [2]}, schedule=schedule)
    def differences(g):
        g.out[x] = g.a[x + 1] - g.a[x - 2] * x

    assert_same(differences, lambda a: a[3:] - a[:-3] * torch.arange(2, 6), *leaves("cpu", 7))


def test_an_operator_with_no_input_tensor(device):
    @operator("-> out[count]", {"out": hl.Int(32)}, {"count": hl.InputScalar(hl.Int(32))})
    def counting(g):
        g.out[x] = x

    assert counting(2).device.type == "cpu"
    torch.set_default_device(device)
    try:
        results = [counting(count) for count in (2, 3, 2)]
    finally:
        torch.set_default_device(None)
    assert [result.tolist() for result in results] == [[0, 1], [0, 1, 2], [0, 1]]
    assert {result.device.type for result in results} == {device}
    with torch.device(device):
        compiled = torch.compile(lambda: counting(2), backend="aot_eager", fullgraph=True)
        assert counting(2).device.type == compiled().device.type == device
    with torch.device("meta"):
        assert counting(2).is_meta


def test_a_large_call_is_right_whatever_ints_came_before():
    scalars = {"shift": hl.InputScalar(hl.Int(32)), "negate": hl.InputScalar(hl.Bool())}

    @operator("a[N] -> out[N]", scalars=scalars)
    def rolled(g):
        g.out[x] = g.a[(x - g.shift) % g.a.width()] * hl.select(g.negate, -1, 1)

    a = torch.randn(1 << 15)
    for shift, negate in [(1, False), (1, True), (-2, False), (100, True), (101, True)] * 2:
        assert_close(rolled(a, shift, negate), a.roll(shift) * (-1 if negate else 1))
