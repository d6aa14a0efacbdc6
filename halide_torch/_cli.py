"""The `halide-torch` command."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from . import add
from ._compiler.build.cache import user_cache_folder
from ._compiler.build.toolchain import find_compiler
from ._compiler.errors import BuildError, require_halide
from ._runtime.execute.kernels import cpu_variant
from ._spec.operators import FLOATING_DTYPES, FORMAT_VERSION
from ._version import VERSION


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="halide-torch")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the CPU variant, CUDA and the cache")
    build = commands.add_parser("build", help="make a wheel of a file's operators")
    build.add_argument("file", type=Path, help="a Python file that uses @ht.operator")
    build.add_argument("--name", help="the package to import; the file's name by default")
    build.add_argument("--version", default="0.1.0", help="the wheel's version (%(default)s)")
    build.add_argument("-o", "--output", type=Path, default=Path("dist"), help="its folder (dist)")
    build.add_argument(
        "--dtypes",
        nargs="+",
        type=_dtypes,
        metavar="DTYPE",
        help="the kernels to hold, such as float32; all by default",
    )
    build.add_argument("--no-cuda", action="store_true", help="hold no CUDA kernels")
    options = parser.parse_args(arguments)

    if options.command == "info":
        for label, value in _info().items():
            print(f"{label:<13} {value}")
        return
    try:
        require_halide()
        from ._compiler.build.wheel import build_wheel

        name = options.name or options.file.stem
        dtypes = [dtype for each in options.dtypes or [FLOATING_DTYPES] for dtype in each]
        print(
            build_wheel(
                options.file, name, options.version, options.output, dtypes, not options.no_cuda
            )
        )
    except (BuildError, ImportError, OSError) as error:
        sys.exit(f"error: {error}")


def _dtypes(text: str) -> list[str]:
    names = [name.removeprefix("torch.") for name in text.split(",")]
    if not {*names} <= {*FLOATING_DTYPES}:
        raise argparse.ArgumentTypeError(
            f"expected any of {', '.join(FLOATING_DTYPES)}, got {text}"
        )
    return names


def _info() -> dict[str, str]:
    try:
        halide = metadata.version("halide")
    except metadata.PackageNotFoundError:
        halide = "not installed; only needed to compile operators"
    compiler = find_compiler()
    chosen = f" (CXX is '{os.environ['CXX']}')" if os.environ.get("CXX") else ""
    cache = user_cache_folder()
    megabytes = sum(file.stat().st_size for file in cache.glob("*.*")) / 1e6
    return {
        "halide-torch": f"{VERSION} (operator format {FORMAT_VERSION})",
        "Python": f"{platform.python_version()} on {sys.platform} {platform.machine()}",
        "torch": torch.__version__,
        "Halide": halide,
        "C++ compiler": " ".join(compiler)
        if compiler
        else f"not found{chosen}; only needed to compile operators",
        "CPU variant": f"{cpu_variant()} (torch runs at {torch.backends.cpu.get_cpu_capability()})",
        "CUDA": _cuda_status(),
        "cache": f"{cache} ({megabytes:.1f} MB)",
    }


def _cuda_status() -> str:
    if torch.version.cuda is None:
        return "not in use: this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "not in use: torch finds no driver or no device"
    verdicts = []
    for index in range(torch.cuda.device_count()):
        try:
            total = add(torch.ones(1).to(index), 1).item()
            verdict = "works" if total == 2 else f"1 + 1 gave {total}"
        except RuntimeError as error:
            verdict = str(error)
        verdicts.append(f"cuda:{index} {torch.cuda.get_device_name(index)}: {verdict}")
    return "; ".join(verdicts)
