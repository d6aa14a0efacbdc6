"""Torch's global modes, for the length of a block."""

import contextlib

import torch


@contextlib.contextmanager
def deterministic():
    """A kernel with atomics raises."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
