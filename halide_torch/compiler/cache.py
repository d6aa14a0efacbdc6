"""A folder of build products, safe for many processes at once without a lock.

An entry is some files and a record of their hashes. Each is renamed into place, the record last,
so a killed build leaves no entry, and a damaged one fails its hashes and is built again.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._version import VERSION


def digest(*parts: object) -> str:
    hasher = hashlib.sha256(VERSION.encode())
    for part in parts:
        hasher.update(
            hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest()
        )
    return hasher.hexdigest()[:20]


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
                    return Entry(folder, name, record["facts"], built=False)
            except (OSError, ValueError, KeyError, TypeError):
                continue
        return None

    def get(self, name: str, build: Callable[[Path], Any]) -> Entry:
        """`build` writes files that start with `name` into a folder, and returns JSON data."""
        if entry := self.find(name):
            return entry
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=self.folder) as temporary:
            scratch = Path(temporary)
            facts = json.loads(json.dumps(build(scratch)))
            files = sorted(path.name for path in scratch.glob(f"{name}.*"))
            record = {"files": files, "facts": facts, "seal": _seal(scratch, files, facts)}
            (scratch / f"{name}.json").write_text(json.dumps(record))
            for file in (*files, f"{name}.json"):
                os.replace(scratch / file, self.folder / file)
        return Entry(self.folder, name, facts, built=True)


def _seal(folder: Path, files: list[str], facts: Any) -> str:
    return digest(facts, *((folder / file).read_bytes() for file in files))
