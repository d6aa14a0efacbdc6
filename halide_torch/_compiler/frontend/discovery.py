"""Finds the operators that a Python file declares."""

from types import ModuleType

from .declaration import Declaration


def declarations_in(module: ModuleType) -> list[Declaration]:
    """`@ht.operator` returns the declaration or, beside the run time, an operator that holds it."""
    found = (getattr(value, "_declaration", value) for value in vars(module).values())
    return list({id(item): item for item in found if isinstance(item, Declaration)}.values())
