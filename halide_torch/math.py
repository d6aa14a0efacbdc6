"""Functions on Halide expressions whose values and gradients match torch's."""

from ._compiler.errors import require_halide as _require_halide

_require_halide()

from ._compiler.binding.math import (  # noqa: E402
    abs,
    amax,
    constant,
    exp,
    given,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
)

__all__ = [
    "abs",
    "amax",
    "constant",
    "exp",
    "given",
    "log",
    "maximum",
    "minimum",
    "relu",
    "sigmoid",
]
