"""Extern stages: C++ that a generator calls, with torch's whole API."""

import functools
import gc
import importlib
import json
import runpy
import subprocess
import zipfile

import pytest
import torch

from halide_torch._compiler.build.torch_files import TorchFiles
from halide_torch._compiler.errors import Refusal
from halide_torch._runtime.execute.kernels import open_library
from halide_torch._spec.operators import KernelId
from tests import processes

pytestmark = pytest.mark.compiler

OPERATORS = """
import halide as hl
import halide_torch as ht


def copy_with(device_api=None, backward=None, libraries=("cublas", "cusolver")):
    @ht.operator(
        "x[N] -> out[N]",
        backward=backward,
        dtypes=["float32"],
        sources=["stage.cpp"],
        libraries=libraries,
    )
    @hl.generator(name="through_stage")
    class through_stage:
        x = hl.InputBuffer(None, 1)
        mode = hl.InputScalar(hl.Int(32))
        out = hl.OutputBuffer(None, 1)

        def generate(self):
            i, doubled = hl.Var(), hl.Func("doubled")
            doubled[i] = 2 * self.x[i]
            self.out[i] = copied(self, doubled, device_api)[i] + 1

    return through_stage


def copied(generator, func, device_api=None):
    device = hl.DeviceAPI.CUDA if generator.target().has_gpu_feature() else hl.DeviceAPI.Host
    result = hl.Func("copied")
    arguments = [func, generator.mode]
    result.define_extern("copy", arguments, hl.Float(32), 1, device_api=device_api or device)
    return result


@hl.generator(name="gradient")
class gradient:
    x = hl.InputBuffer(None, 1)
    mode = hl.InputScalar(hl.Int(32))
    d_out = hl.InputBuffer(None, 1)
    d_x = hl.OutputBuffer(None, 1)

    def generate(self):
        i, doubled = hl.Var(), hl.Func("doubled")
        doubled[i] = 2 * self.d_out[i]
        self.d_x[i] = copied(self, doubled)[i]


through_stage = copy_with(backward=gradient)


@ht.operator("x[N] -> out[N]", backward=False, dtypes=["float32"])
@hl.generator(name="negate")
class negate:
    x = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        self.out[hl._] = -self.x[hl._]
"""

STAGE = """
#include <HalideRuntime.h>
#include <c10/util/Exception.h>

#include <cstring>

#include "status.h"

#ifdef HALIDE_TORCH_CUDA
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAStream.h>
#endif

extern "C" int copy(halide_buffer_t* in, int mode, halide_buffer_t* out) {
  if (in->is_bounds_query()) {
    in->dim[0] = out->dim[0];
    return 0;
  }
  if (mode == 1) throw std::runtime_error("a standard complaint");
  TORCH_CHECK(mode != 2, "torch's complaint");
  if (mode == 3) throw 3;
  if (mode == 4) return STATUS;
#ifdef HALIDE_TORCH_CUDA
  if (mode == 5) TORCH_CUDABLAS_CHECK(CUBLAS_STATUS_NOT_SUPPORTED);
  if (mode == 6) TORCH_CUSOLVER_CHECK(CUSOLVER_STATUS_ALLOC_FAILED);
  C10_CUDA_CHECK(cudaMemcpyAsync((void*)out->device, (void*)in->device, out->size_in_bytes(),
                                 cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
#else
  std::memcpy(out->host, in->host, out->size_in_bytes());
#endif
  return 0;
}
"""


def write_project(folder):
    (folder / "stages.py").write_text(OPERATORS)
    (folder / "stage.cpp").write_text(STAGE)
    (folder / "status.h").write_text("#define STATUS 7\n")
    return folder / "stages.py"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("extern"))


@pytest.fixture(scope="module")
def operators(source):
    return runpy.run_path(str(source))


@pytest.fixture
def cuda_headers():
    try:
        TorchFiles.find().cuda_includes()
    except Refusal as refusal:
        pytest.skip(str(refusal))


@pytest.fixture
def stage_device(request, device):
    if device == "cuda":
        request.getfixturevalue("cuda_headers")
    return device


@pytest.fixture
def example():
    return importlib.import_module("examples.colour_fit")


