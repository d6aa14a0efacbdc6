"""One op's schema and kernels in torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._spec.operators import Argument, OperatorSpec
from .. import torch_internals as internals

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
        self.library.impl(self.name, internals.batching_kernel(self.op, vmap), "FuncTorchBatched")


def schema_arguments(arguments: Sequence[Argument]) -> str:
    return ", ".join(f"{argument.python_type} {argument.name}" for argument in arguments)


def packed(outputs: Sequence[Any]) -> Any:
    """As an op returns them."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def define_forward(namespace: str, spec: OperatorSpec) -> OpDefinition:
    name = f"{spec.name}.{spec.overload}".removesuffix(".")
    return OpDefinition(namespace, name, f"({schema_arguments(spec.inputs)}) -> {_returns(spec)}")


def define_front(namespace: str, spec: OperatorSpec, call: Callable[..., Any]) -> internals.Op:
    """The op that takes None for an optional input, and hands the call to one that does not."""
    parameters: list[str] = []
    for a in spec.inputs:
        default = "None" if a.optional else a.default
        spelled = a in spec.defaulted and str(default) not in ("inf", "-inf", "nan")
        if not spelled:  # None may come before it.
            parameters = [parameter.partition("=")[0] for parameter in parameters]
        parameters.append(f"{a.python_type}{'?' * a.optional} {a.name}" + f"={default}" * spelled)
    definition = OpDefinition(
        namespace, spec.name, f"({', '.join(parameters)}) -> {_returns(spec)}"
    )
    definition.library.impl(spec.name, call, "CompositeImplicitAutograd")
    definition.library.impl(spec.name, call, "FuncTorchBatchedDecomposition")
    return definition.op


def _returns(spec: OperatorSpec) -> str:
    return f"({', '.join(['Tensor'] * len(spec.outputs))})"
