"""Finds the compiled kernels for a call."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from ... import _C
from ..._spec.operators import KernelId, KernelTraits, Layout, Manifest, Saved, Table
from ..._spec.sizes import Measures


class Kernel(NamedTuple):
    native: _C.Kernel
    traits: KernelTraits
    fallback: "Kernel | None" = None  # For sizes that an autoscheduled kernel rejects.
    tables: tuple[Table, ...] = ()
    layout: Layout = ()
    fixed: tuple[str, ...] = ()  # Scalars for whose present values it was chosen.

    @property
    def is_flat(self) -> bool:
        """The launcher for strided kernels has no room for a table."""
        return self.traits.flat or bool(self.tables)


class KernelSource(Protocol):
    # Otherwise a second derivative takes one upstream gradient at a time.
    fuses_gradients: bool
    saved: tuple[Saved, ...]

    def find(self, wanted: KernelId, call: Measures, layout: Layout) -> Kernel:
        """A kernel that is right for this call. It says whether it takes that layout."""

    def masks(self, wanted: KernelId, call: Measures) -> list[int]:
        """The gradients of each kernel to run. Together they may be more than were wanted."""

    def saving(self, wanted: KernelId, call: Measures, mask: int) -> "KernelSource | None":
        """Kernels whose forward pass saves something for those gradients, if that is worth it."""

    def takes_halves(self, wanted: KernelId, call: Measures) -> bool:
        """Whether its kernels read and write that half type themselves."""

    def batches(self, wanted: KernelId) -> bool:
        """Whether a kernel can take the batches in its path; or else they are a loop."""


@functools.cache
def cpu_variant() -> str:
    """Follows torch, so that ATEN_CPU_CAPABILITY lowers both."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "baseline"
    )


class LoadedLibrary:
    def __init__(self, table: int) -> None:
        self.manifest = Manifest.from_json(_C.read_manifest(table))
        natives = _C.load_kernels(table)
        self.kernels = {
            kernel: Kernel(natives[index], traits, tables=self.manifest.tables.get(kernel, ()))
            for kernel, (index, traits) in self.manifest.kernels.items()
        }


@functools.cache
def open_library(path: Path) -> LoadedLibrary:
    entry = ctypes.CDLL(str(path)).halide_torch_library
    entry.restype = ctypes.c_void_p
    return LoadedLibrary(entry())
