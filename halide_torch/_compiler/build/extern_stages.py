"""Has a generator's extern stages called through guards, which keep exceptions out of Halide."""

from collections.abc import Iterable

from ..._spec.operators import OperatorSpec
from ..errors import BuildError
from ..ir.expr import Expr, is_float
from ..ir.program import Program
from .cache import Entry
from .linking import template

_BUFFER = "halide_buffer_t*"


def extern_functions(program: Program, spec: OperatorSpec) -> list[tuple[str, list[str]]]:
    """Each one's name, and the C types of its parameters."""
    functions = []
    for stage in program.stages.values():
        if extern := stage.extern:
            _check_scalars(spec, extern.function, extern.arguments)
            types = [c_type for argument in extern.arguments for c_type in _c_types(argument)]
            functions.append((extern.function, types + [_BUFFER] * len(stage.values)))
    return functions


def guard_source(kernels: Iterable[Entry]) -> str:
    stages = {name: types for entry in kernels for name, types in entry.facts["stages"]}
    guards = (
        template("guard.cpp.in").substitute(
            name=name,
            parameters=", ".join(f"{c_type} a{index}" for index, c_type in enumerate(types)),
            arguments=", ".join(f"a{index}" for index in range(len(types))),
        )
        for name, types in sorted(stages.items())
    )
    return template("guards.cpp.in").substitute(guards="\n".join(guards))


def _check_scalars(spec: OperatorSpec, function: str, arguments: Iterable[Expr]) -> None:
    """A C function cannot tell a float from a double, and would read garbage."""
    if len(set(map(spec.kernel_dtype, spec.dtypes))) == 1:
        return
    untyped = {scalar.name for scalar in spec.scalars if scalar.dtype is None}
    for argument in arguments:
        if argument.op == "scalar" and argument.detail in untyped:
            raise BuildError(
                f"'{argument.detail}' changes type with the caller's dtype, but '{function}' has "
                "one signature; pass it through hl.f32 or hl.f64"
            )


def _c_types(argument: Expr) -> list[str]:
    if argument.op == "buffer":
        return [_BUFFER] * len(argument.args)
    if is_float(argument.type):
        return ["double" if argument.type == "float64" else "float"]
    return [argument.type if argument.type == "bool" else f"{argument.type}_t"]
