"""`halide-torch build` and `halide-torch info`."""

import os
import zipfile

import pytest

from halide_torch._cli import main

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


def test_a_later_format_is_refused_by_name(site, tmp_path):
    with zipfile.ZipFile(next(site.parent.glob("first_ops-*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    package = tmp_path / "first_ops" / "__init__.py"
    assert "def add(a: Tensor, b: Tensor) -> Tensor" in package.read_text()
    package.write_text(package.read_text().replace("__file__, 3,", "__file__, 99,"))
    script = f"""{WITHOUT_TOOLS}
        try:
            import first_ops
        except ImportError as error:
            print(error)
    """
    assert "first_ops has format version 99" in run(script, tmp_path)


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
