"""`halide-torch build` and `halide-torch info`."""

import json
import os
import sys
import zipfile

import pytest

from halide_torch._cli import main
from halide_torch._spec.operators import FORMAT_VERSION

from ...processes import finish, run, start

pytestmark = pytest.mark.compiler

OPERATORS = """
import halide as hl
import numpy as np
import halide_torch as ht

@ht.operator("a[N], b[N] -> out[N]", dtypes=["float64"])
@hl.generator(name="add")
class add:
    a = hl.InputBuffer(None, 1)
    b = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        x = hl.Var()
        self.out[x] = {formula}
"""
FORMULAS = {
    "first_ops": "self.a[x] * self.a[x] * self.b[x]",
    "second_ops": "hl.strict_float(self.a[x] - self.b[x])",
    # A table, and a bit trick.
    "third_ops": "hl.Buffer(np.float64([10, 20, 30]))[hl.clamp(hl.i32(self.b[x]), 0, 2)]"
    " + hl.reinterpret(hl.Float(64), hl.reinterpret(hl.Int(64), self.a[x]) >> 1 << 1)",
}
WITHOUT_TOOLS = """
        import os, sys
        sys.modules["halide"] = None
        sys.path.insert(0, sys.argv[1])
        import torch
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Installed wheels, each with an operator named as a built-in one is."""
    folder = tmp_path_factory.mktemp("wheels")
    for name, formula in FORMULAS.items():
        (folder / "ops.py").write_text(OPERATORS.format(formula=formula))
        main(["build", str(folder / "ops.py"), "--name", name, "-o", str(folder)])
    install = ["install", "--no-deps", "--no-index", "--target", folder / "site"]
    finish(start("-m", "pip", *install, *folder.glob("*.whl")))
    return folder / "site"


TUNED = """
from tests.compiler.schedule.test_tuning import STORED, centred as define
centred = define(schedule=STORED, dtypes=["float32"])
"""


def test_a_wheel_is_built_with_its_schedule_file(tmp_path):
    (tmp_path / "ops.py").write_text(TUNED)
    main(["build", str(tmp_path / "ops.py"), "--name", "tuned_ops", "-o", str(tmp_path)])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = f"""{WITHOUT_TOOLS}
        import tuned_ops
        from halide_torch._runtime.execute.kernels import cpu_variant
        from halide_torch._spec.operators import KernelId
        from halide_torch._spec.sizes import Measures
        source = tuned_ops.centred._registration.executor.source
        for shape, tuned in [((256, 512), True), ((200, 600), True), ((3, 5), False)]:
            a = torch.randint(-4, 5, shape).float().requires_grad_()
            assert torch.equal(out := tuned_ops.centred(a), a * a - a.sum(1, keepdim=True))
            assert torch.equal(torch.autograd.grad(out.sum(), a)[0], 2 * a - shape[1])
            wanted = KernelId("centred", (), "float32", cpu_variant())
            found = source.find(wanted, Measures(dict(zip("ND", shape))), ())
            assert (found.native is not source._library.kernels[wanted].native) == tuned
    """
    run(script, tmp_path / "site")


@pytest.mark.parametrize(
    "order", ["first_ops, second_ops, halide_torch", "halide_torch, second_ops, first_ops"]
)
def test_wheels_load_side_by_side_without_halide_or_a_compiler(site, order, device):
    script = f"""{WITHOUT_TOOLS}
        import {order}, third_ops
        if "HALIDE_TORCH_SIMULATOR" in os.environ:
            from tests.simulator import install_torch_kernels
            install_torch_kernels()
        a, b = (torch.randn(5, dtype=torch.float64).to("{device}").requires_grad_() for _ in "ab")
        torch.testing.assert_close(first_ops.add(a, b=b), a * a * b)
        torch.testing.assert_close(second_ops.add(a, b), a - b)
        torch.testing.assert_close(halide_torch.add(a, b), a + b)
        assert torch.autograd.gradcheck(first_ops.add, (a, b), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(first_ops.add, (a, b))
        assert torch.autograd.gradcheck(second_ops.add, (a, b))
        places = torch.tensor([1.0, 0.0, 2.0], dtype=torch.float64).to("{device}")
        assert third_ops.add(places.requires_grad_(), places).tolist() == [21, 10, 32]
        try:
            third_ops.add(places, places).sum().backward()
        except RuntimeError as error:
            print(error)
    """
    assert "no gradient can be derived" in run(script, site, CXX="no-such-compiler")


POINTWISE = """
import halide as hl
from benchmarks.custom import gate
from tests.compiler.formulas import operator

@operator("a[...], b[...] -> out[...]", dtypes=["float64"])
def coarse(g):
    bits = hl.reinterpret(hl.Int(64), g.b[hl._])
    g.out[hl._] = g.a[hl._] * hl.reinterpret(hl.Float(64), bits >> 1 << 1)
"""


def test_two_pointwise_gradients_share_a_kernel_unless_one_is_refused(tmp_path):
    (tmp_path / "pairs.py").write_text(POINTWISE)
    options = ["--dtypes", "float64", "--no-cuda", "-o", str(tmp_path)]
    main(["build", str(tmp_path / "pairs.py"), *options])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = f"""{WITHOUT_TOOLS}
        import pairs
        a, b = torch.randn(3, 5).double().requires_grad_(), torch.randn(5).double().requires_grad_()
        for arguments in ((a, b), (a.detach(), b), (a, 0.5)):
            assert torch.autograd.gradcheck(pairs.gate, arguments, check_forward_ad=True)
            assert torch.autograd.gradgradcheck(pairs.gate, arguments)
        assert torch.autograd.gradcheck(pairs.coarse, (a, b.detach()))
        try:
            pairs.coarse(a, b).sum().backward()
        except RuntimeError as error:
            print(error)
    """
    assert "no gradient can be derived" in run(script, tmp_path / "site")
    compiles_another_dtype = """
        import sys, torch
        sys.path.insert(0, sys.argv[1])
        import pairs
        a, b = torch.randn(3, 5), torch.randn(5, 3).T
        torch.testing.assert_close(pairs.gate(a, b), pairs.gate(a.double(), b.double()).float())
    """
    run(compiles_another_dtype, tmp_path / "site")


