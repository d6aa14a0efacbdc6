"""A large call in eager mode keeps some of its reductions, which backward then need not repeat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._spec.operators import DerivativePath
from .. import torch_internals as internals
from ..execute.execution import Executor
from . import autograd
from .definition import packed
from .derivatives import BatchedRules, KernelRules


def is_unobserved(tensors: Sequence[Any]) -> bool:
    """Whether kernels may run that no op stands for."""
    plain = all(tensor is None or internals.is_plain_and_dense(tensor) for tensor in tensors)
    return plain and not (internals.is_traced() or internals.in_dual_level())


@dataclass(slots=True)
class _Direct:
    executor: Executor

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath
    ) -> list[Tensor]:
        return self.executor.run(tensors, scalars, path)


class SavingRules:
    """`saver` has the operator's outputs, and then what is saved. `usual` takes any other case."""

    def __init__(self, saver: Executor, scalars: Sequence[Any], usual: autograd.Rules) -> None:
        self._saver, self._scalars, self._usual = saver, scalars, usual
        self._count = sum(output.saved for output in saver.spec.outputs)
        self.jvp = usual.jvp

    def call(self) -> autograd.Call:
        kept: list[Tensor] = []

        def compute(tensors: Sequence[Tensor]) -> Any:
            outputs = self._saver.run(tensors, self._scalars)
            kept.extend(outputs[-self._count :])
            return packed(outputs[: -self._count])

        return autograd.Call(self, compute, kept=kept)

    def needed(self, wanted: Sequence[bool]) -> Sequence[bool] | None:
        return None

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        tensors, kept = saved[: -self._count], saved[-self._count :]
        # A higher order must see how the saved values depend on the inputs.
        if torch.is_grad_enabled() or not is_unobserved([*saved, *upstream]):
            return self._usual.vjp(tensors, upstream, wanted)
        if all(gradient is None for gradient in upstream):
            return [None] * len(wanted)
        rules = BatchedRules if self._saver.spec.own_batch else KernelRules
        return rules(_Direct(self._saver), self._scalars).vjp(tensors, [*upstream, *kept], wanted)
