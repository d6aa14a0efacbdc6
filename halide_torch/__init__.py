"""PyTorch operators from plain functions and from Halide generators."""

import importlib as _importlib
import importlib.util as _importlib_util
import sys as _sys
import typing as _typing

from . import lang
from ._compiler.errors import BuildError
from ._decorator import cpp_generator, operator
from ._version import VERSION as __version__  # noqa: F401

__all__ = ["AddFunction", "MulAddFunction", "add", "check", "imaging", "mul", "muladd", "nn"]
__all__ += [
    "BuildError",
    "accelerate",
    "cpp_generator",
    "explain",
    "lang",
    "operator",
    "ops",
    "tune",
]

_NOT_BUILT = (
    f"halide_torch was imported from {__path__[0]}, which holds no compiled extension. In a "
    "checkout, run `pip install -e .`; to use an installed copy, start Python from another "
    "folder, or with `python -P`."
)

if _typing.TYPE_CHECKING or _importlib_util.find_spec("halide_torch._C"):
    from . import imaging, nn, ops
    from ._accelerate import accelerate
    from ._runtime.arithmetic import AddFunction, MulAddFunction, add, mul, muladd
    from ._runtime.check import check
    from ._runtime.inspection import explain, tune
elif _sys.modules.get("torch"):
    raise ImportError(_NOT_BUILT)
# Otherwise this is the build itself, which needs only the decorator and the compiler.

if _typing.TYPE_CHECKING:
    from . import math as math
else:

    def __getattr__(name):
        if name == "math":  # It imports Halide, which running built operators never does.
            return _importlib.import_module("halide_torch.math")
        if name in __all__:
            raise ImportError(_NOT_BUILT)
        raise AttributeError(f"module 'halide_torch' has no attribute {name!r}")
