"""Checks the options of `@ht.operator` that bear on how it is called."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._spec.operators import FLOATING_DTYPES, Argument, OperatorSpec, Origins

_ACCEPTED = {"float": (float, int), "int": (int,), "bool": (bool,)}


class Options(NamedTuple):
    defaults: Mapping[str, Any]
    variants: Iterable[Mapping[str, Any]]
    origin: Mapping[str, Any]
    autocast: object
    memory_format: object


def with_defaults(
    operator: str, inputs: Sequence[Argument], defaults: Mapping[str, Any]
) -> tuple[Argument, ...]:
    scalars = {a.name: _ACCEPTED[a.python_type] for a in inputs if a.dims is None}
    for name, value in defaults.items():
        if name not in scalars:
            raise ValueError(
                f"{operator}: defaults names '{name}', but the scalars are {list(scalars)}"
            )
        if type(value) not in scalars[name]:
            expected = scalars[name][0].__name__
            raise TypeError(
                f"{operator}: expected the default of '{name}' to be {expected}, got {value!r}"
            )
    return tuple(
        replace(a, default=scalars[a.name][0](defaults[a.name])) if a.name in defaults else a
        for a in inputs
    )


def checked_origins(spec: OperatorSpec, given: Mapping[str, Any]) -> Origins:
    ranks = {output.name: len(output.dims or ()) for output in spec.outputs}
    for name, origin in given.items():
        if name not in ranks or spec.pointwise:
            known = (
                "a pointwise operator has no coordinates"
                if spec.pointwise
                else f"the outputs are {list(ranks)}"
            )
            raise ValueError(f"{spec.name}: origin names '{name}', but {known}")
        ints = isinstance(origin, Sequence) and all(
            type(o) is int and abs(o) < 2**20 for o in origin
        )
        if not ints or len(origin) != ranks[name]:
            raise ValueError(
                f"{spec.name}: expected the origin of '{name}' to be {ranks[name]} ints within "
                f"2**20 of zero, got {origin!r}"
            )
    every = tuple(tuple(given.get(name, [0] * rank)) for name, rank in ranks.items())
    return every if any(map(any, every)) else ()


def autocast_name(operator: str, autocast: object) -> str | None:
    name = str(autocast).removeprefix("torch.")
    if autocast is not None and name not in (*FLOATING_DTYPES, "lower"):
        raise ValueError(
            f"{operator}: autocast must be None, 'lower' or a floating dtype, got {autocast!r}"
        )
    return None if autocast is None else name


def preserves_format(operator: str, memory_format: object) -> bool:
    if str(memory_format) not in ("None", "torch.contiguous_format", "torch.preserve_format"):
        raise ValueError(
            f"{operator}: memory_format must be None or torch.preserve_format, got {memory_format}"
        )
    return str(memory_format) == "torch.preserve_format"
