"""The variants in which each kernel is built."""

import platform
import sys
from typing import Any

# The x86 names follow torch's CPU capabilities, by which the run time chooses among them.
FEATURES = {
    "baseline": "",
    "avx2": "-sse41-avx-avx2-fma-f16c",
    "avx512": "-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake",
    "cuda": "-cuda-cuda_capability_70",
}

_FOR_EVERY_KERNEL = "-strict_float-no_runtime-no_bounds_query"  # The first keeps NaN.
_ARCHITECTURE = "x86" if platform.machine().lower() in ("x86_64", "amd64") else "arm"
_SYSTEM = {"win32": "windows", "darwin": "osx"}.get(sys.platform, "linux")
HOST = f"{_ARCHITECTURE}-64-{_SYSTEM}"


def halide_target(variant: str, host: str) -> Any:
    import halide as hl  # Checking that a build is current must need no package.

    return hl.Target(host + FEATURES[variant] + _FOR_EVERY_KERNEL)


def all_targets(host: str = HOST) -> list[str]:
    """Arm's baseline already includes NEON."""
    return list(FEATURES) if host.startswith("x86") else ["baseline", "cuda"]


def variant_of(target: object) -> str:
    """The best that a Halide target has the features for."""
    features = str(target).split("-")
    return next((name for name in reversed(FEATURES) if name in features), "baseline")


def archive_suffix(host: str = HOST) -> str:
    return ".lib" if host.endswith("windows") else ".a"
