"""Has setuptools build the extension through CMakeLists.txt."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PROJECT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        build = Path(self.build_temp).resolve()
        # The cached paths of an earlier isolated build no longer exist.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DHALIDE_TORCH_OUTPUT_DIR={output}"]
        subprocess.run(["cmake", "-S", PROJECT, "-B", build, *options], check=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
        subprocess.run(["cmake", "--build", build, "--config", "Release", "-j", jobs], check=True)


check = [sys.executable, str(PROJECT / "build_ops.py"), "--check"]
generators_are_due = subprocess.run(check, capture_output=True, check=False).returncode != 0
for_the_generators = ["filelock>=3.12", "halide==21.*"]
if sys.platform != "darwin":
    for_the_generators += ["cuda-pathfinder>=1.2", "nvidia-cuda-nvrtc>=13"]

setup(
    ext_modules=[Extension("halide_torch._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=for_the_generators if generators_are_due else [],
)
