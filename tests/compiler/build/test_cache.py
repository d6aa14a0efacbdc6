"""First-use compilation and its disk cache."""

import signal
import time

import pytest
import torch

from ...processes import finish, run, start
from ...zoo import unary, x

pytestmark = pytest.mark.compiler

SCRIPT = """
import sys, torch, halide as hl, halide_torch as ht

def helper(value):
    return value * int(sys.argv[1])

@ht.operator("a[N] -> out[N]")
@hl.generator(name="scaled")
class scaled:
    a = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)
    def generate(self):
        x = hl.Var()
        self.out[x] = helper(self.a[x])

a = torch.ones(2, requires_grad=True)
result = scaled(a)
result.sum().backward()
print(result.tolist(), a.grad.tolist())
"""


def scaled(factor, cache, **variables):
    output = run(SCRIPT, factor, HALIDE_TORCH_CACHE=cache, **variables)
    assert f"{[float(factor)] * 2} {[float(factor)] * 2}" in output
    return output


def snapshot(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def doubled(a, out):
    out[x] = a[x] * 2


def test_eight_processes_share_a_cache_that_later_needs_no_compiler(cache):
    processes = [start("-c", SCRIPT, 2, HALIDE_TORCH_CACHE=cache) for _ in range(8)]
    assert all("[2.0, 2.0] [2.0, 2.0]" in finish(process) for process in processes)
    scaled(2, cache)  # Mends an entry whose files came from different builders.
    before = snapshot(cache)
    scaled(2, cache, CXX="no-such-compiler")
    assert snapshot(cache) == before


def test_an_edited_helper_rebuilds(cache):
    scaled(2, cache)
    scaled(3, cache)


def test_only_what_is_called_is_built(cache):
    unary(doubled)(torch.ones(2))
    (kernel,) = (file.name for file in cache.glob("generator_*.a"))
    assert "_float32_" in kernel


def test_damaged_entries_are_rebuilt(cache):
    scaled(2, cache)
    for pattern in ("*.so", "*.json"):
        for file in cache.glob(pattern):
            file.write_bytes(file.read_bytes()[:-20])
        scaled(2, cache)


def test_a_killed_build_leaves_nothing_in_the_way(cache):
    process = start("-c", SCRIPT, 2, HALIDE_TORCH_CACHE=cache)
    while not any(cache.glob("building-*")) and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    scaled(2, cache)


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("A file, since permissions do not stop root.")
    with pytest.warns(UserWarning, match="cannot write to the kernel cache"):
        assert unary(doubled)(torch.ones(2)).tolist() == [2, 2]


def test_a_long_build_says_what_it_is_doing(cache, capsys, monkeypatch):
    monkeypatch.setattr("halide_torch._compiler.build.first_use._QUIET_SECONDS", 0)
    unary(doubled)(torch.ones(2))
    assert "compiling doubled (forward, float32" in capsys.readouterr().err


def test_a_missing_compiler_says_what_to_install(cache, monkeypatch):
    op = unary(doubled)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(
            RuntimeError,
            match=r"doubled.*no C\+\+ compiler found: install g\+\+.*'no-such-compiler'",
        ):
            op(torch.ones(2))
    assert op(torch.ones(2)).tolist() == [2, 2]


def test_backslashes_in_cxx_survive_on_windows(monkeypatch):
    from halide_torch._compiler.build import toolchain

    monkeypatch.setattr(toolchain.sys, "platform", "win32")
    assert toolchain._words(r'"C:\Program Files\cl.exe" /Id:\x') == [
        r"C:\Program Files\cl.exe",
        r"/Id:\x",
    ]


def test_missing_halide_says_what_to_install():
    script = """
        import sys
        sys.modules["halide"] = None
        import torch, halide_torch as ht
        assert ht.add(torch.ones(1), 1).item() == 2
        for use in (lambda: ht.operator("a[N] -> b[N]"), lambda: ht.math):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    assert run(script).count("pip install 'halide==21.*'") == 2
