"""Drives the rewrites and a device's scheduler. Imports neither Halide nor torch."""
