"""Builds the manylinux wheels into dist/, and trains a step with each. Needs micromamba.

conda-forge supplies the Pythons, a CPU build of torch, and a compiler for glibc 2.28.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
WORK, DIST = PROJECT / "build" / "wheels", PROJECT / "dist"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PLATFORM = "manylinux_2_28_x86_64"


def run(*command: str | Path, cwd: Path = PROJECT, **variables: str | Path) -> None:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def conda(name: str, *packages: str) -> Path:
    """Its programs' folder. It is kept between runs."""
    if not (WORK / name / "bin").is_dir():
        run("micromamba", "create", "-qy", "-p", WORK / name, "-c", "conda-forge", *packages)
    return WORK / name / "bin"


def copy_sources(folder: Path) -> None:
    """With the generated libraries, so that no Python but this one needs Halide."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=PROJECT, text=True).split("\0"):
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)
    shutil.copytree(PROJECT / "build" / "ops", folder / "build" / "ops")


def build(python: Path, compiler: Path, sources: Path, kernels: Path, folder: Path) -> Path:
    tools = (sys.executable, "-m")
    run(
        python,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "-w",
        folder,
        sources,
        CXX=compiler,
        LDFLAGS="-s",
    )
    run(*tools, "wheel", "unpack", "-d", folder / "open", next(folder.glob("*.whl")))
    tree = next((folder / "open").iterdir())
    shutil.copytree(kernels, tree / "halide_torch" / "ops" / "_kernels")
    # The compiler adds its own folder, which would then be searched on every user's machine.
    run(compiler.with_name("patchelf"), "--remove-rpath", *tree.rglob("*.so"))
    run(*tools, "wheel", "pack", "-d", folder, tree)
    options = ["--patcher=none", f"--plat={PLATFORM}", "--only-plat", f"-w{folder / 'audited'}"]
    run(*tools, "auditwheel", "repair", *options, next(folder.glob("*.whl")))
    wheel = next((folder / "audited").glob("*.whl"))
    run(*tools, "twine", "check", "--strict", wheel)
    return wheel


def train(python: Path, wheel: Path, folder: Path) -> None:
    """In an environment that has torch, but neither Halide nor a compiler."""
    run(python, "-m", "venv", "--system-site-packages", folder / "fresh")
    programs = folder / "fresh" / "bin"
    run(programs / "python", "-m", "pip", "install", "-q", "--no-index", wheel, cwd=folder)
    script = shutil.copy(PROJECT / "tools" / "wheel_check.py", folder)
    run(programs / "python", "-I", script, cwd=folder, PATH=programs, CXX="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", choices=PYTHONS, help="all by default")
    versions = parser.parse_args().python or PYTHONS
    if not shutil.which("micromamba"):
        sys.exit("error: this needs micromamba; see https://mamba.readthedocs.io")
    tools = conda("compiler", "gxx_impl_linux-64=8", "sysroot_linux-64=2.28", "patchelf")
    compiler = tools / "x86_64-conda-linux-gnu-g++"
    run(sys.executable, "build_ops.py")
    DIST.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        sources, kernels = Path(temporary, "sources"), Path(temporary, "kernels")
        copy_sources(sources)
        kernels.mkdir()
        run(sys.executable, "-m", "tools.wheel_kernels", WORK / "kernels", kernels, CXX=compiler)
        for version in versions:
            python = (
                conda(f"python{version}", f"python={version}", "pip", "pytorch-cpu>=2.10")
                / "python"
            )
            wheel = build(python, compiler, sources, kernels, Path(temporary, version))
            train(python, wheel, Path(temporary, version))
            print(shutil.copy(wheel, DIST), flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error}")
