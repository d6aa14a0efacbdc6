"""Makes an operator known to torch's dispatcher, at every key that training code reaches.

`name` has the generator's arguments. `name_derivative` takes its tensors as a list, and computes
the pass that `path` names. Its overload `traced` takes floats as 0-d tensors, since torch.compile
compiles again for each value of a float, and may even keep a stale one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._spec.operators import DerivativePath
from .. import torch_internals as internals
from . import sharding
from .autocast import add_autocast
from .definition import define_derivative, define_forward, listed, packed

if TYPE_CHECKING:
    from .registration import Registration

_defined: dict[tuple[str, str], "Ops"] = {}


class Ops:
    """Definitions of one formula share these. Any of them can be the `owner`, which runs them."""

    def __init__(self, owner: "Registration") -> None:
        self.owner, self.namespace, self.spec = owner, owner.namespace, owner.spec
        self.forward = self._define_forward()
        self.derivative = self.traced = self._define_derivative(traced=False)
        if any(scalar.floating for scalar in self.spec.scalars):
            self.traced = self._define_derivative(traced=True)

    @staticmethod
    def of(owner: "Registration") -> "Ops":
        if (name := (owner.namespace, owner.spec.key)) not in _defined:
            _defined[name] = Ops(owner)
        _defined[name].owner = owner
        return _defined[name]

    def _define_forward(self) -> internals.Op:
        definition = define_forward(self.namespace, self.spec)
        op, split, join = definition.op, self.owner.split, self.owner.join

        def vmap(dims: Sequence[int | None], *arguments: Any) -> Any:
            return packed(self.owner.over_batch(*split(arguments), (), dims))

        def differentiate(keyset: Any, *arguments: Any) -> Any:
            tensors, scalars = split(arguments)

            def compute(tensors: Sequence[Tensor]) -> Any:
                return internals.redispatch_below_autograd(op, keyset, join(tensors, scalars))

            return self.owner.differentiate(compute, tensors, scalars, ())

        def autocast(cast: Any, *arguments: Any) -> Any:
            tensors, scalars = split(arguments)
            return op(*join(cast(list(tensors)), scalars))

        definition.implement(
            lambda *arguments: packed(self.owner.executor.run(*split(arguments))),
            lambda *arguments: packed(self.owner.executor.fake(*split(arguments))),
            vmap,
        )
        definition.library.impl(definition.name, differentiate, "Autograd", with_keyset=True)
        add_autocast(definition, self.spec, autocast)
        if self.spec.pointwise or self.spec.own_batch:
            sharding.add_rule(op, self.spec)
        return op

    def _define_derivative(self, traced: bool) -> internals.Op:
        definition = define_derivative(self.namespace, self.spec, traced)
        op = definition.op

        def unpacked(tensors: list[Tensor], *rest: Any) -> tuple[Any, Any, DerivativePath]:
            """Only programs that were exported earlier have `batch_dims`."""
            *scalars, path, batch_dims = rest
            return tensors, scalars, (*path, *[1 - (1 << len(tensors))] * batch_dims)

        def real(*arguments: Any) -> list[Tensor]:
            tensors, scalars, path = unpacked(*arguments)
            numbers = [s.item() if isinstance(s, Tensor) else s for s in scalars]
            return self.owner.executor.run(tensors, numbers, path)

        def fake(*arguments: Any) -> list[Tensor]:
            return self.owner.executor.fake(*unpacked(*arguments))

        def vmap(dims: Sequence[int | None], tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            if any(dim is not None for dim in dims[len(tensors) :]):
                raise RuntimeError(f"{self.spec.name}: a scalar argument cannot be batched")
            return self.owner.over_batch(*unpacked(tensors, *rest), dims[: len(tensors)])

        def legacy_vmap(*arguments: Any) -> list[Tensor]:
            # Its own fallback, a loop, cannot take lists.
            tensors, scalars, path = unpacked(*arguments)
            unwrapped, level = internals.unwrap_legacy_batch(tensors)
            size = next((tensor.shape[0] for tensor in unwrapped if tensor.shape[0] != 1), 1)
            expanded = [tensor.expand(size, *tensor.shape[1:]) for tensor in unwrapped]
            outputs = self.owner.over_batch(expanded, scalars, path, [0] * len(tensors))
            return [internals.wrap_legacy_batch(output, level) for output in outputs]

        def differentiate(keyset: Any, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            def compute(tensors: Sequence[Tensor]) -> Any:
                return packed(
                    internals.redispatch_below_autograd(op, keyset, (list(tensors), *rest))
                )

            return listed(self.owner.differentiate(compute, *unpacked(tensors, *rest)))

        def autocast(cast: Any, tensors: list[Tensor], *rest: Any) -> Any:
            return op(tensors if rest[-2] else cast(tensors), *rest)

        definition.implement(real, fake, vmap)
        definition.library.impl(definition.name, legacy_vmap, "Batched")
        definition.library.impl(definition.name, differentiate, "Autograd", with_keyset=True)
        add_autocast(definition, self.spec, autocast)
        return op
