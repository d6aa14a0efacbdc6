"""The rules by which an operator's gradients and tangents are computed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._spec.operators import (
    DerivativePath,
    bits_of,
    last_derivative,
    mask_of,
    order_of,
    with_gradients,
)
from ..execute.batches import flattened, unflattened
from ..execute.execution import Executor
from ..execute.validation import batch_of, describe_results, dtype_of


class Passes(Protocol):
    executor: Executor

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath
    ) -> list[Tensor]:
        """Any pass, such that it can be differentiated and transformed in turn."""


def _spread(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in chosen]


@dataclass(slots=True)
class KernelRules:
    """Each derivative is a further kernel, one step along the path."""

    operator: Passes
    scalars: Sequence[Any]
    path: DerivativePath = ()

    def needed(self, wanted: Sequence[bool]) -> Sequence[bool] | None:
        return None

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        if len(upstream) > 1:
            outputs = self.operator.executor.derivative(self.path).outputs
            upstream = [g for g, output in zip(upstream, outputs, strict=True) if output.floating]
        missing = [gradient is None for gradient in upstream]
        if all(missing):
            return [None] * len(wanted)
        if any(missing):
            zeros = self._zero_outputs(saved)
            upstream = [z if g is None else g for g, z in zip(upstream, zeros, strict=True)]
        return _spread(self._call([*saved, *upstream], mask_of(wanted)), wanted)

    def jvp(self, tensors: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        """The vjp is linear in the upstream gradient, and its own vjp is the jvp."""
        spec = self.operator.executor.derivative(self.path)
        zeros = self._zero_outputs(tensors)
        of_upstream = mask_of([False] * len(tensors) + [True] * len(zeros))
        given = [(1 << i, tangent) for i, tangent in enumerate(tangents) if tangent is not None]
        if self.operator.executor.source.fuses_gradients:
            groups = [(sum(bit for bit, _ in given), [tangent for _, tangent in given])]
        else:
            groups = [(bit, [tangent]) for bit, tangent in given]
        parts = [
            self.operator.run(
                [*tensors, *zeros, *group], self.scalars, (*self.path, mask, of_upstream)
            )
            for mask, group in groups
        ]
        totals = [functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]
        return _spread(totals, [output.floating for output in spec.outputs])

    def _call(self, tensors: list[Tensor], mask: int) -> list[Tensor]:
        path, run = self.path, self.operator.run
        if not path or self.operator.executor.source.fuses_gradients or not order_of(path):
            return run(tensors, self.scalars, (*path, mask))
        # Prebuilt kernels differentiate one gradient at a time, so sum over those.
        bits = bits_of(path[last_derivative(path)])
        inputs, upstream = tensors[: -len(bits)], tensors[-len(bits) :]
        parts = [
            run([*inputs, gradient], self.scalars, (*with_gradients(path, bit), mask))
            for bit, gradient in zip(bits, upstream, strict=True)
        ]
        return [functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]

    def _zero_outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One for each floating output, taking no memory."""
        spec = self.operator.executor.derivative(self.path)
        results = describe_results(spec, tensors, self.scalars)
        return [
            torch.zeros((), dtype=dtype_of(output, results.dtype), device=results.device).expand(
                shape
            )
            for output, shape in zip(spec.outputs, results.shapes, strict=True)
            if output.floating
        ]


class BatchedRules:
    """For `...` dimensions, which the kernels take as one. Autograd sums what was broadcast."""

    def __init__(self, operator: Passes, scalars: Sequence[Any]) -> None:
        self._spec = operator.executor.spec
        self._flat = KernelRules(operator, scalars, self._spec.own_batch)

    def needed(self, wanted: Sequence[bool]) -> Sequence[bool] | None:
        return None

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        spec, batch = self._spec, batch_of(self._spec, saved)
        saved, upstream = (
            _each(flattened, saved, spec.tensors, batch),
            _each(flattened, upstream, spec.outputs, batch),
        )
        return _each(unflattened, self._flat.vjp(saved, upstream, wanted), spec.tensors, batch)

    def jvp(self, tensors: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        spec, batch = self._spec, batch_of(self._spec, tensors)
        flat = (_each(flattened, each, spec.tensors, batch) for each in (tensors, tangents))
        return _each(unflattened, self._flat.jvp(*flat), spec.outputs, batch)


def _each(change: Any, tensors: Sequence[Any], arguments: Sequence[Any], batch: Any) -> list[Any]:
    pairs = zip(tensors, arguments, strict=True)
    return [None if t is None else change(t, argument, batch) for t, argument in pairs]


class PartialRules:
    """For a sum of products. Every derivative is made of add and mul, so there is no last order."""

    def __init__(self, operator: Passes, siblings: Mapping[str, Passes]) -> None:
        self.operator, self._siblings = operator, siblings
        self.spec = spec = operator.executor.spec
        names = [tensor.name for tensor in spec.tensors]
        self.factors = [names.index(name) if name else None for name in spec.partials or ()]
        self.needed = functools.cache(self._needed)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._siblings["add"].run([a, b], (), ())[0]

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self._siblings["mul"].run([a, b], (), ())[0]

    def _needed(self, wanted: Sequence[bool]) -> Sequence[bool]:
        used = {factor for factor, flag in zip(self.factors, wanted, strict=True) if flag}
        return [index in used for index in range(len(wanted))]

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        (gradient,) = upstream
        if gradient is None:
            return [None] * len(wanted)
        if self.spec.gradient == "partials":
            return self.products(saved, gradient, wanted)
        # The gradient stands in for tensors that were not saved, which the kernels do not read.
        tensors = [gradient if tensor is None else tensor for tensor in saved]
        return KernelRules(self.operator, ()).vjp(tensors, upstream, wanted)

    def products(
        self, tensors: Sequence[Any], gradient: Tensor, wanted: Sequence[bool]
    ) -> list[Any]:
        return [
            None
            if not flag
            else gradient
            if factor is None
            else self.mul(gradient, tensors[factor])
            for factor, flag in zip(self.factors, wanted, strict=True)
        ]

    def jvp(self, tensors: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        terms = [
            tangent if factor is None else self.mul(tangent, tensors[factor])
            for factor, tangent in zip(self.factors, tangents, strict=True)
            if tangent is not None
        ]
        results = describe_results(self.spec, tensors)
        total = functools.reduce(self.add, terms)
        # An input's own tangent must not become the output's, or writing to one would change both.
        borrowed = any(total is tangent for tangent in tangents)
        return [total.expand(results.shapes[0]).to(results.device, results.dtype, copy=borrowed)]

    def gradients_by_products(self, tensors: Sequence[Tensor], mask: int) -> list[Tensor]:
        """What the gradient kernels compute, in a form that can be differentiated again."""
        *inputs, gradient = tensors
        spec = self.operator.executor.derivative((mask,))
        results = describe_results(spec, tensors)
        wanted = [bool(mask >> index & 1) for index in range(len(inputs))]
        parts = [part for part in self.products(inputs, gradient, wanted) if part is not None]
        return [
            part.expand(results.shapes[0]).to(results.dtype, copy=part is gradient)
            for part in parts
        ]
