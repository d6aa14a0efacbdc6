"""The GPU's automatic schedule, and the Halide directives for it."""
