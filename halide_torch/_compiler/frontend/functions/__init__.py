"""Traces an operator that is written as a function. Imports neither torch nor Halide."""
