"""Has a generator's extern stages called through guards, which keep exceptions out of Halide."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn
from unittest import mock

import halide as hl

from .._spec import DerivativePath, OperatorSpec
from . import kernel, verification
from .cache import Cache, Entry
from .declaration import Declaration
from .errors import BuildError, Refusal
from .linking import template

_BUFFER = "halide_buffer_t*"


def build_kernel(request: kernel.KernelRequest, cache: Cache) -> Entry:
    """Adds the fact `stages`: each extern function's name and the C types of its parameters."""
    stages: list[tuple[str, tuple[str, ...]]] = []
    define_extern = hl.Func.define_extern

    def define_guarded(func: Any, function_name: str, params: Any, *rest: Any, **more: Any) -> None:
        _check_scalars(request.declaration.spec, function_name, params)
        define_extern(func, f"halide_torch_guard_{function_name}", params, *rest, **more)
        stages.append((function_name, (*map(_c_type, params), *[_BUFFER] * func.outputs())))

    derived = verification.derived_steps(request.declaration, request.kernel.path)
    definition: Any = _refuse_derivative if derived else define_guarded
    with _defining_stages_with(definition):
        entry = kernel.build_kernel(request, cache)
    return replace(entry, facts={**entry.facts, "stages": stages})


def verify(
    declaration: Declaration, path: DerivativePath, cache: Cache, example: verification.Example
) -> None:
    with _defining_stages_with(_refuse_derivative):
        verification.verify(declaration, path, cache, example)


def guard_source(kernels: Iterable[Entry]) -> str:
    stages = sorted({stage for entry in kernels for stage in entry.facts["stages"]})
    guards = (
        template("guard.cpp.in").substitute(
            name=name,
            parameters=", ".join(f"{c_type} a{index}" for index, c_type in enumerate(types)),
            arguments=", ".join(f"a{index}" for index in range(len(types))),
        )
        for name, types in stages
    )
    return template("guards.cpp.in").substitute(guards="\n".join(guards))


def _defining_stages_with(definition: Callable[..., None]) -> Any:
    """The binding can neither rename an extern function nor list its parameters afterwards."""
    return mock.patch.object(hl.Func, "define_extern", definition)


def _refuse_derivative(_: Any, function_name: str, *__: Any, **___: Any) -> NoReturn:
    raise Refusal(
        f"no gradient can be derived through the extern stage '{function_name}'. For the first "
        "derivative, pass backward= with a hand-written generator. The forward pass still works."
    )


def _check_scalars(spec: OperatorSpec, function_name: str, params: Any) -> None:
    """A C function cannot tell a float from a double, and would read garbage."""
    if len(set(map(spec.kernel_dtype, spec.dtypes))) == 1:
        return
    untyped = {scalar.name for scalar in spec.scalars if scalar.dtype is None}
    for param in params:
        if isinstance(param, hl.Param) and param.name() in untyped:
            raise BuildError(
                f"'{param.name()}' changes type with the caller's dtype, but '{function_name}' has "
                "one signature; pass it through hl.f32 or hl.f64"
            )


def _c_type(argument: Any) -> str:
    if isinstance(argument, hl.ExternFuncArgument) and argument.is_expr():
        raise BuildError("give define_extern a scalar as an Expr, such as hl.i32(3), unwrapped")
    if not isinstance(argument, hl.Expr | hl.Param):
        return _BUFFER
    scalar = argument.type()
    if scalar.is_float():
        return "double" if scalar.bits() == 64 else "float"
    return "bool" if scalar.is_bool() else f"{'u' * scalar.is_uint()}int{scalar.bits()}_t"
