"""`autocast=`: casts an op's inputs as torch's own lists of operators do."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._spec.operators import OperatorSpec
from .definition import OpDefinition

# Takes a change for the tensors and an op's arguments, and calls the op with them changed.
Caller = Callable[..., Any]


def add_autocast(definition: OpDefinition, spec: OperatorSpec, call: Caller) -> None:
    for device in ("cpu", "cuda") if spec.autocast else ():
        kernel = functools.partial(_cast_and_call, spec, device, call)
        definition.library.impl(definition.name, kernel, f"Autocast{device.upper()}")


def _cast_and_call(spec: OperatorSpec, device: str, call: Caller, *arguments: Any) -> Any:
    lower = spec.autocast == "lower"
    dtype = torch.get_autocast_dtype(device) if lower else getattr(torch, str(spec.autocast))

    def cast(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            t.to(dtype)
            if not a.dtype
            and t.is_floating_point()
            and t.dtype != torch.float64
            and t.device.type == device
            else t
            for t, a in zip(tensors, spec.tensors, strict=False)
        ] + tensors[len(spec.tensors) :]

    with torch.autocast(device, enabled=False):
        return call(cast, *arguments)
