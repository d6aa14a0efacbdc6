"""Makes an operator known to torch's dispatcher, at every key that training code reaches.

`name` has the generator's arguments. `name_derivative` takes its tensors as a list, and computes
the pass that `path` names. Its overload `traced` takes floats as 0-d tensors, since torch.compile
compiles again for each value of a float, and may even keep a stale one.
"""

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
from .autocast import add_autocast
from .batching import over_both_batches, with_leading_batch
from .definition import OpDefinition, define_forward, packed
from .derivatives import BatchedRules, KernelRules, PartialRules, Passes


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
        self.op = self._define_op()
        self.derivative_op = self._define_derivative_op("", "float")
        self._traced_op = self.derivative_op
        if "float" in self._kinds:
            self._traced_op = self._define_derivative_op(".traced", "Tensor")
        self._plans = self.executor.plans(())
        # Takes the op's arguments, and returns its results if the call has a plan; or else None.
        self.shortcut = self._plans.shortcut(self._record_planned)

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
            return self.op(*arguments) if result is None else result
        tensors, scalars = self.split(arguments)
        if not any(internals.varies_when_compiled(scalar) for scalar in scalars):
            return self.op(*arguments)
        pairs = zip(scalars, self._kinds, strict=True)
        traced = [as_tensor(scalar) if kind == "float" else scalar for scalar, kind in pairs]
        return packed(self._traced_op(list(tensors), *traced, [], 0))

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath
    ) -> list[Tensor]:
        if not is_dynamo_compiling():
            outputs = self.executor.plans(path).run(tensors, scalars, True)
            if outputs is not None:
                return outputs
        if any(isinstance(scalar, Tensor) for scalar in scalars):
            return list(self._traced_op(list(tensors), *scalars, path, 0))
        if path or any(isinstance(scalar, torch.SymInt) for scalar in scalars):
            return list(self.derivative_op(list(tensors), *scalars, path, 0))
        return _listed(self.op(*self.join(tensors, scalars)))

    def _on_default_device(self, scalars: Sequence[Any]) -> list[Tensor]:
        """Inside an op, torch has set aside the mode that holds that device."""
        device = torch.empty(0).device
        if device.type != "cuda" or is_dynamo_compiling() or internals.is_traced():
            return [output.to(device) for output in _listed(self.op(*scalars))]
        pairs = zip(scalars, self._kinds, strict=True)
        return self.executor.run((), [float(s) if kind == "float" else int(s) for s, kind in pairs])

    def _record_planned(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Any:
        if self.spec.gradient == "none":
            return None
        call = autograd.Call(
            self.rules(scalars), lambda _: packed(self.executor.run(tensors, scalars))
        )
        return self.node.apply(call, *tensors)

    def _define_op(self) -> internals.Op:
        definition = define_forward(self.namespace, self.spec)
        op, executor = definition.op, self.executor

        def vmap(dims: Sequence[int | None], *arguments: Any) -> Any:
            return packed(self._over_batch(*self.split(arguments), (), dims))

        def differentiate(keyset: Any, *arguments: Any) -> Any:
            tensors, scalars = self.split(arguments)

            def compute(tensors: Sequence[Tensor]) -> Any:
                return internals.redispatch_below_autograd(op, keyset, self.join(tensors, scalars))

            return self._differentiate(compute, tensors, scalars, ())

        def autocast(cast: Any, *arguments: Any) -> Any:
            tensors, scalars = self.split(arguments)
            return op(*self.join(cast(list(tensors)), scalars))

        definition.implement(
            lambda *arguments: packed(executor.run(*self.split(arguments))),
            lambda *arguments: packed(executor.fake(*self.split(arguments))),
            vmap,
        )
        definition.library.impl(definition.name, differentiate, "Autograd", with_keyset=True)
        add_autocast(definition, self.spec, autocast)
        if self.spec.pointwise or self.spec.own_batch:
            sharding.add_rule(op, self.spec)
        return op

    def _define_derivative_op(self, overload: str, real_type: str) -> internals.Op:
        types = [{"float": real_type, "int": "SymInt"}.get(kind, kind) for kind in self._kinds]
        scalars = [f"{type_} scalar{i}" for i, type_ in enumerate(types)]
        parameters = ", ".join(["Tensor[] tensors", *scalars, "int[] path", "int batch_dims"])
        name = f"{self.spec.key}_derivative{overload}"
        definition = OpDefinition(self.namespace, name, f"({parameters}) -> Tensor[]")
        op, executor = definition.op, self.executor

        def unpacked(tensors: list[Tensor], *rest: Any) -> tuple[Any, Any, DerivativePath]:
            """Only programs that were exported earlier have `batch_dims`."""
            *scalars, path, batch_dims = rest
            return tensors, scalars, (*path, *[1 - (1 << len(tensors))] * batch_dims)

        def real(*arguments: Any) -> list[Tensor]:
            tensors, scalars, path = unpacked(*arguments)
            return executor.run(
                tensors, [s.item() if isinstance(s, Tensor) else s for s in scalars], path
            )

        def vmap(dims: Sequence[int | None], tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            if any(dim is not None for dim in dims[len(tensors) :]):
                raise RuntimeError(f"{self.spec.name}: a scalar argument cannot be batched")
            return self._over_batch(*unpacked(tensors, *rest), dims[: len(tensors)])

        def legacy_vmap(*arguments: Any) -> list[Tensor]:
            # Its own fallback, a loop, cannot take lists.
            tensors, scalars, path = unpacked(*arguments)
            unwrapped, level = internals.unwrap_legacy_batch(tensors)
            size = next((tensor.shape[0] for tensor in unwrapped if tensor.shape[0] != 1), 1)
            expanded = [tensor.expand(size, *tensor.shape[1:]) for tensor in unwrapped]
            outputs = self._over_batch(expanded, scalars, path, [0] * len(tensors))
            return [internals.wrap_legacy_batch(output, level) for output in outputs]

        def differentiate(keyset: Any, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            def compute(tensors: Sequence[Tensor]) -> Any:
                return packed(
                    internals.redispatch_below_autograd(op, keyset, (list(tensors), *rest))
                )

            return _listed(self._differentiate(compute, *unpacked(tensors, *rest)))

        def autocast(cast: Any, tensors: list[Tensor], *rest: Any) -> Any:
            return op(tensors if rest[-2] else cast(tensors), *rest)

        definition.implement(real, lambda *arguments: executor.fake(*unpacked(*arguments)), vmap)
        definition.library.impl(name, legacy_vmap, "Batched")
        definition.library.impl(name, differentiate, "Autograd", with_keyset=True)
        add_autocast(definition, self.spec, autocast)
        return op

    def _over_batch(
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

    def _differentiate(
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
        return autograd.record(self.node, self.rules(scalars, path), compute, tensors)


def _listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]