def test_a_stage_runs_forward_and_in_a_hand_written_backward(operators, stage_device):
    x, upstream = torch.randn(2, 300)
    leaf = x.to(stage_device, copy=True).requires_grad_()
    out = operators["through_stage"](leaf, 0)
    out.backward(upstream.to(stage_device))
    torch.testing.assert_close(out.cpu(), 2 * x + 1)
    torch.testing.assert_close(leaf.grad.cpu(), 2 * upstream)


@pytest.mark.parametrize(
    ("mode", "problem"),
    [
        (1, "a standard complaint"),
        (2, "torch's complaint"),
        (3, "it threw something that is not a std::exception"),
        (4, "it returned 7"),
    ],
)
def test_a_failure_reaches_python_and_the_next_call_works(operators, stage_device, mode, problem):
    x = torch.randn(5)
    with pytest.raises(RuntimeError) as caught:
        operators["through_stage"](x.to(stage_device), mode)
    assert str(caught.value) == f"through_stage: the extern stage 'copy' failed: {problem}"
    torch.testing.assert_close(operators["through_stage"](x.to(stage_device), 0).cpu(), 2 * x + 1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mode", "name"), [(5, "CUBLAS_STATUS_NOT_SUPPORTED"), (6, "CUSOLVER_STATUS_ALLOC_FAILED")]
)
def test_each_macro_raises_its_named_error_and_leaks_nothing(operators, cuda_headers, mode, name):
    x = torch.randn(5).cuda()
    gc.collect()
    allocated = torch.cuda.memory_allocated()
    with pytest.raises(RuntimeError, match=f"'copy' failed: .* error: {name}"):
        operators["through_stage"](x, mode)
    gc.collect()  # The traceback holds the output.
    assert torch.cuda.memory_allocated() == allocated


@pytest.mark.cuda
def test_a_host_stage_is_refused_on_cuda(operators):
    on_host = operators["copy_with"](operators["hl"].DeviceAPI.Host)
    with pytest.raises(RuntimeError, match="on the host"):
        on_host(torch.randn(5).cuda(), 0)


def test_no_derivative_is_derived_through_a_stage(operators):
    refusal = "no gradient can be derived through the extern stage 'copy'.*backward="
    x = torch.randn(5, requires_grad=True)
    out = operators["copy_with"]()(x, 0)
    with pytest.raises(RuntimeError, match=refusal):
        out.sum().backward()
    loss = operators["through_stage"](x, 0).square().sum()
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match=refusal):
        first.sum().backward()


def test_a_scalar_whose_type_varies_is_refused(tmp_path):
    source = write_project(tmp_path)
    source.write_text(OPERATORS.replace("hl.Int(32)", "None").replace('["float32"]', "None"))
    with pytest.raises(RuntimeError, match="'mode' changes type with the caller's dtype"):
        runpy.run_path(str(source))["through_stage"](torch.randn(5), 0.0)


def test_an_edited_header_is_compiled_again(tmp_path):
    source = write_project(tmp_path)
    for status in (7, 8):
        (tmp_path / "status.h").write_text(f"#define STATUS {status}\n")
        with pytest.raises(RuntimeError, match=f"it returned {status}"):
            runpy.run_path(str(source))["through_stage"](torch.randn(5), 4)


def test_a_library_file_is_linked_and_its_absence_fails_the_build(tmp_path):
    operators = runpy.run_path(str(write_project(tmp_path)))
    (tmp_path / "status.h").write_text("int status();\n#define STATUS status()\n")
    with pytest.raises(RuntimeError, match=r"cannot build(?s:.*)status\(\)"):
        operators["through_stage"](torch.randn(5), 4)

    (tmp_path / "status.cpp").write_text("int status() { return 9; }\n")
    run = functools.partial(subprocess.run, cwd=tmp_path, check=True)
    run(["c++", "-shared", "-fPIC", "status.cpp", "-o", "libstatus.so"])
    with pytest.raises(RuntimeError, match="it returned 9"):
        operators["copy_with"](libraries=["libstatus.so"])(torch.randn(5), 4)


def unpacked_wheel(source, name, folder, prelude=""):
    script = f"{prelude}\nfrom halide_torch._cli import main\nmain()"
    log = processes.run(script, "build", source, "--name", name, "-o", folder)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return log


