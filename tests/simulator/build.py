"""Compiles the simulated driver, once for each state of its sources."""

import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
CACHE = Path(__file__).parents[2] / "build" / "simulator"
DRIVER_NAME = "libcuda.so.1"
COMPILE = [
    *("g++", "-std=c++20", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden"),
    # PTX wraps on overflow, fuses only where it says so, and picks rounding modes.
    *("-fwrapv", "-ffp-contract=off", "-frounding-math", "-fno-strict-aliasing"),
]


def driver(*, without: str | None = None) -> Path:
    """The library to preload. Without one of its symbols, it stands for an old driver."""
    folder = CACHE / _fingerprint()
    library = folder / (f"without-{without}" if without else "complete") / DRIVER_NAME
    if library.exists():
        return library
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda path: _compile(path, folder), SOURCES.glob("*.cpp")))
    with tempfile.NamedTemporaryFile("w") as script:
        # Only the entry points: a preloaded library would also replace torch's std:: instances.
        script.write(f"{{ global: cu*; simulator_*; local: {without or '_Z*'}; *; }};")
        script.flush()
        flags = [f"-Wl,-soname,{DRIVER_NAME}", f"-Wl,--version-script={script.name}", "-ldl"]
        return _produce(library, ["g++", "-shared", *map(str, objects), *flags])


def preloading(library: Path | None) -> dict[str, str]:
    """This process's environment, with `library` in place of any other simulated driver."""
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [path for path in preloaded if not Path(path).is_relative_to(CACHE)]
    ours = [str(library)] if library else []
    return {
        **os.environ,
        "LD_PRELOAD": ":".join(others + ours),  # A sanitizer has to come first.
        "HALIDE_TORCH_SIMULATOR": "1" if library else "",
    }


def _fingerprint() -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted(SOURCES.iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(source: Path, folder: Path) -> Path:
    target = folder / f"{source.stem}.o"
    return target if target.exists() else _produce(target, [*COMPILE, "-c", str(source)])


def _produce(target: Path, command: list[str]) -> Path:
    """Publishes by renaming, so that processes may build side by side."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        subprocess.run([*command, "-o", str(draft)], check=True)
        draft.replace(target)
    return target
