"""The Program: a formula as data. Imports neither Halide nor torch."""
