"""Races halide-torch against PyTorch on two threads, and prints Markdown tables."""

import argparse
import importlib
import platform
from pathlib import Path

import torch

SUITES = (
    "arithmetic",
    "calls",
    "custom",
    "first_use",
    "functions",
    "gpu_model",
    "imaging",
    "models",
    "ops",
    "recurrences",
    "scheduler",
    "tuning",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {SUITES}; all by default")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--chart", type=Path, help="where to draw the speed-ups of ht.ops")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

torch.set_num_threads(options.threads)
capability = torch.backends.cpu.get_cpu_capability()
print(f"torch {torch.__version__}, {platform.machine()} {capability}, {options.threads} threads")
for suite in options.suites or SUITES:
    arguments = {"chart": options.chart} if suite == "ops" else {}
    importlib.import_module(f"benchmarks.{suite}").main(**arguments)
