"""The compiler's exceptions."""

import importlib.util


class BuildError(RuntimeError):
    """A kernel or library could not be built."""


class Refusal(BuildError):
    """One derivative or device cannot be offered safely; the rest of the operator still works."""


def require_halide() -> None:
    if importlib.util.find_spec("halide") is None:
        raise ImportError("compiling an operator needs Halide: pip install 'halide==21.*'")
