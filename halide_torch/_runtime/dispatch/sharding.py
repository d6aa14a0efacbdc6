"""DTensor: an operator keeps its operands' sharding over its `...` dimensions."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import Argument, OperatorSpec
from ..import_hooks import when_imported
from ..torch_internals import Op

_MODULE = "torch.distributed.tensor"


def add_rule(op: Op, spec: OperatorSpec) -> None:
    def placements(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        shapes = [
            a.shape
            for a, given in zip(arguments, spec.inputs, strict=True)
            if given.dims is not None
        ]
        choices = []
        for outputs, inputs in _choices(spec, shapes):
            remaining = iter(inputs)
            choices.append(
                (outputs, [None if a.dims is None else next(remaining) for a in spec.inputs])
            )
        return choices

    def register(_: object) -> None:
        from torch.distributed.tensor.experimental import register_sharding

        register_sharding(op)(placements)

    when_imported(_MODULE, register)


def _batch(spec: OperatorSpec, argument: Argument, shape: Sequence[int]) -> Sequence[int]:
    named = 0 if spec.pointwise else len(argument.dims or ())
    return shape[: len(shape) - named] if spec.pointwise or argument.batched else ()


def _choices(spec: OperatorSpec, shapes: Sequence[Any]) -> list[tuple[list[Any], list[Any]]]:
    """The outputs' placements with the tensors': all whole, or sharded along one dimension."""
    from torch.distributed.tensor import Replicate, Shard

    batches = [_batch(spec, a, shape) for a, shape in zip(spec.tensors, shapes, strict=True)]
    rank = max(map(len, batches))
    choices: list[Any] = [([Replicate()] * len(spec.outputs), [Replicate()] * len(shapes))]
    for dim in range(-rank, 0):  # An operand that is broadcast along it stays whole.
        sizes = [batch[dim] if len(batch) >= -dim else None for batch in batches]
        full = next((size for size in sizes if size not in (None, 1)), 1)
        pairs = zip(batches, sizes, strict=True)
        inputs = [Shard(len(batch) + dim) if size == full else Replicate() for batch, size in pairs]
        choices.append(([Shard(rank + dim)] * len(spec.outputs), inputs))
    return choices


def applies(spec: OperatorSpec, tensors: Sequence[Tensor]) -> bool:
    kind = getattr(sys.modules.get(_MODULE), "DTensor", ())
    return bool(spec.pointwise or spec.own_batch) and all(isinstance(t, kind) for t in tensors)


def on_shards(
    spec: OperatorSpec, run: Callable[[list[Tensor]], list[Tensor]], tensors: Sequence[Any]
) -> list[Tensor]:
    """For a call that autograd records, whose derivatives then run on plain tensors too."""
    from torch.distributed.tensor import DTensor, Partial

    mesh, choices = tensors[0].device_mesh, _choices(spec, [t.shape for t in tensors])

    def kept(choice: Any, dim: int) -> int:
        pairs = zip(choice[1], tensors, strict=True)
        return sum(p.is_shard() and p == tensor.placements[dim] for p, tensor in pairs)

    chosen = [max(choices, key=lambda choice: kept(choice, dim)) for dim in range(mesh.ndim)]
    results, shards = [outputs[0] for outputs, _ in chosen], []
    for position, tensor in enumerate(tensors):
        wanted = [inputs[position] for _, inputs in chosen]
        # What every shard reads gets a part of its gradient from each.
        back = [
            Partial() if r.is_shard() and not p.is_shard() else p
            for p, r in zip(wanted, results, strict=True)
        ]
        moved = tensor if list(tensor.placements) == wanted else tensor.redistribute(mesh, wanted)
        shards.append(moved.to_local(grad_placements=back))
    batch = torch.broadcast_shapes(
        *(_batch(spec, a, t.shape) for a, t in zip(spec.tensors, tensors, strict=True))
    )
    outputs: list[Tensor] = []
    for local in run(shards):
        whole = torch.empty((*batch, *local.shape[len(batch) :]), device="meta")
        outputs.append(
            DTensor.from_local(
                local.contiguous(), mesh, results, shape=whole.shape, stride=whole.stride()
            )
        )
    return outputs
