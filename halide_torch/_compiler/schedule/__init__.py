"""From a Program to a Schedule, which is plain data. Imports neither Halide nor torch."""
