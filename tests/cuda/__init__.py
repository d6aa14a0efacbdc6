"""The CUDA contract of docs/cuda.md, tested on the simulated driver or on a GPU."""
