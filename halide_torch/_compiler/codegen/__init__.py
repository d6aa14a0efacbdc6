"""From a Program and its Schedule to fresh Halide Funcs, and on to a static library."""
