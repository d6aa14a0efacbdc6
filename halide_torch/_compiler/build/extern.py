"""Compiles an operator's C++ sources against torch, and links them with its kernels."""

import re
import sys
from pathlib import Path

from ..errors import BuildError
from ..frontend.declaration import Declaration, folder_of
from .cache import Cache, digest
from .extern_stages import guard_source
from .linking import HALIDE_INCLUDE, Library
from .toolchain import find_compiler, run_compiler, with_own_headers
from .torch_files import TorchFiles

# In `libraries=`, these are linked into the CUDA variant alone.
_CUDA_LIBRARIES = ("cublas", "cublasLt", "cudnn", "cufft", "curand", "cusolver", "cusparse")
_MSVC = sys.platform == "win32"


class ExternCode:
    """An operator's sources and libraries, for one device. Raises a Refusal if CUDA is missing."""

    def __init__(self, declaration: Declaration, cuda: bool) -> None:
        self.torch = torch = TorchFiles.find()
        self._sources = declaration.sources
        includes = [HALIDE_INCLUDE, *torch.includes()]
        own = ["c10", "torch_cpu"]
        from_cuda = []
        if cuda:
            includes += torch.cuda_includes()
            own += ["c10_cuda", "torch_cuda"]
            # Torch keeps cuSOLVER's handle and error names apart, and loads them on demand.
            own += ["torch_cuda_linalg"] * ("cusolver" in declaration.libraries)
            from_cuda = ["cudart", *(n for n in declaration.libraries if n in _CUDA_LIBRARIES)]
        # The shared libraries that come with torch.
        self.installed = [*filter(None, map(torch.library, own))]
        self.installed += map(torch.cuda_library, from_cuda)

        folder = folder_of(declaration.generator)
        self._libraries = [
            _library(name, folder) for name in declaration.libraries if name not in _CUDA_LIBRARIES
        ]
        if _MSVC:  # /EHsc would assume that extern "C" functions never throw.
            self._flags = ["/nologo", "/std:c++20", "/O2", "/EHs", "/MD"]
            self._flags += [f"/I{include}" for include in includes]
        else:
            self._flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden"]
            self._flags += [f"-isystem{include}" for include in includes]
        self._flags += ["-DHALIDE_TORCH_CUDA"] * cuda

    def fingerprint(self) -> str:
        files = [library for library in self._libraries if isinstance(library, Path)]
        return digest(
            self.torch,
            *map(self._source_key, self._sources),
            self.installed,
            self._libraries,
            *(file.read_bytes() for file in files),
        )

    def link(self, library: Library, output: Path, cache: Cache, *, relocatable: bool) -> None:
        """A relocatable library names no folder, so its loader must open `installed` first."""
        guards = output.with_name("guards.cpp")
        guards.write_text(guard_source(library.kernels))
        objects = [self._compile(source, cache) for source in (*self._sources, guards)]
        guards.unlink()
        libraries = [*self._libraries, *self.installed]
        if not (relocatable or _MSVC):
            folders = dict.fromkeys(file.parent for file in libraries if isinstance(file, Path))
            libraries += [f"-Wl,-rpath,{folder}" for folder in folders]
        library.link(output, objects, libraries)

    def _source_key(self, source: Path) -> str:
        texts = [file.read_bytes() for file in with_own_headers(source)]
        return digest(find_compiler(), self.torch, self._flags, *texts)

    def _compile(self, source: Path, cache: Cache) -> Path:
        name, suffix = f"extern_{self._source_key(source)}", ".obj" if _MSVC else ".o"
        output = [f"/Fo{name}{suffix}"] if _MSVC else ["-o", name + suffix]
        arguments = [*self._flags, "-c", str(source), *output]
        return cache.get(name, lambda folder: run_compiler(arguments, folder)).file(suffix)


def _library(name: str, folder: Path) -> Path | str:
    """A file, relative to `folder`, or the linker's argument for a library's bare name."""
    if not re.search(r"[/\\]|\.(a|so|lib|dylib)\b", name):
        return f"{name}.lib" if _MSVC else f"-l{name}"
    if not (folder / name).is_file():
        raise BuildError(f"no such library: {folder / name}")
    return (folder / name).absolute()
