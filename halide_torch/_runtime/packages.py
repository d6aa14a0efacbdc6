"""Loads the operators of a wheel from `halide-torch build`.

Every such wheel calls `load_package` by this name, so it must keep its place and its arguments.
"""

from pathlib import Path

from .._spec import FORMAT_VERSION
from .._version import VERSION
from .kernels import open_library
from .operator import Operator
from .registration import Registration

_loaded: dict[str, dict[str, Operator]] = {}


def load_package(name: str, file: str, format_version: int, built_with: str) -> dict[str, Operator]:
    if format_version != FORMAT_VERSION:
        raise ImportError(
            f"{name} has format version {format_version}, from halide-torch {built_with}, but "
            f"halide-torch {VERSION} reads version {FORMAT_VERSION}; upgrade halide-torch"
        )
    if name not in _loaded:
        library = open_library(next(Path(file).parent.glob("kernels.*")))
        namespace = name.replace(".", "_")
        _loaded[name] = {
            spec.key: Operator(Registration(namespace, spec, library), name, spec.key, None)
            for spec in library.manifest.operators
        }
    return _loaded[name]
