"""One operator as torch sees it: its ops, and the ways to them and past them."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._spec.operators import DerivativePath, OperatorSpec, mask_of
from .. import torch_internals as internals
from ..execute.execution import Executor
from ..execute.kernels import KernelSource
from . import autograd, sharding
from .batching import over_both_batches, with_leading_batch
from .definition import listed, packed
from .derivatives import BatchedRules, KernelRules, PartialRules, Passes
from .ops import Ops
from .saving import SavingRules, is_unobserved


def as_tensor(number: Any) -> Tensor:
    """By a product, which keeps it symbolic when it is compiled, and keeps the sign of a zero."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[no-any-return]


class Registration:
    """`siblings` are the operators that its partial derivatives need, if it has any."""

    def __init__(
        self,
        namespace: str,
        spec: OperatorSpec,
        source: KernelSource,
        siblings: Mapping[str, Passes] = {},
    ) -> None:
        self.namespace, self.spec = namespace, spec
        self.executor = Executor(spec, source)
        self.node = autograd.node_type("".join(part.title() for part in spec.name.split("_")))
        self._partials = PartialRules(self, siblings) if spec.partials else None
        self._is_tensor = [argument.dims is not None for argument in spec.inputs]
        self._only_tensors = all(self._is_tensor)
        self._kinds = [scalar.python_type for scalar in spec.scalars]
        self.ops = Ops.of(self)
        self.op = self.ops.forward
        self._plans = self.executor.plans(())
        # Takes the op's arguments, and returns its results if the call has a plan; or else None.
        self.shortcut = self._plans.shortcut(self._record_planned)
        self._shortcut_with_out = self.executor.plans_with_out.shortcut(self._record_planned)

    def write_planned(self, out: Any, *arguments: Any) -> bool:
        """Whether a call with `out=` had a plan, and so is done."""
        if is_dynamo_compiling() or not isinstance(out, Tensor):
            return False
        if out.is_inference() and not torch.is_inference_mode_enabled():
            return False
        if self._shortcut_with_out(*arguments, out) is None:
            return False
        internals.increment_version((out,))
        return True

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The tensors and the scalars. Further arguments, a derivative's, are tensors."""
        if self._only_tensors:
            return arguments, ()
        pairs = list(zip_longest(arguments, self._is_tensor, fillvalue=True))
        return [a for a, tensor in pairs if tensor], [a for a, tensor in pairs if not tensor]

    def join(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Sequence[Any]:
        if not scalars:
            return tensors
        next_tensor, next_scalar = iter(tensors), iter(scalars)
        return [next(next_tensor if tensor else next_scalar) for tensor in self._is_tensor]

    def rules(self, scalars: Sequence[Any], path: DerivativePath = ()) -> autograd.Rules:
        if path or not (self._partials or self.spec.own_batch):
            return KernelRules(self, scalars, path)
        return self._partials or BatchedRules(self, scalars)

    def call(self, *arguments: Any) -> Any:
        """As `self.op`, but past the dispatcher where that would have nothing to do."""
        if not self.spec.tensors:
            return packed(self._on_default_device(arguments))
        if not is_dynamo_compiling():
            result = self.shortcut(*arguments)
            if result is None:
                self.ops.owner = self
                return self.op(*arguments)
            return result
        tensors, scalars = self.split(arguments)
        if not any(internals.varies_when_compiled(scalar) for scalar in scalars):
            return self.op(*arguments)
        pairs = zip(scalars, self._kinds, strict=True)
        traced = [as_tensor(scalar) if kind == "float" else scalar for scalar, kind in pairs]
        return packed(self.ops.traced(list(tensors), *traced, [], 0))

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath
    ) -> list[Tensor]:
        if not is_dynamo_compiling():
            outputs = self.executor.plans(path).run(tensors, scalars, True)
            if outputs is not None:
                return outputs
            self.ops.owner = self
        if any(isinstance(scalar, Tensor) for scalar in scalars):
            return list(self.ops.traced(list(tensors), *scalars, path, 0))
        if path or any(isinstance(scalar, torch.SymInt) for scalar in scalars):
            return list(self.ops.derivative(list(tensors), *scalars, path, 0))
        return listed(self.op(*self.join(tensors, scalars)))

    def _on_default_device(self, scalars: Sequence[Any]) -> list[Tensor]:
        """Inside an op, torch has set aside the mode that holds that device."""
        device = torch.empty(0).device
        if device.type != "cuda" or is_dynamo_compiling() or internals.is_traced():
            return [output.to(device) for output in listed(self.op(*scalars))]
        pairs = zip(scalars, self._kinds, strict=True)
        return self.executor.run((), [float(s) if kind == "float" else int(s) for s, kind in pairs])

    def _record_planned(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Any:
        if self.spec.gradient == "none":
            return None
        call = self._saving(tensors, scalars) or autograd.Call(
            self.rules(scalars), lambda _: packed(self.executor.run(tensors, scalars))
        )
        return self.node.apply(call, *tensors)

    def _saving(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> autograd.Call | None:
        if self.spec.pointwise:
            return None
        saver = self.executor.saver(tensors, scalars, mask_of(t.requires_grad for t in tensors))
        return SavingRules(saver, scalars, self.rules(scalars)).call() if saver else None

    def over_batch(
        self,
        tensors: Sequence[Tensor],
        scalars: Sequence[Any],
        path: DerivativePath,
        dims: Sequence[int | None],
    ) -> list[Tensor]:
        spec = self.executor.derivative(path)
        if spec.own_batch:
            return over_both_batches(self, tensors, scalars, dims)
        if spec.pointwise:
            return self.run(with_leading_batch(spec, tensors, scalars, dims), scalars, path)
        longer = (*path, -mask_of(dim is not None for dim in dims))
        if not any(dims) and all(
            t.dim() > (dim == 0) for t, dim in zip(tensors, dims, strict=True)
        ):
            # A batch that has a plan needs no second look.
            run = self.executor.plans(longer).run
            if (outputs := internals.outside_vmap(run, tensors, scalars, True)) is not None:
                return outputs
        return self.run(with_leading_batch(spec, tensors, scalars, dims), scalars, longer)

    def differentiate(
        self, compute: Any, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath
    ) -> Any:
        spec, recorded = self.spec, autograd.needs_recording(tensors)
        if self._partials and len(path) == 1 and (spec.gradient == "partials" or recorded):
            return packed(self._partials.gradients_by_products(tensors, path[0]))
        if spec.gradient == "none" or not recorded:
            return compute(tensors)
        if not (path or self._partials) and sharding.applies(spec, tensors):
            return packed(
                sharding.on_shards(spec, lambda shards: self.run(shards, scalars, ()), tensors)
            )
        if not path and is_unobserved(tensors) and (call := self._saving(tensors, scalars)):
            return self.node.apply(call, *tensors)
        return autograd.record(self.node, self.rules(scalars, path), compute, tensors)
