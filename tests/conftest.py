import importlib.util
import os
import tempfile

import hypothesis
import pytest
import torch

SIMULATED = bool(os.environ.get("HALIDE_TORCH_SIMULATOR"))

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # A run starts with no kernels and no compiled graphs; xdist's workers share their parent's.
    for variable in ("HALIDE_TORCH_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        if variable not in os.environ:
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            config.add_cleanup(folder.cleanup)
            os.environ[variable] = folder.name
    # Two workers share the cores, so a thread that spins while it waits only slows the other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if SIMULATED:
        from tests.simulator import install_torch_kernels

        install_torch_kernels()


def missing_requirement(item):
    if item.get_closest_marker("compiler") and not importlib.util.find_spec("halide"):
        return "needs Halide"
    needs = {name for name in ("cuda", "simulator", "hardware") if item.get_closest_marker(name)}
    if needs and torch.version.cuda is None:
        return "needs a CUDA build of torch"
    if "hardware" in needs and (SIMULATED or not torch.cuda.is_available()):
        return "needs a real GPU"
    if "simulator" in needs and not SIMULATED:
        return "needs the simulated driver: python -m tests.simulator -m pytest -m cuda"
    if needs and not torch.cuda.is_available():
        return "needs a GPU, or the simulated driver: python -m tests.simulator -m pytest -m cuda"
    return None


def pytest_runtest_setup(item):
    if reason := missing_requirement(item):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    runs_anywhere = item.get_closest_marker("cuda") and not item.get_closest_marker("hardware")
    if report.skipped and runs_anywhere and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI may not skip a test of the simulated driver: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.hardware])]
)
def real_device(request):
    """For what the simulated driver cannot run, such as Triton's kernels."""
    return request.param
