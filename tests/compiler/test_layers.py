"""Each part of the compiler imports only what comes before it."""

import ast
import importlib.util

import pytest

from ..processes import PROJECT

LATER = {"autodiff", "rewrites", "cpu", "gpu", "schedule", "codegen", "build"}
FORBIDDEN = {
    "ir": LATER | {"frontend", "binding", "halide", "torch"},
    "frontend": LATER,
    "frontend/functions": LATER | {"binding", "halide"},
    "autodiff": LATER - {"autodiff"} | {"frontend", "binding", "halide", "torch"},
    "rewrites": LATER - {"rewrites"} | {"frontend", "binding", "halide", "torch"},
    "cpu": {"gpu", "schedule", "frontend", "build", "torch"},
    "gpu": {"cpu", "schedule", "frontend", "build", "torch"},
}


def imports_of(file):
    package = ".".join(file.parent.relative_to(PROJECT).parts)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports(folder):
    files = list((PROJECT / "halide_torch" / "_compiler" / folder).rglob("*.py"))
    parts = {
        name.removeprefix("halide_torch._compiler.").partition(".")[0]
        for file in files
        for name in imports_of(file)
    }
    assert files and not parts & FORBIDDEN[folder]
