"""Runs Python in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PROJECT = Path(__file__).parent.parent


def start(*arguments, **variables):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PROJECT)]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """Returns what it printed, and fails the test if it failed."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output


def run(script, *arguments, **variables):
    return finish(start("-c", textwrap.dedent(script), *arguments, **variables))
