"""Installs one wheel beside each supported torch, and runs the suite there.

The extension is built once per Python version, and never again for a torch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
WORK = PROJECT / "build" / "matrix"
DEFAULT_CELLS = ["3.11:2.10.0", "3.11:2.13.0+cpu", "3.11:2.14.1", "3.12:newest"]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# Everything that the tests use but the package's Python.
TEST_FOLDERS = (
    "halide_torch/csrc",
    "tests",
    "benchmarks",
    "examples",
    "generators",
    "docs",
    "tools",
)


def run(*command: str | Path, cwd: Path = PROJECT, check: bool = True) -> bool:
    return subprocess.run(command, cwd=cwd, check=check).returncode == 0


def environment(python: str, torch: str) -> Path:
    """Kept between runs, since a torch takes gigabytes."""
    folder = WORK / f"python{python}-torch{torch}"
    interpreter = folder / "bin" / "python"
    if not interpreter.exists():
        base = shutil.which(f"python{python}") or sys.exit(f"python{python} is not on the PATH")
        run(base, "-m", "venv", folder)
    install = (interpreter, "-m", "pip", "install", "--quiet")
    if torch == "newest":
        run(*install, "--upgrade", "torch")
    elif not run(*install, f"torch=={torch}", check=not torch.endswith("+cpu")):
        run(*install, f"torch=={torch}", "--extra-index-url", CPU_INDEX)
    return interpreter


def build_wheel(interpreter: Path, folder: Path) -> Path:
    run(interpreter, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, PROJECT)
    return next(folder.glob("*.whl"))


def run_suite(interpreter: Path, wheel: Path, pytest_arguments: list[str]) -> bool:
    install = (interpreter, "-m", "pip", "install", "--quiet")
    run(*install, "--force-reinstall", "--no-deps", wheel)
    run(*install, f"{wheel}[test]")
    # Away from the checkout's halide_torch/, so that the wheel is what gets imported.
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        for folder in TEST_FOLDERS:
            shutil.copytree(PROJECT / folder, copy / folder)
        for file in PROJECT.iterdir():
            if file.is_file():
                shutil.copy(file, copy)
        pytest = ("-m", "pytest", "-q", "-n", str(os.cpu_count()), *pytest_arguments)
        on_cpu = run(interpreter, *pytest, "-m", "not cuda", cwd=copy, check=False)
        simulated = ("-m", "tests.simulator", *pytest, "-m", "cuda")
        return run(interpreter, *simulated, cwd=copy, check=False) and on_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--cell", action="append", help=f"PYTHON:TORCH; by default {DEFAULT_CELLS}")
    options, pytest_arguments = parser.parse_known_args()
    wheels: dict[str, Path] = {}
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        # Kernels do not depend on torch, so those compiled beside one must run beside the next.
        os.environ.setdefault("HALIDE_TORCH_CACHE", str(Path(temporary, "kernels")))
        for cell in options.cell or DEFAULT_CELLS:
            python, torch = cell.split(":")
            interpreter = environment(python, torch)
            if python not in wheels:
                wheels[python] = build_wheel(interpreter, Path(temporary, python))
            print(f"== Python {python}, torch {torch}", flush=True)
            results[cell] = run_suite(interpreter, wheels[python], pytest_arguments)
    for cell, passed in results.items():
        print(f"{cell:<18} {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
