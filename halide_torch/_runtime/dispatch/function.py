"""An operator as a `torch.autograd.Function`."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import torch_internals as internals
from . import autograd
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


def _of_tensors(ctx: Any, values: Sequence[Any]) -> list[Any]:
    pairs = zip(ctx.places, ctx.operator.spec.inputs, strict=False)
    return [values[place] for place, argument in pairs if argument.dims is not None]


def function_base(resolve: Resolver) -> type[torch.autograd.Function]:
    last = threading.local()  # Resolving the arguments again would draw other random keys.

    class Function(_OperatorFunction):
        @staticmethod
        def forward(*arguments: Any) -> Any:
            operator, resolved = resolve(*arguments)
            last.keys = resolved[len(operator.spec.public.inputs) :]
            return operator.op(*resolved)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            operator, resolved = resolve(*inputs)
            count = len(operator.spec.public.inputs)
            keys = vars(last).get("keys") or resolved[count:]
            tensors, scalars = operator.split([*resolved[:count], *keys[: len(resolved) - count]])
            ctx.operator = operator
            if operator.spec.gradient == "none":
                ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))
            # An absent input has no place among the operator's, and a default none among these.
            ctx.places = [i for i, value in enumerate(inputs) if value is not None]
            ctx.count = len(inputs)
            wanted = tuple(_of_tensors(ctx, ctx.needs_input_grad))
            autograd.save(ctx, operator.rules(scalars), tensors, wanted)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            wanted = _of_tensors(ctx, ctx.needs_input_grad)
            hidden = [False] * (len(ctx.operator.spec.tensors) - len(wanted))
            gradients = ctx.rules.vjp(ctx.saved_tensors, upstream, wanted + hidden)
            found = dict(zip(_of_tensors(ctx, range(ctx.count)), gradients, strict=False))
            return tuple(map(found.get, range(ctx.count)))

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            given = _of_tensors(ctx, tangents)
            hidden = [None] * (len(ctx.operator.spec.tensors) - len(given))
            return autograd.push_forward(ctx, given + hidden)

        @staticmethod
        def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
            outputs = torch.func.vmap(Function.forward, tuple(in_dims))(*arguments)
            return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

    return Function
