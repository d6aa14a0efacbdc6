"""Checks that are too slow, or need too much, for the default tests."""
