"""Runs code in a new interpreter, for what happens only once in a process."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def run_python(
    *arguments: str, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=PROJECT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def in_new_process(
    function: Callable[..., None], *arguments: object, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Calls a module-level function, and fails unless the process ends well."""
    script = f"""
from tests import simulator
from {function.__module__} import {function.__name__} as function

if simulator.is_active():
    simulator.install_torch_kernels()
function(*{arguments!r})
"""
    child = run_python("-c", script, environment=environment)
    assert child.returncode == 0, child.stdout + child.stderr
    return child
