"""Finds the operators that a Python file declares."""

import importlib
from pathlib import Path
from types import ModuleType

from .declaration import Declaration


def declarations_in(module: ModuleType) -> list[Declaration]:
    """`@ht.operator` returns the declaration or, beside the run time, an operator that holds it."""
    found = (getattr(value, "_declaration", value) for value in vars(module).values())
    return list({id(item): item for item in found if isinstance(item, Declaration)}.values())


def declared_in(project: Path, *subfolder: str) -> list[Declaration]:
    """Those of the project's `generators` package, which must be importable."""
    package = ("generators", *subfolder)
    files = sorted(project.joinpath(*package).glob("[!_]*.py"))
    modules = [importlib.import_module(".".join((*package, file.stem))) for file in files]
    return list({d.spec.key: d for module in modules for d in declarations_in(module)}.values())
