"""Runs the launcher's tests under AddressSanitizer and UBSan, and then the soak."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
BUILD = PROJECT / "build" / "sanitize"
TREE = BUILD / "tree"
TESTS = ["tests/test_values.py", "tests/test_errors.py"]
CONFIRM_SANITIZED = """
import pathlib, halide_torch
assert b"__asan_report" in pathlib.Path(halide_torch._C.__file__).read_bytes(), halide_torch._C
"""


def build_tree() -> None:
    """A copy of the package and its tests, so that the project's own extension stays as it is."""
    binaries = shutil.ignore_patterns("*.so", "__pycache__")
    for folder in ("halide_torch", "tests"):
        shutil.rmtree(TREE / folder, ignore_errors=True)
        shutil.copytree(PROJECT / folder, TREE / folder, ignore=binaries)
    shutil.copy(PROJECT / "pyproject.toml", TREE)
    options = [
        "-DHALIDE_TORCH_SANITIZE=ON",
        f"-DHALIDE_TORCH_OUTPUT_DIR={TREE / 'halide_torch'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_CXX_COMPILER=g++",
    ]
    subprocess.run(["cmake", "-S", PROJECT, "-B", BUILD / "cmake", *options], check=True)
    subprocess.run(["cmake", "--build", BUILD / "cmake", "-j", str(os.cpu_count())], check=True)


def sanitized_environment() -> dict[str, str]:
    # Python has neither, and ASan can intercept a throw only if it finds libstdc++ at startup.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": ":".join(runtimes),
        # Python and torch free little at exit, so leaks are left to the soak.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def main() -> None:
    if sys.platform != "linux":
        sys.exit("error: this check needs Linux and g++")
    build_tree()
    # A sanitizer's report would die with the process inside pytest's capture of descriptors.
    pytest = ["-m", "pytest", "-q", "--capture=sys", *TESTS]
    environment = sanitized_environment()
    for arguments in (["-c", CONFIRM_SANITIZED], ["-m", "tests.simulator", *pytest]):
        subprocess.run([sys.executable, *arguments], cwd=TREE, env=environment, check=True)
    subprocess.run([sys.executable, "-m", "tools.soak"], cwd=PROJECT, check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error}")
