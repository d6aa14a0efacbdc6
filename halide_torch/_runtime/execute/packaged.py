"""Kernels that were built in advance, and those that their Programs can give on first use."""

import ctypes
import functools
import importlib.util
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._compiler.build.toolchain import find_compiler
from ..._spec.operators import KernelId, Layout, OperatorSpec, order_of
from ..._spec.sizes import belongs
from .kernels import Kernel, KernelSource, LoadedLibrary, open_library


def _records(folder: Path | None, name: str) -> list[dict[str, Any]]:
    return json.loads((folder / name).read_text()) if folder and (folder / name).is_file() else []


@functools.cache
def _can_compile() -> bool:
    hidden = sys.modules.get("halide", True) is None
    packages = not hidden and all(map(importlib.util.find_spec, ("halide", "filelock")))
    return packages and bool(find_compiler())


class PackagedKernels:
    """Those of one operator. `folder` is its wheel's, which may hold further libraries."""

    fuses_gradients = False

    def __init__(
        self, spec: OperatorSpec, library: LoadedLibrary, folder: Path | None = None
    ) -> None:
        self._spec, self._library, self._folder = spec, library, folder or Path()
        self._programs = {
            k: v for k, v in library.manifest.programs.items() if k.operator == spec.key
        }
        self._extern = {
            KernelId(operator, tuple(path), dtype, target): record
            for record in _records(folder, "extern.json")
            for operator, path, dtype, target in record["kernels"]
        }
        self._tuned = [
            (record["size_class"], open_library(self._folder / record["file"]))
            for record in _records(folder, "tuned.json")
        ]

    def _prebuilt(self, wanted: KernelId, sizes: Mapping[str, int]) -> Kernel | None:
        tuned = (library for size_class, library in self._tuned if belongs(sizes, size_class))
        libraries = (*tuned, self._library)
        return next((each.kernels[wanted] for each in libraries if wanted in each.kernels), None)

    def has(self, wanted: KernelId, sizes: Mapping[str, int]) -> bool:
        return self._prebuilt(wanted, sizes) is not None

    def batches(self, wanted: KernelId) -> bool:
        if self._spec.key in self._library.manifest.self_scheduled:
            return False
        own = tuple(step for step in wanted.path if step < 0) == self._spec.own_batch
        return own or (bool(self._programs) and _can_compile())

    def find(self, wanted: KernelId, sizes: Mapping[str, int], layout: Layout) -> Kernel:
        if record := self._extern.get(wanted):
            return self._open_extern(record).kernels[wanted]
        if kernel := self._prebuilt(wanted, sizes):
            return kernel
        if reason := self._library.manifest.refusals.get(wanted):
            raise RuntimeError(f"{wanted.operator}: {reason}")
        if self._programs and _can_compile():
            return self._compiled.find(wanted, sizes, layout)
        cure = "build its wheel again with this halide-torch"
        if self._programs:
            cure = (
                'to compile it, install a C++ compiler and `pip install "halide-torch[compiler]"`'
            )
        elif self._extern:
            cure = "its extern stages have no derivative"
        raise NotImplementedError(
            f"{wanted.operator}: no {wanted.dtype} kernel for {wanted.target} was built for a "
            f"derivative of order {order_of(wanted.path)} (forward mode counts as order 2); {cure}"
        )

    @functools.cached_property
    def _compiled(self) -> KernelSource:
        from ..._compiler.frontend.declaration import Declaration
        from .compiled import CompiledKernels

        return CompiledKernels(Declaration.of_package(self._spec, self._programs))

    def _open_extern(self, record: Mapping[str, Any]) -> LoadedLibrary:
        """Only when it is called, since it is tied to one torch."""
        built, running = record["torch"], str(torch.__version__).partition("+")[0]
        if record["cuda"]:
            built += f" with CUDA {record['cuda']}"
            running += f" with CUDA {torch.version.cuda}"
        if built != running:
            raise RuntimeError(
                f"{self._spec.key}: its extern stages were built for torch {built}, but this is "
                f"torch {running}; build {self._folder.name} again with `halide-torch build`"
            )
        # Torch opens some of these only on demand, and the loader does not know its folders.
        for needed in record["needs"]:
            ctypes.CDLL(str(Path(torch.__file__).parent.parent / needed))
        return open_library(self._folder / record["file"])
