"""Reads an operator's arguments from its function's parameters."""

import inspect
from collections.abc import Callable
from typing import Any

from ...._spec.operators import Argument, Constant
from ...._spec.signature import Signature

_SCALAR_DTYPES = {"float": None, "int": "int32", "bool": "bool"}
_Parameter = inspect.Parameter


def arguments_of(
    function: Callable[..., Any], signature: Signature
) -> tuple[tuple[Argument, ...], tuple[Argument, ...], dict[str, Constant], dict[str, Any]]:
    """Its inputs and outputs, its keyword-only constants, and its scalars' defaults."""
    inputs, constants, defaults = [], {}, dict[str, Any]()
    parameters = inspect.signature(function).parameters
    for name in (name for name in signature.inputs if name not in parameters):
        signature.fail(f"the function has no parameter '{name}', only {list(parameters)}", name)
    for name, parameter in parameters.items():
        about, default = f"{function.__name__}: the parameter '{name}'", parameter.default
        if parameter.kind not in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY):
            raise TypeError(f"{about} must be a plain one, with no *, ** or / to go with it")
        if name in signature.outputs:
            signature.fail(f"'{name}' is both a parameter and an output", name)
        if name in signature.inputs:
            if parameter.kind is _Parameter.KEYWORD_ONLY:
                raise TypeError(f"{about} is a tensor, so it cannot be keyword-only")
            if default is not _Parameter.empty and not (
                default is None and name in signature.optional
            ):
                raise TypeError(
                    f"{about} can default to None alone, and then needs a ? in the signature"
                )
            inputs.append(_tensor(name, signature))
        elif parameter.kind is _Parameter.KEYWORD_ONLY:
            if type(default) not in (bool, int, float, str):
                raise TypeError(
                    f"{about} is a constant, and needs a bool, int, float or str default"
                )
            is_float = _type_name(parameter) == "float" and type(default) is int
            constants[name] = float(default) if is_float else default
        elif (kind := _type_name(parameter)) in _SCALAR_DTYPES:
            inputs.append(Argument(name, None, _SCALAR_DTYPES[kind]))
            defaults |= {} if default is _Parameter.empty else {name: default}
        else:
            raise TypeError(
                f"{about} is not in the signature. Name it there if it is a tensor; else annotate "
                "it as float, int or bool."
            )
    tensors = [argument.name for argument in inputs if argument.dims is not None]
    for written, expected in zip(signature.inputs, tensors, strict=True):
        if written != expected:
            signature.fail(f"the function's order is {', '.join(tensors)}", written)
    outputs = tuple(_tensor(name, signature) for name in signature.outputs)
    return tuple(inputs), outputs, constants, defaults


def _tensor(name: str, signature: Signature) -> Argument:
    dims, dtype = (signature.inputs | signature.outputs)[name], signature.dtypes.get(name)
    return Argument(name, dims, dtype, name in signature.batched, name in signature.optional)


def _type_name(parameter: inspect.Parameter) -> str:
    """Under `from __future__ import annotations` it is text already."""
    return str(getattr(parameter.annotation, "__name__", parameter.annotation))
