"""Loads the operators of a wheel from `halide-torch build`.

Every such wheel calls `load_package` by this name, so it must keep its place and its arguments.
"""

import ctypes
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._spec.operators import FORMAT_VERSION, KernelId
from .._spec.sizes import belongs
from .._version import VERSION
from .kernels import Kernel, LoadedLibrary, open_library
from .operator import Operator
from .registration import Registration

_loaded: dict[str, dict[str, Operator]] = {}


class _PackageKernels:
    """Opens a library with extern stages only when it is called, since it is tied to one torch."""

    fuses_gradients = False

    def __init__(self, folder: Path) -> None:
        self.portable = open_library(next(folder.glob("kernels.*")))
        self._folder = folder
        index = folder / "extern.json"
        self._extern = {
            KernelId(operator, tuple(path), dtype, target): record
            for record in (json.loads(index.read_text()) if index.is_file() else [])
            for operator, path, dtype, target in record["kernels"]
        }
        index = folder / "tuned.json"
        self._tuned = [
            (record["size_class"], open_library(folder / record["file"]))
            for record in (json.loads(index.read_text()) if index.is_file() else [])
        ]

    def _tuned_for(self, wanted: KernelId, sizes: Mapping[str, int]) -> LoadedLibrary | None:
        libraries = (library for size_class, library in self._tuned if belongs(sizes, size_class))
        return next((library for library in libraries if wanted in library.kernels), None)

    def has(self, wanted: KernelId, sizes: Mapping[str, int]) -> bool:
        return self._tuned_for(wanted, sizes) is not None

    def find(self, wanted: KernelId, sizes: Mapping[str, int]) -> Kernel:
        if tuned := self._tuned_for(wanted, sizes):
            return tuned.find(wanted, sizes)
        library = self.portable
        if record := self._extern.get(wanted):
            self._check_torch(wanted.operator, record)
            # Torch opens some of these only on demand, and the loader does not know its folders.
            for needed in record["needs"]:
                ctypes.CDLL(str(Path(torch.__file__).parent.parent / needed))
            library = open_library(self._folder / record["file"])
        return library.find(wanted, sizes)

    def _check_torch(self, operator: str, record: Mapping[str, Any]) -> None:
        built, running = record["torch"], str(torch.__version__).partition("+")[0]
        if record["cuda"]:
            built += f" with CUDA {record['cuda']}"
            running += f" with CUDA {torch.version.cuda}"
        if built != running:
            raise RuntimeError(
                f"{operator}: its extern stages were built for torch {built}, but this is torch "
                f"{running}; build {self._folder.name} again with `halide-torch build`"
            )


def load_package(name: str, file: str, format_version: int, built_with: str) -> dict[str, Operator]:
    if not 1 <= format_version <= FORMAT_VERSION:
        raise ImportError(
            f"{name} has format version {format_version}, from halide-torch {built_with}, but "
            f"halide-torch {VERSION} reads up to version {FORMAT_VERSION}; upgrade halide-torch"
        )
    if name not in _loaded:
        kernels = _PackageKernels(Path(file).parent)
        namespace = name.replace(".", "_")
        _loaded[name] = {
            spec.key: Operator(Registration(namespace, spec, kernels), name, spec.key, None)
            for spec in kernels.portable.manifest.operators
        }
    return _loaded[name]
