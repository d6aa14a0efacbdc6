"""The GPU's automatic schedule, and its lowering to the statements of CUDA kernels."""
