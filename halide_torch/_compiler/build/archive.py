"""Writes a package's folder as a wheel that an index accepts."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version
from wheel.wheelfile import WheelFile

from ..._version import VERSION
from .linking import HALIDE_LICENCE, LICENCE_NAME


def write_wheel(package: Path, version: Version, from_torch: Iterable[str], folder: Path) -> Path:
    """`package` is alone in its parent. `from_torch` names the libraries that torch brings."""
    name, tag = (
        re.sub("_+", "_", package.name).lower(),
        re.sub(r"[-.]", "_", sysconfig.get_platform()),
    )
    info = package.with_name(f"{name}-{version}.dist-info")
    (info / "licenses").mkdir(parents=True)
    shutil.copy(HALIDE_LICENCE, info / "licenses" / LICENCE_NAME)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.4\nName: {name.replace('_', '-')}\nVersion: {version}\n"
        f"License-File: {LICENCE_NAME}\n"
        f"Requires-Python: >=3.11\nRequires-Dist: halide-torch>={VERSION}\n"
    )
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: halide-torch {VERSION}\n"
        f"Root-Is-Purelib: false\nTag: py3-none-{tag}\n"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, f"{name}-{version}-py3-none-{tag}.whl")
        with WheelFile(path, "w") as archive:
            archive.write_files(str(package.parent))
        if sys.platform == "linux":
            path = _with_manylinux_tag(path, from_torch)
        return Path(shutil.copy(path, folder))


def _with_manylinux_tag(wheel: Path, excluded: Iterable[str]) -> Path:
    """The oldest that its symbols allow."""
    folder = wheel.with_name("audited")
    options = ["--patcher=none", f"--wheel-dir={folder}", *(f"--exclude={e}" for e in excluded)]
    command = [sys.executable, "-m", "auditwheel", "repair", *options, str(wheel)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:  # It needs a library that manylinux does not promise.
        reason = done.stderr.strip().rpartition("\n")[2]
        print(
            f"warning: the wheel has no manylinux tag, so no index takes it: {reason}",
            file=sys.stderr,
        )
    return next(folder.glob("*.whl"), wheel)
