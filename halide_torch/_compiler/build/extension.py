"""Keeps the build folder of the extension's operators up to date."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ..binding.targets import HOST
from ..errors import BuildError, require_halide
from .cache import Cache, digest


def _stamp(project: Path, output: Path) -> str:
    """Covers the build's sources and products, and needs no Halide."""
    package = project / "halide_torch"
    files = [
        *(project / "generators").rglob("*.py"),
        *(package / "_compiler").rglob("*.py"),
        *(package / "_compiler" / "build" / "templates").glob("*.in"),
        *(package / "_spec").glob("*.py"),
        *(package / "csrc" / name for name in ("arithmetic.h", "teams.cuh")),
        *(package / name for name in ("_decorator.py", "math.py")),
    ]
    sources = [(file.name, digest(file.read_bytes())) for file in files if file.is_file()]
    products = [
        (file.relative_to(output).as_posix(), file.stat().st_size)
        for file in output.rglob("*")
        if file.is_file() and file.name != "stamp"
    ]
    return digest(HOST, sorted(sources), sorted(products))


def is_current(project: Path, output: Path) -> bool:
    stamp = output / "stamp"
    return stamp.is_file() and stamp.read_text() == _stamp(project, output)


def generate(project: Path, output: Path, emit: Sequence[str], workers: int | None) -> None:
    require_halide()
    from ..frontend.discovery import declared_in
    from .ahead_of_time import build_library, describe, members_of
    from .linking import HALIDE_INCLUDE, HALIDE_LICENCE, LICENCE_NAME

    declarations, on_first_use = declared_in(project), declared_in(project, "ops")
    if any(declaration.sources for declaration in (*declarations, *on_first_use)):
        raise BuildError("operators with C++ sources would tie the extension to one torch")
    kernels = output / "kernels"
    library = build_library(
        members_of(declarations), Cache(kernels), emit=tuple(emit), workers=workers
    )
    describe(members_of(on_first_use), library.manifest, workers)

    used = {entry.name for entry in (*library.kernels, library.runtime)}
    for file in kernels.iterdir():
        if file.is_dir():
            shutil.rmtree(file)
        elif file.name.partition(".")[0] not in used and not file.name.startswith("verified_"):
            file.unlink()
    for header in ("HalideRuntime.h", "HalideRuntimeCuda.h"):
        _write(output / "include" / header, (HALIDE_INCLUDE / header).read_text())
    shutil.copyfile(HALIDE_LICENCE, output / LICENCE_NAME)
    _write(output / "library.cpp", library.wrapper_source())
    archives = (f'  "${{CMAKE_CURRENT_LIST_DIR}}/kernels/{a.name}"\n' for a in library.archives())
    _write(output / "libraries.cmake", f"set(HALIDE_TORCH_LIBRARIES\n{''.join(archives)})\n")
    _write(output / "stamp", _stamp(project, output))


def _write(path: Path, text: str) -> None:
    """Leaves an unchanged file's time alone, so that CMake does not rebuild."""
    if not path.is_file() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
