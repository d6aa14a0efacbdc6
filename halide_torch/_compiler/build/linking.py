"""Wraps static libraries in the launcher's table, and links them into a shared library."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import halide as hl

from ..._spec.operators import KernelId, KernelTraits, Manifest, Table
from ..binding import targets
from .cache import Entry
from .toolchain import run_compiler

SHARED_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
HALIDE_INCLUDE = Path(hl.install_dir()) / "include"
# Every library embeds its runtime.
HALIDE_LICENCE = Path(hl.install_dir(), "share", "doc", "Halide", "LICENSE.txt")
LICENCE_NAME = "LICENSE-Halide.txt"
LAUNCHER_INCLUDE = Path(__file__).parents[2] / "csrc"


def template(name: str) -> Template:
    return Template((Path(__file__).parent / "templates" / name).read_text())


@dataclass
class Library:
    manifest: Manifest
    kernels: list[Entry]  # In the order of the manifest's indices.
    runtime: Entry

    def archives(self, host: str = targets.HOST) -> list[Path]:
        suffix = targets.archive_suffix(host)
        parts = (k.file(part + suffix) for k in self.kernels for part in k.facts["parts"])
        return [*parts, self.runtime.file(suffix)]

    def part(self, wanted: Callable[[KernelId], bool]) -> "Library":
        """The wanted kernels alone, under a manifest that names nothing else."""
        chosen = {id_: place for id_, place in self.manifest.kernels.items() if wanted(id_)}
        indices = sorted({index for index, _ in chosen.values()})
        places = {id_: (indices.index(index), traits) for id_, (index, traits) in chosen.items()}
        tables = {id_: each for id_, each in self.manifest.tables.items() if id_ in chosen}
        manifest = Manifest([], places, {}, tables)
        return Library(manifest, [self.kernels[i] for i in indices], self.runtime)

    def add(self, kernel: KernelId, entry: Entry) -> None:
        names = [each.name for each in self.kernels]
        if entry.name not in names:
            self.kernels.append(entry)
        index = [*names, entry.name].index(entry.name)
        self.manifest.kernels[kernel] = (index, KernelTraits(*entry.facts["traits"]))
        if entry.facts["tables"]:
            self.manifest.tables[kernel] = tuple(Table(*table) for table in entry.facts["tables"])

    def wrapper_source(self) -> str:
        names = [kernel.name for kernel in self.kernels]
        return template("library.cpp.in").substitute(
            declarations="\n".join(
                f"int {name}_argv(void**);\nconst halide_filter_metadata_t* {name}_metadata();"
                for name in names
            ),
            routines="\n".join(
                k.file(".cpp").read_text() for k in self.kernels if k.facts["has_host"]
            ),
            entries="\n".join(f"    {{{name}_argv, {name}_metadata}}," for name in names),
            manifest=",".join(map(str, self.manifest.to_json().encode())),
        )

    def link(
        self, output: Path, objects: Sequence[Path] = (), libraries: Sequence[str | Path] = ()
    ) -> None:
        wrapper = output.with_name("wrapper.cpp")
        wrapper.write_text(self.wrapper_source())
        includes = [f"-I{folder}" for folder in (HALIDE_INCLUDE, LAUNCHER_INCLUDE)]
        if sys.platform == "win32":
            flags = ["/nologo", "/LD", "/MD", "/std:c++17", f"/Fe:{output}"]
        else:
            flags = ["-shared", "-fPIC", "-std=c++17", "-fvisibility=hidden", "-pthread", "-O1"]
            flags += ["-o", str(output)]
            # Each library has its own Halide runtime, which must not bind to another's.
            if sys.platform == "darwin":
                flags += ["-Wl,-exported_symbol,_halide_torch_library"]
            else:
                flags += ["-Wl,--exclude-libs,ALL,--gc-sections,--no-undefined", "-s"]
                libraries = [*libraries, "-ldl"]
        inputs = [wrapper, *objects, *self.archives(), *libraries]
        run_compiler([*flags, *includes, *inputs], output.parent)
        wrapper.unlink()
