"""Derivatives of any order and mode, at the dispatcher's Autograd key.

torch.library.register_autograd has no forward mode, and drops tangents without an error. A
built-in operator records itself one transform level at a time, and so does this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import torch_internals as internals
from .definition import packed


class Rules(Protocol):
    """The derivatives of one call."""

    def needed(self, wanted: Sequence[bool]) -> Sequence[bool] | None:
        """Which tensors the wanted gradients depend on; None for all."""

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        """A gradient or None for each tensor. Unsaved tensors and zero gradients come as None."""

    def jvp(self, tensors: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        """A tangent or None for each output."""


@dataclass(slots=True)
class Call:
    rules: Rules
    compute: Any  # Takes the tensors, and returns a tensor or a tuple of them.
    # Under a transform, the caller's grad mode and forward grad mode.
    modes: tuple[bool, bool] | None = None
    kept: list[Tensor] | None = None  # What `compute` leaves for backward, beside the inputs.


def needs_recording(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return internals.forward_grad_enabled() and any(
        not internals.is_plain(tensor) or internals.unpack_dual(tensor)[1] is not None
        for tensor in tensors
        if tensor.layout == torch.strided and not tensor.is_nested  # The kernel refuses the others.
    )


def save(ctx: Any, rules: Rules, tensors: Sequence[Any], wanted: Sequence[bool]) -> None:
    ctx.rules = rules
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(*tensors)
    if (needed := rules.needed(wanted)) is not None:
        tensors = [t if keep else None for t, keep in zip(tensors, needed, strict=True)]
    ctx.save_for_backward(*tensors)


def push_forward(ctx: Any, tangents: Sequence[Any]) -> Any:
    # With forward grad on, an outer jvp sees how this tangent depends on the inputs.
    with internals.set_forward_grad_enabled(True):
        primals = [internals.unpack_dual(tensor)[0] for tensor in ctx.saved_tensors]
        results = ctx.rules.jvp(primals, tangents)
    return packed(results)


class _Node(internals.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> Any:
        if call.kept is not None:
            results = call.compute(tensors)
            save(ctx, call.rules, (*tensors, *call.kept), ctx.needs_input_grad[1:])
            return results
        save(ctx, call.rules, tensors, ctx.needs_input_grad[1:])
        if call.modes is None:
            return call.compute(tensors)
        # apply() turned both modes off, but the transforms further out record with them.
        with (
            torch.set_grad_enabled(call.modes[0]),
            internals.set_forward_grad_enabled(call.modes[1]),
        ):
            return call.compute(tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, *ctx.rules.vjp(ctx.saved_tensors, upstream, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return push_forward(ctx, tangents)


def node_type(name: str) -> Any:
    """Its name shows in `grad_fn`, in anomaly reports and in the profiler."""
    return type(name, (_Node,), {})


def record(node: Any, rules: Rules, compute: Any, tensors: Sequence[Tensor]) -> Any:
    if not internals.transforms_active():
        return node.apply(Call(rules, compute), *tensors)
    call = Call(rules, compute, (torch.is_grad_enabled(), internals.forward_grad_enabled()))
    with internals.enable_single_level_autograd_function():
        return node.apply(call, *tensors)
