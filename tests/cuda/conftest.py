import importlib
from collections.abc import Iterator
from types import ModuleType

import pytest
import torch


@pytest.fixture(autouse=True)
def finish_queued_work() -> Iterator[None]:
    """A kernel's fault surfaces at the next wait, which must not fall to another test."""
    yield
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)


@pytest.fixture
def second_device() -> torch.device:
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return torch.device("cuda:1")


@pytest.fixture
def exact_allocations() -> Iterator[None]:
    """Gives each tensor an allocation of its own, so that one byte past its end is a fault."""
    torch.cuda.init()
    torch.cuda.caching_allocator_enable(False)
    yield
    torch.cuda.caching_allocator_enable(True)


@pytest.fixture
def user_operators() -> ModuleType:
    """Imported late, so that tests without the `compiler` mark are collected without Halide."""
    return importlib.import_module("tests.cuda.user_operators")
