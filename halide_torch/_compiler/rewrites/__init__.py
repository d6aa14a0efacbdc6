"""Program to Program, for any device. Imports neither Halide nor torch."""
