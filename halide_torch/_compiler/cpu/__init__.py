"""The CPU's automatic schedule, and the Halide directives for it."""
