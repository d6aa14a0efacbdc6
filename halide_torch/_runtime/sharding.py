"""DTensor: pointwise operators keep their operands' sharding."""

from collections.abc import Callable
from typing import Any

from .._spec.operators import OperatorSpec
from .import_hooks import when_imported
from .torch_internals import Op


def add_rule(op: Op, spec: OperatorSpec) -> None:
    def register(_: object) -> None:
        from torch.distributed.tensor.experimental import register_sharding

        register_sharding(op)(_rule(spec))

    when_imported("torch.distributed.tensor", register)


def _rule(spec: OperatorSpec) -> Callable[..., list[tuple[list[Any], list[Any]]]]:
    from torch.distributed.tensor import Replicate, Shard

    def placements(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        shapes = [getattr(argument, "shape", None) for argument in arguments]
        dimensioned = [shape for shape in shapes if shape is not None]
        rank = max(map(len, dimensioned))

        def choice(dim: int | None) -> tuple[list[Any], list[Any]]:
            """`dim` counts from the end. An operand that is broadcast along it stays whole."""
            sizes = [s[dim] if dim and s is not None and len(s) >= -dim else None for s in shapes]
            full = next((size for size in sizes if size not in (None, 1)), 1)
            inputs = [
                None
                if shape is None
                else Shard(len(shape) + dim)
                if dim and size == full
                else Replicate()
                for shape, size in zip(shapes, sizes, strict=True)
            ]
            return [Shard(rank + dim) if dim else Replicate()] * len(spec.outputs), inputs

        return [choice(dim) for dim in (None, *range(-rank, 0))]

    return placements
