"""Reads a generator into a Program. The only place that knows Halide's private names."""
