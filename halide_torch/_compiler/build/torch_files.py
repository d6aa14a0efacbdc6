"""Finds the installed torch's headers and libraries, and CUDA's, without importing torch."""

import importlib.util
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from ..errors import BuildError, Refusal

# One header from each package that torch's CUDA headers need.
_CUDA_HEADERS = {
    "cuda_runtime_api.h": "nvidia-cuda-runtime",
    "crt/host_defines.h": "nvidia-cuda-crt",
    "nv/target": "nvidia-cuda-cccl",
}


@dataclass(frozen=True)
class TorchFiles:
    folder: Path
    version: str  # Without the build's suffix, such as +cpu.
    cuda: str | None

    @staticmethod
    def find() -> "TorchFiles":
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise BuildError("extern stages are compiled against torch, which is not installed")
        folder = Path(spec.origin).parent
        facts = runpy.run_path(str(folder / "version.py"))
        return TorchFiles(folder, facts["__version__"].partition("+")[0], facts["cuda"])

    def includes(self) -> list[Path]:
        return [self.folder / "include", self.folder / "include/torch/csrc/api/include"]

    def cuda_includes(self) -> list[Path]:
        if self.cuda is None:
            raise _cuda_refusal(f"torch {self.version} was built without CUDA")
        folders = self._cuda_folders("include", "include/cccl")
        missing = {
            header: package
            for header, package in _CUDA_HEADERS.items()
            if not any((folder / header).is_file() for folder in folders)
        }
        if missing:
            pins = " ".join(f"'{package}=={self.cuda}.*'" for package in missing.values())
            pip = "" if self.cuda.startswith("12.") else f"pip install {pins}, or "
            raise _cuda_refusal(
                f"{', '.join(missing)} cannot be found; {pip}point CUDA_HOME at a CUDA "
                f"{self.cuda} toolkit"
            )
        return folders

    def library(self, name: str) -> Path | None:
        return _library_in([self.folder / "lib"], name)

    def cuda_library(self, name: str) -> Path:
        if found := _library_in(self._cuda_folders("lib", "lib64", "lib/x64"), name):
            return found
        raise _cuda_refusal(f"the library {name} is neither beside torch nor in CUDA_HOME")

    def _cuda_folders(self, *names: str) -> list[Path]:
        """Torch's pip dependencies come first, since those are what it loads."""
        roots = sorted((self.folder.parent / "nvidia").glob("*"))
        if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
            roots.append(Path(toolkit))
        return [root / name for root in roots for name in names if (root / name).is_dir()]


def _library_in(folders: list[Path], name: str) -> Path | None:
    patterns = {"win32": "{}.lib", "darwin": "lib{}.dylib"}
    pattern = patterns.get(sys.platform, "lib{}.so*").format(name)
    return next((file for folder in folders for file in sorted(folder.glob(pattern))), None)


def _cuda_refusal(reason: str) -> Refusal:
    return Refusal(f"its extern stages cannot be built for CUDA: {reason}. The CPU operator works.")
