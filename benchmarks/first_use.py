"""The time from an empty cache to the first gradient, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

from .custom import sharpen, torch_sharpen
from .formula_cases import CASES, Case, uniform
from .race import print_table


def _case(name: str) -> Case:
    if name in CASES:
        return CASES[name]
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


def main() -> None:
    print_table(
        "The first forward and backward, in seconds past the imports",
        ["Formula", "Size", "empty cache", "warm cache, new process"],
        [row(name) for name in ("sharpen", "sharpen by torch.compile", *CASES)],
    )
