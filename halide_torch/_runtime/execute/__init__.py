"""Validates a call, finds its kernels, and leaves the launcher a plan for it."""
