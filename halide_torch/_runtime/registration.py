"""Makes an operator known to torch's dispatcher, at every key that training code reaches.

Each operator is two ops. `name` has the generator's arguments. `name_derivative` takes its tensors
as a list, and computes the derivative that `path` names over `batch_dims` leading dimensions.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._spec.operators import OperatorSpec
from . import autograd, sharding
from . import torch_internals as internals
from .batching import with_leading_batch
from .definition import OpDefinition, define_forward, packed
from .derivatives import KernelRules, PartialRules
from .execution import Executor
from .fast_path import FastPaths
from .kernels import KernelSource


class Registration:
    def __init__(self, namespace: str, spec: OperatorSpec, source: KernelSource) -> None:
        self.namespace, self.spec = namespace, spec
        self.executor = Executor(spec, source)
        self.node = autograd.node_type("".join(part.title() for part in spec.name.split("_")))
        self._partials = PartialRules(self) if spec.partials else None
        self._is_tensor = [argument.dims is not None for argument in spec.inputs]
        self._only_tensors = all(self._is_tensor)
        self.op = self._define_op()
        self.derivative_op = self._define_derivative_op()
        self.fast_paths = FastPaths(self)
        self.shortcut = self.fast_paths.forward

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

    def rules(self, scalars: Sequence[float]) -> autograd.Rules:
        return self._partials or KernelRules(self, scalars)

    def call(self, *arguments: Any) -> Any:
        """As `self.op`, but faster where there is a fast path."""
        if not is_dynamo_compiling() and (result := self.shortcut(*arguments)) is not None:
            return result
        return self.op(*arguments)

    def _define_op(self) -> internals.Op:
        spec = self.spec
        definition = define_forward(self.namespace, spec)
        op = definition.op

        def real(*arguments: Any) -> Any:
            return packed(self.executor.run(*self.split(arguments)))

        def fake(*arguments: Any) -> Any:
            return packed(self.executor.fake(self.split(arguments)[0]))

        def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
            tensors, scalars = self.split(arguments)
            batched = with_leading_batch(spec, tensors, self.split(in_dims)[0], info.batch_size, 0)
            if spec.pointwise:
                outputs = op(*self.join(batched, scalars))
            else:
                outputs = packed(self.derivative_op(batched, *scalars, [], 1))
            return outputs, packed([0] * len(spec.outputs))

        def differentiate(keyset: Any, *arguments: Any) -> Any:
            tensors, scalars = self.split(arguments)

            def compute(tensors: Sequence[Tensor]) -> Any:
                return internals.redispatch_below_autograd(op, keyset, self.join(tensors, scalars))

            return self._record(self.rules(scalars), compute, tensors)

        definition.implement(real, fake, vmap)
        definition.library.impl(definition.name, differentiate, "Autograd", with_keyset=True)
        if spec.pointwise:
            sharding.add_rule(op, spec)
        return op

    def _define_derivative_op(self) -> internals.Op:
        scalars = [f"{scalar.python_type} scalar{i}" for i, scalar in enumerate(self.spec.scalars)]
        parameters = ", ".join(["Tensor[] tensors", *scalars, "int[] path", "int batch_dims"])
        name = f"{self.spec.key}_derivative"
        definition = OpDefinition(self.namespace, name, f"({parameters}) -> Tensor[]")
        op, executor = definition.op, self.executor

        def real(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            *scalars, path, batch_dims = rest
            return executor.run(tensors, scalars, tuple(path), batch_dims)

        def fake(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            return executor.fake(tensors, tuple(rest[-2]), rest[-1])

        def over_batch(
            tensors: list[Tensor], dims: Sequence[int | None], size: int, *rest: Any
        ) -> Any:
            *scalars, path, batch_dims = rest
            spec = executor.derivative(tuple(path))
            batched = with_leading_batch(spec, tensors, dims, size, batch_dims)
            return op(batched, *scalars, path, batch_dims + (not spec.pointwise))

        def vmap(info: Any, in_dims: Sequence[Any], tensors: list[Tensor], *rest: Any) -> Any:
            outputs = over_batch(tensors, in_dims[0], info.batch_size, *rest)
            return outputs, [0] * len(outputs)

        def legacy_vmap(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            # Its own fallback, a loop, cannot take lists.
            unwrapped, level = internals.unwrap_legacy_batch(tensors)
            size = next((tensor.shape[0] for tensor in unwrapped if tensor.shape[0] != 1), 1)
            expanded = [tensor.expand(size, *tensor.shape[1:]) for tensor in unwrapped]
            outputs = over_batch(expanded, [0] * len(tensors), size, *rest)
            return [internals.wrap_legacy_batch(output, level) for output in outputs]

        def differentiate(keyset: Any, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            *scalars, path, batch_dims = rest
            if self._partials and not path:
                return [self.op(*self.join(tensors, scalars))]
            has_kernels = self.spec.gradient != "partials"
            if (
                self._partials
                and len(path) == 1
                and (not has_kernels or autograd.needs_recording(tensors))
            ):
                return self._partials.gradients_by_products(tensors, path[0])

            def compute(tensors: Sequence[Tensor]) -> Any:
                outputs = internals.redispatch_below_autograd(op, keyset, (list(tensors), *rest))
                return packed(outputs)

            outputs = self._record(
                KernelRules(self, scalars, tuple(path), batch_dims), compute, tensors
            )
            return list(outputs) if isinstance(outputs, tuple) else [outputs]

        definition.implement(real, fake, vmap)
        definition.library.impl(name, legacy_vmap, "Batched")
        definition.library.impl(name, differentiate, "Autograd", with_keyset=True)
        return op

    def _record(self, rules: autograd.Rules, compute: Any, tensors: Sequence[Tensor]) -> Any:
        if self.spec.gradient != "none" and autograd.needs_recording(tensors):
            return autograd.record(self.node, rules, compute, tensors)
        return compute(tensors)