WIDE_AND_RANDOM = """
from tests.compiler.formulas import hl, operator

@operator("a[..., N] -> out[..., N]", backward=False, dtypes=["float32"])
def shuffled(g):
    x = hl.Var()
    g.out[x] = g.a[x * 7919 % g.a.width()] + hl.floor(hl.random_float() * 2) / 2
"""


def test_large_indices_and_random_numbers_need_no_compiler(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE_AND_RANDOM)
    main(["build", str(tmp_path / "wide.py"), "--no-cuda", "-o", str(tmp_path)])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = f"""{WITHOUT_TOOLS}
        import wide
        for i in (torch.arange(101), torch.arange(1_000_003)):
            first, second = wide.shuffled(i.float()), torch.ops.wide.shuffled(i.float())
            assert torch.equal(first.long(), i * 7919 % len(i)) and not torch.equal(first, second)
    """
    run(script, tmp_path / "site")


def test_a_later_format_is_refused_by_name(site, tmp_path):
    with zipfile.ZipFile(next(site.parent.glob("first_ops-*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    package = tmp_path / "first_ops" / "__init__.py"
    assert "def add(a: Tensor, b: Tensor) -> Tensor" in package.read_text()
    package.write_text(package.read_text().replace(f"__file__, {FORMAT_VERSION},", "__file__, 99,"))
    script = f"""{WITHOUT_TOOLS}
        try:
            import first_ops
        except ImportError as error:
            print(error)
    """
    assert "first_ops has format version 99" in run(script, tmp_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A wheel for the CPU and float32 alone, under a name and a version that need normalizing."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "ops.py").write_text("from tests.calls.operators import box, rms_norm")
    options = ["--name", "My__Ops", "--version", "1.02.0", "--dtypes", "float32", "--no-cuda"]
    main(["build", str(folder / "ops.py"), *options, "-o", str(folder)])
    (wheel,) = folder.glob("*.whl")
    finish(start("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder, wheel))
    return wheel


def test_an_index_would_take_it(models):
    name, version, _, _, platform = models.stem.split("-")
    assert (name, version) == ("my_ops", "1.2.0")
    if sys.platform == "linux":
        report = json.loads(finish(start("-m", "auditwheel", "show", "--json", models)))
        assert report["overall_tag"].startswith("manylinux_")
        assert report["overall_tag"] in platform.split(".")
    finish(start("-m", "twine", "check", models))
    licence = zipfile.ZipFile(models).read("my_ops-1.2.0.dist-info/licenses/LICENSE-Halide.txt")
    assert b"MIT CSAIL" in licence


def test_variants_optional_inputs_and_batches_need_no_compiler(models):
    script = f"""{WITHOUT_TOOLS}
        import inspect, My__Ops as ops
        from torch.testing import assert_close
        h, gain = torch.randn(2, 3, 9), torch.randn(9)
        for given in (h, h.bfloat16()):
            assert_close(ops.rms_norm(given, gain), torch.rms_norm(given.float(), [9], gain, 1e-6))
        assert_close(ops.box(h, radius=2), h.unfold(-1, 5, 1).sum(-1))
        norms = (lambda g: ops.rms_norm(h, g, g), lambda g: torch.rms_norm(h, [9], g, 1e-6) + g)
        for transform in (torch.func.jacrev, torch.func.jacfwd):
            assert_close(*(transform(norm)(gain) for norm in norms))
        assert_close(torch.vmap(ops.rms_norm, (None, 0))(h, gain[None])[0], ops.rms_norm(h, gain))
        print(inspect.signature(ops.box), ops.rms_norm.__doc__)
        for call in (lambda: ops.box(h, radius=3), lambda: ops.box(h.double())):
            try:
                call()
            except NotImplementedError as error:
                print(error)
    """
    printed = run(script, models.parent, CXX="no-such-compiler")
    for words in ("radius: int = 1", "Scales each row", "variants=", "halide-torch[compiler]"):
        assert words in printed


def test_a_kernel_that_a_wheel_lacks_is_compiled_on_first_use(models):
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import torch, My__Ops as ops
        h, gain = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3), 3))
        assert torch.autograd.gradgradcheck(ops.rms_norm, (h, gain))
    """
    run(script, models.parent)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["absent.py"], "absent.py is not a Python file"),
        (["empty.py"], "has no @ht.operator"),
        (["empty.py", "--name", "my-ops"], "one that Python can import"),
        (["empty.py", "--name", "torch"], "is taken"),
        (["empty.py", "--version", "new"], "version must look like"),
    ],
)
def test_bad_commands(arguments, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    with pytest.raises(SystemExit, match=problem):
        main(["build", *arguments])
    assert not (tmp_path / "dist").exists()


def test_info(device, capsys):
    main(["info"])
    report = capsys.readouterr().out
    for words in (
        "halide-torch",
        "torch",
        "Halide        21.",
        "CPU variant",
        "CUDA",
        os.environ["HALIDE_TORCH_CACHE"],
    ):
        assert words in report
    assert device == "cpu" or ": works" in report
