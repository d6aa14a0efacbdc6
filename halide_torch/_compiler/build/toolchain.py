"""Finds and runs the machine's C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import BuildError


def find_compiler() -> list[str] | None:
    chosen = os.environ.get("CXX")
    defaults = ["cl"] if sys.platform == "win32" else ["c++", "g++", "clang++"]
    candidates = [shlex.split(chosen)] if chosen else [[name] for name in defaults]
    return next((command for command in candidates if shutil.which(command[0])), None)


def run_compiler(arguments: Sequence[str | Path], folder: Path) -> None:
    compiler = find_compiler()
    if compiler is None:
        raise BuildError(
            "no C++ compiler found: install g++ or clang (apt install g++, xcode-select --install, "
            "or Visual Studio's Build Tools), or point CXX at one"
        )
    done = subprocess.run(
        [*compiler, *map(str, arguments)], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise BuildError(f"the C++ compiler failed:\n{(done.stdout + done.stderr)[-4000:]}")
