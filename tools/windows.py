"""Checks the launcher's Windows code and Halide's Windows libraries, with MinGW and Wine."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
LAUNCHER = PROJECT / "halide_torch" / "csrc"
DOUBLES = PROJECT / "tests" / "windows"
BUILD = PROJECT / "build" / "windows"
HOST = "x86-64-windows"
COMPILER = "x86_64-w64-mingw32-g++-posix"  # The -win32 flavour of GCC 12 has no std::mutex.
PACKAGES = {COMPILER: "g++-mingw-w64-x86-64-posix", "wine": "wine"}
LAUNCHER_PARTS = ("kernel", "cuda_handoff", "cuda_driver", "platform", "torch_abi", "pointwise")


def run_compiler(*arguments: str | Path) -> None:
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-static"]
    subprocess.run([COMPILER, *flags, f"-I{LAUNCHER}", *arguments], cwd=BUILD, check=True)


def generate() -> tuple[list[Path], Path]:
    """Writes library.cpp, and returns the static libraries and the folder of Halide's headers."""
    # Only the compiler is needed, which spares loading torch.
    sys.modules["halide_torch._C"] = None  # type: ignore[assignment]
    from halide_torch._compiler.build.ahead_of_time import build_library, members_of
    from halide_torch._compiler.build.cache import Cache
    from halide_torch._compiler.build.linking import HALIDE_INCLUDE
    from halide_torch._compiler.frontend.discovery import declarations_in

    declarations = declarations_in(importlib.import_module("tests.windows.operators"))
    cache = Cache(BUILD / "kernels")
    library = build_library(
        members_of(declarations), cache, variants=["baseline", "cuda"], host=HOST
    )
    (BUILD / "library.cpp").write_text(library.wrapper_source())
    return library.archives(HOST), HALIDE_INCLUDE


def build_doubles() -> list[str]:
    source = (DOUBLES / "torch_cpu.cpp").read_text()
    looked_up = re.findall(r"\bF\((\w+),", (LAUNCHER / "torch_abi.h").read_text())
    aliases = [f"{name} = not_doubled" for name in looked_up if f" {name}(" not in source]
    (BUILD / "torch_cpu.def").write_text("\n".join(["EXPORTS", *aliases, ""]))
    extras = {"nvcuda": [], "torch_cuda": [], "torch_cpu": ["torch_cpu.def"]}
    for name, extra in extras.items():
        output = ["-shared", "-o", f"{name}.dll", "-Wl,--export-all-symbols,--exclude-libs,ALL"]
        run_compiler(DOUBLES / f"{name}.cpp", *extra, *output, f"-Wl,--out-implib,{name}.a")
    return [f"{name}.a" for name in extras]


def main() -> None:
    if missing := [package for tool, package in PACKAGES.items() if not shutil.which(tool)]:
        sys.exit(f"error: tools are missing; on Debian, run: apt-get install {' '.join(missing)}")
    BUILD.mkdir(parents=True, exist_ok=True)
    archives, halide_include = generate()
    doubles = build_doubles()
    sources = [LAUNCHER / f"{part}.cpp" for part in LAUNCHER_PARTS]
    sources += [BUILD / "library.cpp", DOUBLES / "check_handoff.cpp", DOUBLES / "msvc_runtime.cpp"]
    run_compiler("-c", f"-isystem{halide_include}", *sources)

    ours = [f"{source.stem}.o" for source in sources]
    # Whole, so that the linker really meets Halide's definitions where they stand.
    halides = ["-Wl,--whole-archive", *map(str, archives), "-Wl,--no-whole-archive"]
    wine = {"WINEPREFIX": str(BUILD / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "nvcuda=n"}
    for order, inputs in {"launcher": ours + halides, "halide": halides + ours}.items():
        program = f"{order}_first.exe"
        print(program, flush=True)
        run_compiler(*inputs, *doubles, "-o", program)
        subprocess.run(["wine", program], cwd=BUILD, env=os.environ | wine, check=True, timeout=300)
    print("The handoff holds under Wine in both link orders.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.SubprocessError as error:
        sys.exit(f"error: {error}")
