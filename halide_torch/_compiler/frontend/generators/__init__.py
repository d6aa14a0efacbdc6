"""Runs a Halide generator, and reads its serialized pipeline."""
