"""Checks halide-torch on a GPU host that has no network and no Halide.

    python tools/gpu_report.py bundle        # anywhere, after `python build_ops.py`
    tar xf halide-torch-gpu.tar.gz && cd halide-torch-gpu
    python tools/gpu_report.py run           # on the GPU host; writes gpu-report.md

The host needs torch, pytest, Hypothesis, pybind11, CMake and g++. The extension is built inside
the unpacked folder, and nothing else on the host is changed.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
BUNDLE_NAME = "halide-torch-gpu"
LARGEST_BUNDLE = 40_000_000
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
SANITIZED_TESTS = ["tests/cuda/test_memory_access.py", "tests/cuda/test_graphs.py"]
# These reach every shape of automatic kernel, and need the compiler.
SANITIZED_TESTS += [
    "tests/compiler/schedule/test_gpu_kernels.py",
    "tests/compiler/functions/test_scans.py",
]
DESCRIBE_MACHINE = """
import platform, sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
print(f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
"""


def make_bundle(path: Path) -> None:
    """The sources, and the generated libraries that spare the host from needing Halide."""
    if subprocess.run(
        [sys.executable, PROJECT / "build_ops.py", "--check"], check=False
    ).returncode:
        sys.exit("error: build/ops is missing or out of date; run `python build_ops.py`")
    list_sources = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    sources = subprocess.check_output(list_sources, cwd=PROJECT, text=True).split("\0")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as bundle:
        for name in (*(name for name in sources if (PROJECT / name).is_file()), "build/ops"):
            bundle.add(PROJECT / name, f"{BUNDLE_NAME}/{name}")
    size = path.stat().st_size
    print(f"{path}: {size / 1e6:.1f} MB")
    if size > LARGEST_BUNDLE:
        sys.exit(f"error: the bundle is over {LARGEST_BUNDLE / 1e6:.0f} MB")


@dataclass(frozen=True)
class Step:
    title: str
    command: list[str]
    required: bool = False  # The later steps mean nothing if this one fails.


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    output: str = ""
    seconds: float = 0.0


def steps() -> list[Step]:
    marks = "(cuda or hardware) and not simulator"
    if not importlib.util.find_spec("halide"):
        marks += " and not compiler"
    parallel = ["-n", "auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    configure = ["cmake", "-S", ".", "-B", "build/gpu", f"-DPython_EXECUTABLE={sys.executable}"]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    sanitized = [*PYTEST, "-m", marks, *SANITIZED_TESTS]
    with_barriers = ["-k", "exact_bounds or test_gpu_kernels or test_scans"]
    return [
        Step("machine", [sys.executable, "-c", DESCRIBE_MACHINE], required=True),
        Step("configure", configure, required=True),
        Step("build", ["cmake", "--build", "build/gpu", "-j", str(os.cpu_count())], required=True),
        Step("tests", [*PYTEST, *parallel, "-m", marks]),
        Step("memcheck", [*sanitizer, "--tool=memcheck", *sanitized]),
        Step("racecheck", [*sanitizer, "--tool=racecheck", *sanitized, *with_barriers]),
        Step("synccheck", [*sanitizer, "--tool=synccheck", *sanitized, *with_barriers]),
        Step("benchmark", [sys.executable, "-m", "benchmarks.cuda"]),
        Step("model", [sys.executable, "-m", "benchmarks.gpu_model"]),
    ]


def run_step(step: Step) -> Outcome:
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/local/cuda/bin"]
    program = shutil.which(step.command[0], path=os.pathsep.join(folders))
    if not program:
        return Outcome(step, f"not run: {step.command[0]} is not installed")
    start = time.monotonic()
    child = subprocess.run(
        [program, *step.command[1:]],
        cwd=PROJECT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    verdict = f"failed with status {child.returncode}" if child.returncode else "passed"
    return Outcome(step, verdict, child.stdout, time.monotonic() - start)


def render(planned: list[Step], outcomes: list[Outcome]) -> str:
    lines = ["# GPU report", ""]
    if os.environ.get("HALIDE_TORCH_SIMULATOR"):
        lines += ["**This is a rehearsal on the simulated driver. No GPU was used.**", ""]
    done = {outcome.step.title: outcome for outcome in outcomes}
    lines += ["| Step | Result | Seconds |", "| --- | --- | --- |"]
    for step in planned:
        outcome = done.get(step.title, Outcome(step, "not run"))
        lines.append(f"| {step.title} | {outcome.verdict} | {outcome.seconds:.0f} |")
    for outcome in outcomes:
        command = f"$ {shlex.join(outcome.step.command)}"
        lines += ["", f"## {outcome.step.title}", "", "```", command, outcome.output.strip(), "```"]
    return "\n".join(lines) + "\n"


def write_report(path: Path, only: list[str] | None) -> bool:
    """Returns whether every chosen step ran and passed."""
    planned, outcomes = steps(), []
    for step in planned:
        if only and step.title not in only and not step.required:
            continue
        outcome = run_step(step)
        outcomes.append(outcome)
        print(f"{step.title}: {outcome.verdict}", flush=True)
        path.write_text(render(planned, outcomes))  # Each time, in case the host is taken away.
        if step.required and outcome.verdict != "passed":
            break
    print(f"The report is in {path}.")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    bundle = commands.add_parser("bundle", help="pack the sources and the generated libraries")
    bundle.add_argument("-o", "--output", type=Path, default=Path(f"dist/{BUNDLE_NAME}.tar.gz"))
    run = commands.add_parser("run", help="build, test, sanitize and time on this host's GPU")
    run.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"))
    optional = [step.title for step in steps() if not step.required]
    run.add_argument("--only", nargs="+", choices=optional, help="build, then run just these")
    options = parser.parse_args()
    if options.command == "bundle":
        make_bundle(options.output)
    elif not write_report(options.output, options.only):
        sys.exit(1)


if __name__ == "__main__":
    main()
