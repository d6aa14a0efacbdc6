"""Mistakes in an operator's definition, or in a call to it."""

import os
import re

import pytest
import torch

import halide_torch as ht

from ... import zoo
from ...zoo import hl, unary, x

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(
    ("marked", "problem"),
    [
        ("a[N] out[N]^", "expected '->'"),
        ("^a -> out[N]", "expected a buffer"),
        ("a^[N -> out[N]", "never closed"),
        ("a[N] ^b[N] -> out[N]", "expected ','"),
        ("a[N] ->^", "expected a buffer"),
        ("a[N,^] -> out[N]", "expected a dimension"),
        ("a[^N + 1] -> out[N]", "symbol or an integer"),
        ("a[N] -> out[N + ^M]", "no input has the dimension M"),
        ("a[N] -> out[^N / 2]", r"\+ - \* //"),
        ("a[N] -> ^a[N]", "appears twice"),
        ("a[...] -> ^out[4]", "every buffer"),
        ("^b[N] -> out[N]", "no InputBuffer 'b'"),
        ("a[N] -> out[N], ^extra[N]", "no OutputBuffer 'extra'"),
        ("^a[H, W] -> out[W]", "2 dimensions here and 1 in the generator"),
        ("^a[...] -> out[...]", "None dimensions"),
    ],
)
def test_a_bad_signature_points_at_the_place(marked, problem):
    with pytest.raises(ValueError, match=problem) as raised:

        @ht.operator(marked.replace("^", ""))
        @hl.generator(name="bad")
        class bad:
            a = hl.InputBuffer(None, 1)
            out = hl.OutputBuffer(None, 1)

            def generate(self):
                pass

    assert str(raised.value).splitlines()[-1] == "    " + " " * marked.index("^") + "^"


def identity(a, out):
    out[x] = a[x]


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        ({"schedule": "fast"}, ValueError, "schedule must be one of .*Adams2019"),
        ({"dtypes": [torch.int32]}, ValueError, "dtypes must be among"),
        ({"dtypes": torch.float32}, TypeError, "dtypes must be a list"),
        ({"backward": print}, TypeError, "backward.* needs an @hl.generator class"),
        ({"backward": zoo.sharpen._declaration.generator}, ValueError, r"inputs \['a', 'd_out'\]"),
        ({"sources": ["absent.cpp"]}, FileNotFoundError, "absent.cpp"),
    ],
)
def test_bad_options(options, error, problem):
    with pytest.raises(error, match=problem):
        unary(identity, **options)


def test_a_class_that_is_not_a_generator():
    with pytest.raises(TypeError, match=r"goes above @hl\.generator"):
        ht.operator("a[N] -> out[N]")(dict)


@pytest.mark.parametrize(
    ("call", "error", "problem"),
    [
        (lambda t: zoo.distances(t(2, 3), t(2, 4)), RuntimeError, "K is 3 in 'a' and 4 in 'b'"),
        (
            lambda t: zoo.correlate(t(4, 4), t(3, 5)),
            RuntimeError,
            "'taps'.*dimension 1 is 5, not 3",
        ),
        (lambda t: zoo.sharpen(t(4, 4), 1.0), RuntimeError, r"'image' of shape \[N, H, W\], got 2"),
        (lambda t: zoo.lookup(t(4, 4), t(2)), RuntimeError, "'index' to be torch.int64"),
        (lambda t: zoo.softmax(t(4, 4).long()), RuntimeError, "'logits' is torch.int64"),
        (lambda t: zoo.sharpen(t(1, 4, 4)), TypeError, r"arguments \(image, amount\)"),
        (lambda t: zoo.sharpen(t(1, 4, 4), t()), TypeError, "'amount' to be a float, got Tensor"),
        (lambda t: zoo.resample(t(2, 2), 0.5, True), TypeError, "'shift' to be an? int"),
        (lambda t: zoo.resample(t(2, 2), 2**40, True), ValueError, "'shift' to fit int32"),
        (lambda t: unary(identity, "a[N] -> out[N - 4]")(t(3)), RuntimeError, "N - 4 .* -1"),
        (lambda t: unary(identity, dtypes=[torch.float64])(t(3)), RuntimeError, "in float64, but"),
    ],
)
def test_bad_calls(call, error, problem):
    with pytest.raises(error, match=problem):
        call(lambda *shape: torch.zeros(shape))


def test_a_read_out_of_bounds_names_the_buffer(device):
    def shifted(a, out):
        out[x] = a[x + 1]

    with pytest.raises(RuntimeError, match="shifted: Input buffer a is accessed at 4"):
        unary(shifted)(torch.zeros(4, device=device))


def test_a_pointwise_operator_may_not_use_coordinates():
    def shifted(a, out):
        out[x, hl._] = a[x + 1, hl._]

    with pytest.raises(RuntimeError, match=r"shifted.* hl\._ alone"):
        unary(shifted, "a[...] -> out[...]")(torch.zeros(4))


def test_a_halide_error_names_the_generator_and_the_line():
    def mistaken(a, out):
        out[x] = a[x, x]

    with pytest.raises(RuntimeError, match=re.compile(r"mistaken.*a\[x, x\]", re.DOTALL)):
        unary(mistaken)(torch.zeros(4))


def test_a_crash_of_the_compiler_is_an_exception():
    def fatal(a, out):
        os.abort()

    with pytest.raises(RuntimeError, match=r"fatal.*crashed"):
        unary(fatal)(torch.zeros(4))


def test_a_read_out_of_bounds_through_a_copy():
    def products(a, out):
        r, y = zoo.over(a), zoo.y
        out[x, y] = hl.sum(a[r + 1, x] * a[r % a.width(), y])

    with pytest.raises(RuntimeError, match="products: Input buffer a is accessed at 4"):
        unary(products, "a[N, K] -> out[N, N]")(torch.zeros(9, 4))


@pytest.mark.cuda
def test_a_generator_that_takes_a_gpu_alone():
    @ht.operator("a[N] -> out[N]")
    @hl.generator(name="gpu_only")
    class gpu_only:
        a = hl.InputBuffer(None, 1)
        out = hl.OutputBuffer(None, 1)

        def generate(self):
            assert self.target().has_gpu_feature()
            self.out[x] = 2 * self.a[x]

    assert gpu_only(torch.ones(1, device="cuda")).item() == 2
