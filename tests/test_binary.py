"""What the extension and first-use libraries need from a machine, and what they show it."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import halide_torch as ht

from .processes import PROJECT, finish, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")

EXTENSION = Path(ht._C.__file__)
SYSTEM_VERSIONS = re.compile(r"@(GLIBC|GLIBCXX|CXXABI|GCC)_")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def dynamic_symbols(binary, which):
    """Each name, with nm's letter for its kind."""
    lines = output_of("nm", "--dynamic", "--format=posix", which, binary).splitlines()
    return dict(line.split()[:2] for line in lines)


@pytest.fixture(scope="module")
def first_use_library():
    import halide as hl

    from halide_torch._compiler.build.first_use import build_shared_library
    from halide_torch._compiler.build.kernels import KernelRequest
    from halide_torch._spec.operators import KernelId

    @ht.operator("x[...] -> out[...]")
    @hl.generator(name="halve")
    class halve:
        x = hl.InputBuffer(None, None)
        out = hl.OutputBuffer(None, None)

        def generate(self):
            self.out[hl._] = self.x[hl._] / 2

    kernel = KernelId("halve", (), "float32", "cuda")
    return build_shared_library(KernelRequest(halve._declaration, kernel))


@pytest.fixture(params=["extension", pytest.param("first use", marks=pytest.mark.compiler)])
def binary(request):
    if request.param == "extension":
        return EXTENSION
    return request.getfixturevalue("first_use_library")


def test_only_python_and_the_system_supply_symbols(binary):
    needed = [name for name, kind in dynamic_symbols(binary, "-u").items() if kind == "U"]
    assert any(name.startswith("malloc@") for name in needed)
    python = ("Py", "_Py")
    assert [n for n in needed if not n.startswith(python) and not SYSTEM_VERSIONS.search(n)] == []


def test_nothing_of_halide_is_exported(binary):
    exported = dynamic_symbols(binary, "--defined-only")
    c_names = {name for name in exported if not name.startswith("_Z")}
    assert c_names - {"PyInit__C"} == {"halide_torch_library"}
    assert [name for name in exported if re.search("Halide|halide_(?!torch)", name)] == []


def test_auditwheel_finds_no_library_outside_manylinux(binary, tmp_path):
    from wheel.wheelfile import WheelFile

    tag = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
    path = tmp_path / f"audited-1-{tag}.whl"
    with WheelFile(path, "w") as wheel:
        wheel.write(binary, f"audited/{binary.name}")
        wheel.writestr("audited-1.dist-info/WHEEL", f"Root-Is-Purelib: false\nTag: {tag}\n")
    report = " ".join(finish(start("-m", "auditwheel", "show", path)).split())
    # One library outside the list would leave only the plain linux tag.
    assert re.search(r'is consistent with the following platform tag: "manylinux_', report), report


@pytest.mark.skipif("x86_64" not in sysconfig.get_platform(), reason="AVX is x86's")
def test_only_the_avx_variants_hold_avx():
    """The launcher and Halide's runtime count too, since every machine runs them."""
    listing = output_of("objdump", "--disassemble", "--no-show-raw-insn", EXTENSION)
    functions = re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    # The mnemonic of every VEX or EVEX vector instruction starts with v.
    with_avx = {name for name, code in functions if re.search(r":\tv[a-z]", code)}
    assert any("_baseline_" in name for name, _ in functions)
    assert any("_avx2_" in name for name in with_avx)
    assert {name for name in with_avx if not re.search("_avx(2|512)_", name)} == set()


PROTOTYPES = """
#define USE_CUDA
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#include <type_traits>

#include "torch_abi.h"

using namespace halide_torch;
#define COMPARE(name, parameters) \\
  static_assert(std::is_same_v<decltype(&::name), int32_t(*) parameters>, #name);
HALIDE_TORCH_CPU_FUNCTIONS(COMPARE)
HALIDE_TORCH_CUDA_FUNCTIONS(COMPARE)
"""


def test_the_declared_prototypes_are_those_of_torchs_headers():
    includes = [Path(torch.__file__).parent / "include", PROJECT / "halide_torch" / "csrc"]
    # Hides whatever is newer than the oldest torch that is supported.
    target = "-DTORCH_TARGET_VERSION=0x020a000000000000"
    command = ["c++", "-std=c++20", "-fsyntax-only", target, *(f"-I{path}" for path in includes)]
    done = subprocess.run(
        [*command, "-xc++", "-"], input=PROTOTYPES, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
