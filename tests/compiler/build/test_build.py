"""build_ops.py, on a copy of the project with one small generator."""

import shutil

import pytest

import halide_torch
from halide_torch._runtime.arithmetic import LIBRARY

from ...processes import PROJECT, finish, start

GENERATOR = """
import halide as hl
import halide_torch as ht

@ht.operator("a[...] -> out[...]", backward=False, dtypes=["float32"])
@hl.generator(name="{name}")
class {name}:
    a = hl.InputBuffer(None, None)
    out = hl.OutputBuffer(None, None)

    def generate(self):
        self.out[hl._] = self.a[hl._] * {factor}
"""


@pytest.fixture
def project(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(halide_torch.__path__[0], tmp_path / "halide_torch", ignore=ignored)
    shutil.copy(PROJECT / "build_ops.py", tmp_path)
    (tmp_path / "generators").mkdir()
    (tmp_path / "generators" / "__init__.py").touch()
    for name in ("twice", "other"):
        write_generator(tmp_path, name, 2)
    return tmp_path


def write_generator(project, name, factor):
    (project / "generators" / f"{name}.py").write_text(GENERATOR.format(name=name, factor=factor))


def build(project, *arguments, without="torch"):
    script = (
        f"import runpy, sys; sys.modules['{without}'] = None; sys.argv[0] = 'build_ops.py';"
        f"runpy.run_path({str(project / 'build_ops.py')!r}, run_name='__main__')"
    )
    return start("-B", "-c", script, *arguments)


@pytest.mark.compiler
def test_only_what_changed_is_rebuilt(project):
    output = finish(build(project))
    assert "compiling twice (forward, float32, cuda)" in output
    assert "compiling" not in finish(build(project, without="halide"))

    write_generator(project, "twice", 3)
    stale = build(project, without="halide")
    assert "pip install 'halide==21.*'" in stale.communicate()[0]
    assert stale.returncode == 1
    output = finish(build(project))
    assert "compiling twice" in output
    assert "compiling other" not in output

    next((project / "build/ops/kernels").glob("other_*_cuda_*.a")).unlink()
    assert "compiling other (forward, float32, cuda)" in finish(build(project))


@pytest.mark.compiler
def test_readable_output(project):
    finish(build(project, "--emit", "stmt", "assembly", "ptx"))
    kernels = project / "build/ops/kernels"
    assert "ramp(" in next(kernels.glob("twice_*_baseline_*.stmt")).read_text()
    assert ".text" in next(kernels.glob("twice_*_baseline_*.assembly")).read_text()
    assert ".entry" in next(kernels.glob("twice_*_cuda_*.ptx")).read_text()
    assert "_argv" in next(kernels.glob("twice_*_cuda_*.h")).read_text()


def test_a_checkout_with_no_extension_says_what_to_run(project):
    after_torch = "sys.modules['torch'] = sys; import halide_torch"
    for script in (after_torch, "import halide_torch; halide_torch.add"):
        # Without site-packages, where an editable install would lend its own extension.
        process = start("-S", "-c", f"import sys; sys.path.insert(0, {str(project)!r}); {script}")
        assert "run `pip install -e .`" in process.communicate()[0]


def test_no_built_in_kernel_was_refused():
    assert LIBRARY.manifest.refusals == {}
