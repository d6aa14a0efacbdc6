"""A C++ generator as a Python one, whose generate() takes over the pipeline that it serializes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import halide as hl

from ..binding import hooks
from ..binding.dtypes import TYPES
from ..errors import BuildError
from .cpp_program import run_program

_ROLES = {"input": hl.InputBuffer, "output": hl.OutputBuffer}


def cpp_generator(
    source: Path, name: str, params: Mapping[str, Any], caller: Mapping[str, Any]
) -> type:
    """`caller` has the globals of the file that asks for it."""
    keywords = {
        key: value
        for key, value in params.items()
        if key.isidentifier() and type(value) in (bool, int, float, str)
    }
    fixed = {key: _spelled(value) for key, value in params.items()}
    lines, _ = run_program(source, name, hl.get_host_target(), fixed, serialize=False)
    members = {key: hl.GeneratorParam(value) for key, value in keywords.items()}
    for role, member, rank, *types in lines:
        types = ["bool" if each == "uint1" else each for each in types]
        if len(types) > 1 or not set(types) <= TYPES.keys():
            raise ValueError(f"{name}: expected '{member}' to hold one number, got {types}")
        type_ = TYPES[types[0]] if types else None
        dimensions = None if rank == "-1" else int(rank)
        members[member] = (
            hl.InputScalar(type_) if role == "scalar" else _ROLES[role](type_, dimensions)
        )

    def generate(self: Any) -> None:
        settings = fixed | {key: _spelled(getattr(self, key)) for key in keywords}
        parameters = {}
        for role, member, rank, *types in lines:
            given = getattr(self, member)
            if role == "input" and isinstance(given, hl.Func):
                raise BuildError(f"under its own schedule, a C++ generator needs '{member}'")
            if not types:
                settings[f"{member}.type"] = _spelled(given.type())
            if rank == "-1":
                settings[f"{member}.dim"] = str(given.dimensions())
            if role != "output":
                parameters[member] = given.parameter()
        constraints, data = run_program(source, name, self.target(), settings, serialize=True)
        funcs = hl.deserialize_pipeline(data, parameters).outputs()
        outputs = [member for role, member, *_ in lines if role == "output"]
        if len(funcs) != len(outputs) + len(constraints):
            raise BuildError("arrays of outputs are not supported; declare each one")
        vars(self).update(zip(outputs, funcs, strict=False))
        for words, holder in zip(constraints, funcs[len(outputs) :], strict=True):
            _constrain(self, holder.value(), *words)

    generate.__qualname__ = f"{name}.generate"
    facts = {
        "__module__": caller.get("__name__"),
        "_file": caller.get("__file__", ""),
        "_in_cpp": True,
    }
    written = type(name, (), members | facts | {"generate": generate})
    generator: type = hl.generator(name=name)(written)
    hooks.allow_redefinition(generator)
    return generator


def _spelled(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")


def _constrain(generator: Any, value: Any, member: str, what: str, *rest: str) -> None:
    if what == "requires":
        generator.add_requirement(value, " ".join([member, what, *rest]))
    else:
        given = getattr(generator, member)
        getattr(given.dim(int(rest[0])) if rest else given, f"set_{what}")(value)
