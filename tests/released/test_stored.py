"""Files that releases wrote, in each of their formats. They are never made again."""

import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch

from halide_torch._spec.operators import FORMAT_VERSION, RELEASED_FORMATS

from ..processes import run

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")


def installed(version, folder):
    (wheel,) = (HERE / f"format{version}").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    return folder


@pytest.mark.parametrize("version", [v for v in RELEASED_FORMATS if v != FORMAT_VERSION])
def test_a_wheel_of_each_earlier_format(version, device, tmp_path):
    script = f"""
        import os, sys
        sys.modules["halide"] = None
        sys.path.insert(0, sys.argv[1])
        import torch, stored_ops
        from torch.testing import assert_close
        if "HALIDE_TORCH_SIMULATOR" in os.environ:
            from tests.simulator import install_torch_kernels
            install_torch_kernels()
        a, b = torch.rand(2, 3, 4, dtype=torch.float64).to("{device}").requires_grad_()
        assert_close(stored_ops.gate(a, b), a * b.sigmoid())
        assert_close(stored_ops.smooth(a, 0.25)[1], a.square().sum(1))
        assert torch.autograd.gradcheck(stored_ops.smooth, (a, 0.25))
        assert torch.autograd.gradgradcheck(stored_ops.gate, (a, b))
        large = torch.rand(301, 303)
        assert_close(stored_ops.gate(large, large), large * large.sigmoid())
    """
    run(script, installed(version, tmp_path))


@pytest.mark.compiler
def test_exported_programs_and_pickles(tmp_path):
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import torch, stored_ops, tests.released.operators
        from torch.testing import assert_close
        stored = torch.load(f"{sys.argv[2]}/modules.pt", weights_only=False)
        model = torch.export.load(f"{sys.argv[2]}/model.pt2")
        drop_ins = torch.export.load(f"{sys.argv[2]}/drop_ins.pt2")
        assert_close(model.module()(*stored["inputs"]), stored["output"])
        assert_close(drop_ins.module()(*stored["inputs"]), torch.load(f"{sys.argv[2]}/drop_ins.pt"))
    """
    run(script, installed(3, tmp_path), HERE / "format3")


@pytest.mark.compiler
def test_a_schedule_file():
    from .operators import define_smooth

    smooth, image = define_smooth(schedule=HERE / "format3" / "smooth.json"), torch.rand(700, 900)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*another formula.*")
        torch.testing.assert_close(smooth(image, 0.25)[1], image.square().sum(1))
