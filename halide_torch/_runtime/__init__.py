"""Registers operators with torch and runs their kernels. Never imports Halide."""

import re

import torch

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(
        f"halide_torch needs torch 2.10 or newer for its stable C ABI, found {torch.__version__}"
    )
