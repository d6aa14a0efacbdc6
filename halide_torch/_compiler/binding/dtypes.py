"""Torch's dtypes as Halide types."""

from typing import Any

import halide as hl

from ..._spec.operators import HALF_DTYPES
from .math import is_nan

TYPES = {
    "bool": hl.Bool(),
    "float16": hl.Float(16),
    "float32": hl.Float(32),
    "float64": hl.Float(64),
    **{f"int{bits}": hl.Int(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": hl.UInt(bits) for bits in (8, 16, 32, 64)},
}


def computed_in(dtype: str) -> str:
    return "float32" if dtype in HALF_DTYPES else dtype


def halide_type(type_: str) -> Any:
    return hl.BFloat(16) if type_ == "bfloat16" else TYPES[type_]


def storage_type(dtype: str) -> Any:
    # Halide's own bfloat16 aborts its CUDA backend, so ours is the bits.
    return hl.UInt(16) if dtype == "bfloat16" else TYPES[dtype]


def load(stored: Any, dtype: str) -> Any:
    if dtype == "bfloat16":
        return hl.reinterpret(hl.Float(32), hl.u32(stored) << 16)
    return hl.cast(TYPES[computed_in(dtype)], stored)


def store(value: Any, dtype: str, target: Any) -> Any:
    if dtype == "float16" and not (
        target.has_gpu_feature() or target.has_feature(hl.TargetFeature.F16C)
    ):
        # Halide's emulation of this cast turns NaN into infinity.
        half = hl.reinterpret(hl.UInt(16), hl.cast(hl.Float(16), value))
        return hl.reinterpret(hl.Float(16), hl.select(is_nan(value), hl.u16(0x7E00), half))
    if dtype != "bfloat16":
        return hl.cast(TYPES[dtype], value)
    bits = hl.reinterpret(hl.UInt(32), value)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return hl.u16(hl.select(is_nan(value), hl.u32(0x7FC0), nearest_even))
