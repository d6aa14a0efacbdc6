"""Finds and runs the machine's C++ compiler."""

import os
import re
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
    candidates = [[chosen], _words(chosen)] if chosen else [[name] for name in defaults]
    return next((command for command in candidates if command and shutil.which(command[0])), None)


def _words(command: str) -> list[str]:
    """On Windows a backslash is part of a path."""
    try:
        return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError:  # An open quote.
        return []


def run_compiler(arguments: Sequence[str | Path], folder: Path) -> None:
    compiler = find_compiler()
    if compiler is None:
        chosen = os.environ.get("CXX")
        raise BuildError(
            "no C++ compiler found: install g++ or clang (apt install g++, xcode-select --install, "
            "or Visual Studio's Build Tools), or point CXX at one"
            + (f"; it is now '{chosen}', and there is no such program" if chosen else "")
        )
    done = subprocess.run(
        [*compiler, *map(str, arguments)], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        output = _shortened(done.stdout + done.stderr)
        raise BuildError(f"the C++ compiler failed ({' '.join(compiler)}):\n{output}")


def _shortened(output: str) -> str:
    """A compiler's first error is the one that matters."""
    return output if len(output) < 6000 else f"{output[:4000]}\n...\n{output[-1500:]}"


def with_own_headers(source: Path) -> list[Path]:
    """The source, and every file that it reaches through `#include "..."`."""
    files = [source]
    for file in files:
        for name in re.findall(r'#\s*include\s*"(.+?)"', file.read_text(errors="replace")):
            header = (file.parent / name).resolve()
            if header.is_file() and header not in files:
                files.append(header)
    return files
