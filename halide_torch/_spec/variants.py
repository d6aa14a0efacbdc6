"""The operators of one family: for each value of its GeneratorParams, and each absent input."""

import itertools
import numbers
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .operators import Constant, OperatorSpec
from .signature import with_constants

_ACCEPTED: dict[type, Any] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    return [
        each for count in range(len(names) + 1) for each in itertools.combinations(names, count)
    ]


def checked_parameters(spec: OperatorSpec, given: Mapping[str, Any]) -> dict[str, Constant]:
    """Every GeneratorParam's value, in the type of its default."""
    values = dict(spec.parameters)
    if not isinstance(given, Mapping):
        raise TypeError(f"{spec.name}: expected each of variants to be a dict, got {given!r}")
    for name, value in given.items():
        if name not in values:
            raise TypeError(
                f"{spec.name}: no GeneratorParam is named '{name}', only {list(values)}"
            )
        kind = type(values[name])
        if not isinstance(value, _ACCEPTED[kind]):
            raise TypeError(f"{spec.name}: expected '{name}' to be {kind.__name__}, got {value!r}")
        values[name] = kind(value)
    return values


def variant_spec(
    template: OperatorSpec, parameters: Mapping[str, Constant], absent: Sequence[str] = ()
) -> OperatorSpec:
    """The defaults keep the template's name, unless that is for the op that takes None."""
    defaults = dict(template.parameters)
    values = defaults | dict(parameters)
    parts = [_spelled(name, value) for name, value in values.items() if value != defaults[name]]
    parts += [f"without_{name}" for name in absent]
    if not absent and any(argument.optional for argument in template.inputs):
        parts.append("with_all")
    bound = {dim for argument in template.tensors for dim in argument.dims or ()}
    ints = {
        name: value for name, value in values.items() if type(value) is int and name not in bound
    }
    outputs = tuple(
        replace(output, dims=tuple(with_constants(dim, ints) for dim in output.dims or ()))
        for output in template.outputs
    )
    return replace(
        template,
        overload="_".join(filter(None, (template.overload, *parts))),
        inputs=tuple(argument for argument in template.inputs if argument.name not in absent),
        outputs=outputs,
        family=template.key if parts else "",
        parameters=tuple(values.items()),
        absent=tuple(absent),
    )


def _spelled(name: str, value: Constant) -> str:
    text = str(value)
    plain = re.fullmatch(r"[A-Za-z0-9]+", text)
    return f"{name}_{text if plain else format(zlib.crc32(text.encode()), '08x')}"
