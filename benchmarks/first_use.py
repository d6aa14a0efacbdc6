"""The time from an empty cache to the first gradient, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import halide_torch as ht

from .custom import sharpen, torch_sharpen
from .formula_cases import CASES, Case, uniform
from .race import print_table


def _smooth(image: torch.Tensor) -> Any:
    """Declared in the call, since that compiles its source."""
    generator = ht.cpp_generator("../examples/smooth_generator.cpp", "smooth")
    return ht.operator("input[H, W] -> output[H - 2, W - 2]", origin={"output": (1, 1)})(generator)(
        image
    )


def _case(name: str) -> Case:
    if name in CASES:
        return CASES[name]
    if name == "a C++ generator":
        return Case(_smooth, lambda: [uniform(256, 256)], "256x256")
    op: Any = sharpen if name == "sharpen" else torch.compile(torch_sharpen)
    return Case(op, lambda: [uniform(3, 256, 256), 0.5], "3x256x256")


def first_gradient(name: str) -> None:
    case = _case(name)
    arguments = case.arguments()
    start = time.perf_counter()
    outputs = case.op(*arguments)
    torch.stack(
        [o.sum() for o in (outputs if isinstance(outputs, tuple) else [outputs])]
    ).sum().backward()
    print(time.perf_counter() - start)


def row(name: str) -> list[str]:
    script = f"from benchmarks.first_use import first_gradient; first_gradient({name!r})"
    with tempfile.TemporaryDirectory() as cache:
        caches = {"HALIDE_TORCH_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        command, environment = [sys.executable, "-c", script], os.environ | caches
        times = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
    return [name, _case(name).shape, *(f"{seconds:.2f}" for seconds in times)]


def wheel_seconds(*options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "two_ops.py")
        source.write_text("from benchmarks.custom import gate, sharpen")
        command = [sys.executable, "-m", "halide_torch", "build", str(source), "-o", folder]
        start, environment = time.perf_counter(), os.environ | {"HALIDE_TORCH_CACHE": folder}
        subprocess.run([*command, *options], env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    print_table(
        "The first forward and backward, in seconds past the imports",
        ["Formula", "Size", "empty cache", "warm cache, new process"],
        map(row, ("sharpen", "sharpen by torch.compile", "a C++ generator", *CASES)),
    )
    choices = ("", "--dtypes float32 float64", "--dtypes float32 --no-cuda")
    print_table(
        "halide-torch build of a gate and sharpen",
        ["Options", "Seconds"],
        ([options, f"{wheel_seconds(*options.split()):.1f}"] for options in choices),
    )