@pytest.fixture(scope="module")
def wheel_without_cuda(source, tmp_path_factory):
    """As built beside a torch for the CPU or for ROCm."""
    prelude = (
        "import dataclasses\n"
        "from halide_torch._compiler.build.torch_files import TorchFiles\n"
        "torch = dataclasses.replace(TorchFiles.find(), cuda=None)\n"
        "TorchFiles.find = lambda: torch"
    )
    folder = tmp_path_factory.mktemp("wheel")
    return folder, unpacked_wheel(source, "cpu_stages", folder, prelude)


def test_a_wheel_leaves_out_only_the_variant_that_it_cannot_build(wheel_without_cuda):
    folder, log = wheel_without_cuda
    assert "warning: through_stage: its extern stages cannot be built for CUDA" in log
    manifest = open_library(next(folder.glob("cpu_stages/kernels.*"))).manifest
    assert "without CUDA" in manifest.refusals[KernelId("through_stage", (), "float32", "cuda")]
    assert KernelId("negate", (), "float32", "cuda") in manifest.kernels
    script = """
        import sys, torch
        sys.path.append(sys.argv[1])
        import cpu_stages
        x = torch.randn(9, requires_grad=True)
        torch.testing.assert_close(cpu_stages.through_stage(x, 0), 2 * x + 1)
        assert torch.autograd.gradcheck(cpu_stages.through_stage, (x, 0), eps=0.1, atol=1e-3)
        assert "halide" not in sys.modules
    """
    processes.run(script, folder)


def test_a_wheel_names_its_torch_when_loaded_with_another(wheel_without_cuda, monkeypatch):
    built = torch.__version__.partition("+")[0]
    monkeypatch.syspath_prepend(wheel_without_cuda[0])
    monkeypatch.setattr(torch, "__version__", "9.9.0+cpu")
    package, x = importlib.import_module("cpu_stages"), torch.randn(5)
    with pytest.raises(RuntimeError, match=f"built for torch {built}, but this is torch 9.9.0;"):
        package.through_stage(x, 0)
    assert torch.equal(package.negate(x), -x)


@pytest.mark.cuda
def test_a_wheel_runs_its_stages_on_cuda(source, cuda_headers, tmp_path):
    unpacked_wheel(source, "cuda_stages", tmp_path)
    records = json.loads((tmp_path / "cuda_stages" / "extern.json").read_text())
    assert {record["cuda"] for record in records} == {None, torch.version.cuda}
    script = """
        import sys, torch
        sys.path.append(sys.argv[1])
        import cuda_stages
        x = torch.randn(9)
        torch.testing.assert_close(cuda_stages.through_stage(x.cuda(), 0).cpu(), 2 * x + 1)
    """
    processes.run(script, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("pixels", [37, 5000])
def test_the_colour_fit_matches_lstsq(request, example, real_device, dtype, pixels):
    if real_device == "cuda":
        request.getfixturevalue("cuda_headers")
    source, goal = torch.rand(2, 3, pixels, dtype=dtype).mT
    expected = torch.linalg.lstsq(example.features_of(source.double()), goal.double()).solution
    matrix = example.colour_fit(source.to(real_device), goal.to(real_device))
    torch.testing.assert_close(matrix.cpu(), expected.T.to(dtype))


def test_the_colour_fit_reports_a_singular_system(example):
    with pytest.raises(RuntimeError, match=r"'solve_positive' failed: .*not positive-definite"):
        example.colour_fit(torch.zeros(20, 3), torch.rand(20, 3))


def test_the_colour_fit_links_and_loads_for_cuda_with_no_gpu(example, cuda_headers):
    from halide_torch._compiler.build.first_use import build_shared_library
    from halide_torch._compiler.build.kernels import KernelRequest

    wanted = KernelId("colour_fit", (), "float32", "cuda")
    path = build_shared_library(KernelRequest(example.colour_fit._declaration, wanted))
    assert wanted in open_library(path).kernels
    binary = path.read_bytes()
    assert b"cublasDgemm" in binary
    assert b"cusolverDnDpotrf" in binary
