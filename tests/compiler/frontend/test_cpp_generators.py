"""Generators written in C++, and the features of Halide that its own apps use."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import halide_torch as ht
from halide_torch._cli import main

from ...calls.operators import assert_same, leaves
from ...processes import run

pytestmark = pytest.mark.compiler
SOURCE = Path(__file__).with_name("generators.cpp")
EITHER = pytest.mark.parametrize("schedule", [None, "manual"])


def box(**options):
    generator = ht.cpp_generator("generators.cpp", "box", radius=1)
    return ht.operator("input[H, W] -> output[H, W - 2 * radius]", **options)(generator)


def box_reference(image, gain, radius=1):
    return image.unfold(-1, 2 * radius + 1, 1).sum(-1) * gain


@EITHER
@pytest.mark.filterwarnings("ignore:.*the schedule in generate")
def test_untyped_buffers_and_generator_params(schedule, device):
    op = box(schedule=schedule)
    assert_same(op, box_reference, *leaves(device, (5, 11), dtype=torch.float32), 0.5)
    assert_same(op, box_reference, *leaves(device, (5, 11)), 0.5, radius=2)


def test_its_schedule_is_not_dropped_unannounced(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path))  # Only a build warns.
    op = box()
    with pytest.warns(RuntimeWarning, match='pass schedule="manual"'):
        op(torch.ones(3, 9), 1.0, radius=4)


def test_a_backward_generator_and_an_optional_input():
    forward, backward = (ht.cpp_generator(SOURCE, name) for name in ("product", "product_grad"))
    op = ht.operator("a[..., N], b[N]? -> out[..., N]", backward=backward)(forward)
    assert_same(op, torch.mul, *leaves("cpu", (2, 3), 3))
    assert_same(op, lambda a: a * 0, *leaves("cpu", (2, 3)))


@EITHER
@pytest.mark.filterwarnings("ignore:.*the schedule in generate")
def test_a_margin_and_the_generators_own_constraints(schedule):
    signature, origin = "input[C, H, W] -> output[H - 2, W - 4]", {"output": (1, 2)}
    op = ht.operator(signature, origin=origin, schedule=schedule)(ht.cpp_generator(SOURCE, "edges"))

    def reference(image, scale):
        grey = image[0] + image[1]
        return (grey[2:, 2:-2] - grey[1:-1, :-4]) * scale

    (image,) = leaves("cpu", (2, 6, 20), dtype=torch.float32)
    assert_same(op, reference, image, 2)
    for arguments, problem in [
        ((torch.ones(3, 6, 20), 2), r"must have size|input\.extent\.2"),
        ((image, 11), "at most|maximum|less than or equal"),
        ((image, 7), "edges requires"),
    ]:
        with pytest.raises(RuntimeError, match=problem):
            op(*arguments)


SMALL = """
#include "Halide.h"
#include "factor.h"
struct Scale : Halide::Generator<Scale> {
  Input<Func> a{"a", Float(32), 1};
  Output<Func> out{"out"};
  void generate() { out(Halide::_) = a(Halide::_) * kFactor; }
};
HALIDE_REGISTER_GENERATOR(Scale, scale)
"""


def test_an_edit_to_a_header_rebuilds_and_an_error_is_shown(tmp_path, monkeypatch):
    (tmp_path / "scale.cpp").write_text(SMALL)

    def scaled(header):
        (tmp_path / "factor.h").write_text(header)
        generator = ht.cpp_generator(tmp_path / "scale.cpp", "scale")
        return ht.operator("a[N] -> out[N]")(generator)(torch.ones(1)).item()

    assert [scaled(f"constexpr int kFactor = {k};") for k in (2, 3)] == [2, 3]
    with pytest.raises(ht.BuildError, match=r"factor\.h.*undeclared_name"):
        scaled("constexpr int kFactor = undeclared_name;")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert scaled("constexpr int kFactor = 2;") == 2


@pytest.mark.parametrize(
    ("arguments", "params", "error", "message"),
    [
        (("absent.cpp", "box"), {}, FileNotFoundError, "absent.cpp"),
        ((SOURCE, "blur"), {}, ht.BuildError, "no generator named blur, only: box edges"),
        ((SOURCE, "box"), {"raduis": 1}, ht.BuildError, "raduis"),
        ((SOURCE, "box"), {"radius": "wide"}, ht.BuildError, "wide"),
    ],
)
def test_bad_arguments(arguments, params, error, message):
    with pytest.raises(error, match=message):
        ht.cpp_generator(*arguments, **params)


def test_in_a_wheel(tmp_path):
    shutil.copy(SOURCE, tmp_path)
    (tmp_path / "ops.py").write_text(
        "import halide_torch as ht\n"
        'generator = ht.cpp_generator("generators.cpp", "product")\n'
        'product = ht.operator("a[N], b[N] -> out[N]")(generator)'
    )
    options = ["--dtypes", "float32", "--no-cuda", "--name", "cpp_ops", "-o", str(tmp_path)]
    main(["build", str(tmp_path / "ops.py"), *options])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = """
        import sys
        sys.modules["halide"] = None
        sys.path.insert(0, sys.argv[1])
        import torch, cpp_ops
        a = torch.tensor([2.0, 3.0], requires_grad=True)
        cpp_ops.product(a, a).sum().backward()
        assert a.grad.tolist() == [4, 6]
    """
    run(script, tmp_path / "site", CXX="no-such-compiler")
