"""Compiles a C++ generator into a program, against Halide's own wheel, and runs that."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import halide as hl

from ..errors import BuildError
from .cache import digest, open_cache
from .linking import HALIDE_INCLUDE
from .toolchain import run_compiler, with_own_headers

_MAIN = Path(__file__).parent / "templates" / "generator_main.cpp"
_SUFFIX = ".exe"
PIPELINE = "pipeline.hlpipe"


def _executable(source: Path) -> Path:
    pattern = {"win32": "Halide.lib", "darwin": "libHalide.dylib"}.get(sys.platform, "libHalide.so")
    library = next(Path(hl.install_dir()).glob(f"lib*/{pattern}"))
    texts = [file.read_bytes() for file in (_MAIN, *with_own_headers(source))]
    name = f"generator_{digest(library, library.stat().st_size, *texts)}"
    # It runs for a moment only, so optimizing would not repay its time.
    if sys.platform == "win32":
        flags = ["/nologo", "/std:c++17", "/EHs", "/MD", f"/FI{source}", f"/Fe:{name}{_SUFFIX}"]
    else:
        flags = ["-std=c++17", "-O0", "-include", str(source), "-o", name + _SUFFIX]
        flags += ["-pthread", f"-Wl,-rpath,{library.parent}"]
    includes = [
        f"-I{folder}" for folder in (HALIDE_INCLUDE, Path(hl.install_dir(), "share", "tools"))
    ]
    arguments = [*flags, *includes, str(_MAIN), str(library)]
    return open_cache().get(name, lambda folder: run_compiler(arguments, folder)).file(_SUFFIX)


def run_program(
    source: Path, name: str, target: object, settings: Mapping[str, str], serialize: bool
) -> tuple[list[list[str]], bytes]:
    """The words of each line that generator_main.cpp prints, and the pipeline if it is wanted."""
    command = [str(_executable(source)), name, str(target), *[PIPELINE] * serialize]
    command += [f"{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise BuildError(f"{source.name}: {done.stderr.strip()[-4000:] or 'it crashed'}")
        pipeline = Path(folder, PIPELINE).read_bytes() if serialize else b""
    lines = [line.split() for line in done.stdout.splitlines()]  # The generator may print too.
    return [words[1:] for words in lines if words[:1] == ["halide_torch"]], pipeline
