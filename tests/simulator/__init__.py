"""A simulated CUDA driver that runs Halide's PTX inside the real CUDA build of torch.

`python -m tests.simulator <python arguments>` starts Python on it. docs/cuda.md says what it
checks and what it cannot show.
"""

import os


def is_active() -> bool:
    return bool(os.environ.get("HALIDE_TORCH_SIMULATOR"))


def install_torch_kernels() -> None:
    """Lets torch's own operators work on simulated tensors. Calling it again does nothing."""
    from tests.simulator import torch_kernels  # The launcher has no need to import torch.

    torch_kernels.install()
