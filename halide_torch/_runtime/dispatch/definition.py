"""One op's schema and kernels in torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._spec.operators import Argument, OperatorSpec
from .. import torch_internals as internals

_libraries: list[torch.library.Library] = []  # A collected library undoes its registrations.
_fronts: dict[tuple[str, str], internals.Op] = {}
_callers: dict[tuple[str, str], Callable[..., Any]] = {}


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

    def decompose(self, call: Callable[..., Any]) -> None:
        """The op is then nothing but the ops that `call` calls."""
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            self.library.impl(self.name, call, key)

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


def listed(outputs: Any) -> list[torch.Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def define_derivative(namespace: str, spec: OperatorSpec, traced: bool) -> OpDefinition:
    types = {"float": "Tensor" if traced else "float", "int": "SymInt", "bool": "bool"}
    scalars = [f"{types[a.python_type]} scalar{i}" for i, a in enumerate(spec.scalars)]
    parameters = ", ".join(["Tensor[] tensors", *scalars, "int[] path", "int batch_dims"])
    name = f"{spec.key}_derivative" + ".traced" * traced
    return OpDefinition(namespace, name, f"({parameters}) -> Tensor[]")


def define_forward(namespace: str, spec: OperatorSpec) -> OpDefinition:
    name = f"{spec.name}.{spec.overload}".removesuffix(".")
    return OpDefinition(namespace, name, f"({schema_arguments(spec.inputs)}) -> {_returns(spec)}")


def define_front(namespace: str, spec: OperatorSpec, call: Callable[..., Any]) -> internals.Op:
    """The op that takes None for an optional input, and no hidden ones. `call` finds another."""
    name = namespace, spec.name
    if name not in _fronts:
        _fronts[name] = _define_front(namespace, spec, lambda *values: _callers[name](*values))
    _callers[name] = call  # Another definition of the same formula takes it over.
    return _fronts[name]


def _define_front(namespace: str, spec: OperatorSpec, call: Callable[..., Any]) -> internals.Op:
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
    definition.decompose(call)
    return definition.op


def _returns(spec: OperatorSpec) -> str:
    return f"({', '.join(['Tensor'] * len(spec.outputs))})"
