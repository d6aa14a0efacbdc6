"""Turns generators into static libraries and wrappers. Nothing in this package is public.

It is the only importer of Halide, and needs neither torch nor the built extension.
"""
