"""Limits on builds and on the cache, each of which an environment variable can move."""

import math
import os
from typing import NamedTuple

from ..errors import BuildError


class Limit(NamedTuple):
    variable: str
    default: float

    def value(self) -> float:
        text = os.environ.get(self.variable) or str(self.default)
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise BuildError(f"{self.variable} must be a positive number, got {text!r}")
        return value


BUILD_SECONDS = Limit("HALIDE_TORCH_BUILD_SECONDS", 600)
BUILD_MEGABYTES = Limit("HALIDE_TORCH_BUILD_MEGABYTES", 8000)
CACHE_MEGABYTES = Limit("HALIDE_TORCH_CACHE_MEGABYTES", 1000)
