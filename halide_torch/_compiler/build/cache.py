"""A folder of build products, safe for many threads and processes at once.

An entry is some files and a record of their hashes. Each is renamed into place, the record last,
so a killed build leaves no entry, and a damaged one fails its hashes and is built again. Whoever
builds an entry holds its lock, so the others wait and then find it.
"""

import collections
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._version import VERSION
from .limits import CACHE_MEGABYTES

_DIGITS = 20
_SCRATCH = "building-"
_IN_USE_SECONDS = 600  # Another process may be about to link it or to load it.


def digest(*parts: object) -> str:
    hasher = hashlib.sha256(VERSION.encode())
    for part in parts:
        hasher.update(
            hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest()
        )
    return hasher.hexdigest()[:_DIGITS]


def user_cache_folder() -> Path:
    if chosen := os.environ.get("HALIDE_TORCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.path.expanduser(base), "halide-torch").absolute()


@dataclass(frozen=True)
class Entry:
    folder: Path
    name: str
    facts: Any  # What the build returned.
    built: bool  # Just now, rather than found.

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{suffix}"


@dataclass(frozen=True)
class Cache:
    folder: Path
    read_only: Path | None = None  # Searched as well.

    def find(self, name: str) -> Entry | None:
        for folder in filter(None, (self.folder, self.read_only)):
            try:
                record = json.loads((folder / f"{name}.json").read_text())
                if record["seal"] == _seal(folder, record["files"], record["facts"]):
                    _mark_used(folder / f"{name}.json")
                    return Entry(folder, name, record["facts"], built=False)
            except (OSError, ValueError, KeyError, TypeError):
                continue
        return None

    def get(self, name: str, build: Callable[[Path], Any]) -> Entry:
        """`build` writes files that start with `name` into a folder, and returns JSON data."""
        if entry := self.find(name):
            return entry
        with self._lock(name):
            return self.find(name) or self._build(name, build)

    def tidy(self) -> None:
        """Removes what killed builds left; and, if it is too full, what was used longest ago."""
        for scratch in self.folder.glob(f"{_SCRATCH}*"):
            with (
                contextlib.suppress(TimeoutError),
                self._lock(scratch.name.removeprefix(_SCRATCH), 0),
            ):
                shutil.rmtree(scratch, ignore_errors=True)
        entries: dict[str, dict[Path, os.stat_result]] = collections.defaultdict(dict)
        for file in self.folder.glob(f"*_{'[0-9a-f]' * _DIGITS}.*"):
            with contextlib.suppress(FileNotFoundError):
                entries[file.name.partition(".")[0]][file] = file.stat()
        used = {name: max(s.st_atime for s in files.values()) for name, files in entries.items()}
        excess = sum(s.st_size for files in entries.values() for s in files.values())
        excess -= int(CACHE_MEGABYTES.value() * 1e6)
        for name in sorted(used, key=used.__getitem__):
            if excess <= 0 or used[name] > time.time() - _IN_USE_SECONDS:
                break
            for file, status in entries[name].items():
                with contextlib.suppress(OSError):  # Windows keeps a loaded library.
                    file.unlink()
                    excess -= status.st_size
            (self.folder / "locks" / name).unlink(missing_ok=True)

    def _lock(self, name: str, seconds: float = -1) -> contextlib.AbstractContextManager[Any]:
        from filelock import FileLock  # Checking that a build is current must need no package.

        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / name).acquire(seconds, poll_interval=0.01)

    def _build(self, name: str, build: Callable[[Path], Any]) -> Entry:
        scratch = self.folder / f"{_SCRATCH}{name}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            facts = json.loads(json.dumps(build(scratch)))
            files = sorted(path.name for path in scratch.glob(f"{name}.*"))
            record = {"files": files, "facts": facts, "seal": _seal(scratch, files, facts)}
            (scratch / f"{name}.json").write_text(json.dumps(record))
            for file in (*files, f"{name}.json"):
                os.replace(scratch / file, self.folder / file)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return Entry(self.folder, name, facts, built=True)


def _mark_used(record: Path) -> None:
    """Many file systems do not keep access times themselves."""
    with contextlib.suppress(OSError):  # The folder may be read-only.
        os.utime(record, ns=(time.time_ns(), record.stat().st_mtime_ns))


def _seal(folder: Path, files: list[str], facts: Any) -> str:
    return digest(facts, *((folder / file).read_bytes() for file in files))


def open_cache() -> Cache:
    folder = user_cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache {folder} ({error.strerror}), so new kernels are "
            "not kept; set HALIDE_TORCH_CACHE to move it",
            stacklevel=2,
        )
        return Cache(Path(_temporary_folder().name), read_only=folder)
    return Cache(folder)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="halide-torch-", ignore_cleanup_errors=True)
