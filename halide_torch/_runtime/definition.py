"""One op's schema and kernels in torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._spec.operators import Argument, OperatorSpec
from . import torch_internals as internals

_libraries: list[torch.library.Library] = []  # A collected library undoes its registrations.


class OpDefinition:
    def __init__(self, namespace: str, name: str, schema: str) -> None:
        self.namespace, self.name = namespace, name
        self.library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(self.library)
        self.library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet, _, overload = name.partition(".")
        overloads = getattr(getattr(torch.ops, namespace), packet)
        self.op: internals.Op = getattr(overloads, overload or "default")

    def serve_every_backend(self, kernel: Callable[..., Any]) -> None:
        """So that one without a Halide kernel gets a clear error."""
        for key in ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA"):
            self.library.impl(self.name, kernel, key)

    def implement(
        self, real: Callable[..., Any], fake: Callable[..., Any], vmap: Callable[..., Any]
    ) -> None:
        self.serve_every_backend(real)
        internals.handle_jagged_tensors(self.op, real, self.library)
        torch.library.register_fake(self.op, fake, lib=self.library)
        torch.library.register_vmap(self.op, vmap, lib=self.library)


def schema_arguments(arguments: Sequence[Argument]) -> str:
    return ", ".join(f"{argument.python_type} {argument.name}" for argument in arguments)


def packed(outputs: Sequence[Any]) -> Any:
    """As an op returns them."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def define_forward(namespace: str, spec: OperatorSpec) -> OpDefinition:
    name = f"{spec.name}.{spec.overload}".removesuffix(".")
    returns = ", ".join(["Tensor"] * len(spec.outputs))
    return OpDefinition(namespace, name, f"({schema_arguments(spec.inputs)}) -> ({returns})")
