"""An operator as a `torch.autograd.Function`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import autograd
from . import torch_internals as internals
from .registration import Registration

_PROTOCOL = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")

# Takes the arguments of apply(), and returns the operator to call with its arguments.
Resolver = Callable[..., tuple[Registration, Sequence[Any]]]


class _OperatorFunction(torch.autograd.Function):
    _overridden: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if _OperatorFunction not in cls.__bases__ and any(name in vars(cls) for name in _PROTOCOL):
            cls._overridden = True
        # Dynamo cannot trace a Function that has a jvp, but it can put one in the graph whole.
        internals.allow_in_graph_once_compiling(cls)

    @classmethod
    def apply(cls, *arguments: Any, **named: Any) -> Any:
        if cls._overridden:
            return super().apply(*arguments, **named)
        # The operator records the same derivatives itself, and nests under transforms.
        return cls.forward(*arguments, **named)


def function_base(resolve: Resolver) -> type[torch.autograd.Function]:
    class Function(_OperatorFunction):
        @staticmethod
        def forward(*arguments: Any) -> Any:
            operator, resolved = resolve(*arguments)
            return operator.op(*resolved)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            operator, resolved = resolve(*inputs)
            tensors, scalars = operator.split(resolved)
            ctx.operator = operator
            if operator.spec.gradient == "none":
                ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))
            wanted = tuple(operator.split(ctx.needs_input_grad)[0])
            autograd.save(ctx, operator.rules(scalars), tensors, wanted)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            wanted, of_scalars = ctx.operator.split(ctx.needs_input_grad)
            gradients = ctx.rules.vjp(ctx.saved_tensors, upstream, wanted)
            return tuple(ctx.operator.join(gradients, [None] * len(of_scalars)))

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            return autograd.push_forward(ctx, ctx.operator.split(tangents)[0])

        @staticmethod
        def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
            outputs = torch.func.vmap(Function.forward, tuple(in_dims))(*arguments)
            return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

    return Function
