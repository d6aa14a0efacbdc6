"""Kernels that were built in advance, and those that their Programs can give on first use."""

import ctypes
import functools
import importlib.util
import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._compiler.build.toolchain import find_compiler
from ..._spec.operators import (
    CPU_VARIANTS,
    KernelId,
    Layout,
    OperatorSpec,
    Saved,
    bits_of,
    last_derivative,
    mask_of,
    order_of,
    with_gradients,
)
from ..._spec.sizes import Measures, Specialty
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

    saved: tuple[Saved, ...] = ()

    def __init__(
        self, spec: OperatorSpec, library: LoadedLibrary, folder: Path | None = None
    ) -> None:
        self._spec, self._library, self._folder = spec, library, folder or Path()
        self._index = _records(folder, "special.json")
        self._programs = {
            k: v for k, v in library.manifest.programs.items() if k.operator == spec.key
        }
        self._extern = {
            KernelId(operator, tuple(path), dtype, target): record
            for record in _records(folder, "extern.json")
            for operator, path, dtype, target in record["kernels"]
        }
        ours = [kernel for kernel in library.kernels if kernel.operator == spec.key]
        self.fuses_gradients = all(order_of(kernel.path) < 2 for kernel in ours)

    @functools.cached_property
    def _special(self) -> list[tuple[Specialty, LoadedLibrary]]:
        return [
            (
                Specialty(r["size_class"], r["constants"], r.get("wide", False)),
                open_library(self._folder / r["file"]),
            )
            for r in self._index
            if r["operator"] == self._spec.key
        ]

    def _prebuilt(self, wanted: KernelId, call: Measures) -> Kernel | None:
        libraries = [library for specialty, library in self._special if specialty.covers(call)]
        libraries += [] if call.wide or call.deterministic else [self._library]
        targets = [wanted.target]
        if wanted.target in CPU_VARIANTS:  # Rare passes are not built for every one.
            targets += reversed(CPU_VARIANTS[: CPU_VARIANTS.index(wanted.target)])
        for library, target in itertools.product(libraries, targets):
            if kernel := library.kernels.get(wanted._replace(target=target)):
                by_ints = any(specialty.constants for specialty, _ in self._special)
                return kernel._replace(fixed=tuple(call.ints)) if by_ints else kernel
        return None

    def masks(self, wanted: KernelId, call: Measures) -> list[int]:
        def held(mask: int) -> bool:
            kernel = wanted._replace(path=with_gradients(wanted.path, mask))
            known = kernel in self._extern or kernel in self._library.manifest.refusals
            return known or self._prebuilt(kernel, call) is not None

        last = last_derivative(wanted.path)
        mask, tensors = wanted.path[last], self._spec.derivative(wanted.path[:last]).tensors
        choices = ([mask], bits_of(mask), [mask_of(tensor.floating for tensor in tensors)])
        return next((masks for masks in choices if all(map(held, masks))), [mask])

    def saving(self, wanted: KernelId, call: Measures, mask: int) -> KernelSource | None:
        if self._prebuilt(wanted, call) or not (self._programs and _can_compile()):
            return None
        return self._compiled.saving(wanted, call, mask)

    def takes_halves(self, wanted: KernelId, call: Measures) -> bool:
        def is_built(dtype: str) -> bool:
            kernel = wanted._replace(dtype=dtype)
            masks = self.masks(kernel, call) if order_of(wanted.path) else []
            paths = [with_gradients(wanted.path, mask) for mask in masks] or [wanted.path]
            return all(self._prebuilt(kernel._replace(path=path), call) for path in paths)

        if is_built(wanted.dtype) or is_built("float32"):
            return is_built(wanted.dtype)
        return bool(self._programs) and _can_compile() and self._compiled.takes_halves(wanted, call)

    def batches(self, wanted: KernelId) -> bool:
        if self._spec.key in self._library.manifest.self_scheduled:
            return False
        own = tuple(step for step in wanted.path if step < 0) == self._spec.own_batch
        return own or (bool(self._programs) and _can_compile())

    def find(self, wanted: KernelId, call: Measures, layout: Layout) -> Kernel:
        if record := self._extern.get(wanted):
            return self._open_extern(record).kernels[wanted]
        if kernel := self._prebuilt(wanted, call):
            return kernel
        if reason := self._library.manifest.refusals.get(wanted):
            raise RuntimeError(f"{wanted.operator}: {reason}")
        if self._programs and _can_compile():
            return self._compiled.find(wanted, call, layout)
        cure = "build its wheel again with this halide-torch"
        if self._programs:
            cure = (
                'to compile it, install a C++ compiler and `pip install "halide-torch[compiler]"`'
            )
        elif self._extern:
            cure = "its extern stages have no derivative"
        order = order_of(wanted.path)
        what = f"a derivative of order {order} (forward mode counts as order 2)"
        raise NotImplementedError(
            f"{self._spec.name}: no {wanted.dtype} kernel for {wanted.target} was built for "
            f"{what if order > 1 else 'this call'}; {cure}"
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
