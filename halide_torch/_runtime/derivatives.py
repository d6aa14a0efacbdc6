"""The rules by which an operator's gradients and tangents are computed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._spec.operators import DerivativePath, bits_of, mask_of
from .validation import describe_results, dtype_of

if TYPE_CHECKING:
    from .registration import Registration


def _spread(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in chosen]


@dataclass(slots=True)
class KernelRules:
    """Each derivative is a further kernel, one step along the path."""

    operator: "Registration"
    scalars: Sequence[float]
    path: DerivativePath = ()
    batch_dims: int = 0

    def needed(self, wanted: Sequence[bool]) -> Sequence[bool]:
        return [True] * len(wanted)

    def vjp(
        self, saved: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        spec = self.operator.executor.derivative(self.path)
        upstream = [g for g, output in zip(upstream, spec.outputs, strict=True) if output.floating]
        if all(gradient is None for gradient in upstream):
            return [None] * len(wanted)
        if any(gradient is None for gradient in upstream):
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
            self._call([*tensors, *zeros, *group], mask, of_upstream) for mask, group in groups
        ]
        totals = [functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]
        return _spread(totals, [output.floating for output in spec.outputs])

    def _call(self, tensors: list[Tensor], *steps: int) -> list[Tensor]:
        path = [*self.path, *steps]
        if len(path) == 1 and self.operator.spec.strided and not is_dynamo_compiling():
            gradients = self.operator.fast_paths.gradients(tensors, self.scalars, steps[0])
            if gradients is not None:
                return gradients
        if self.operator.executor.source.fuses_gradients or len(path) == 1 or len(steps) == 2:
            return list(self.operator.derivative_op(tensors, *self.scalars, path, self.batch_dims))
        return self._call_per_gradient(tensors, steps[0])

    def _call_per_gradient(self, tensors: list[Tensor], mask: int) -> list[Tensor]:
        """Prebuilt kernels differentiate one gradient at a time, so sum over those."""
        *earlier, last = self.path
        bits = bits_of(last)
        inputs, upstream = tensors[: -len(bits)], tensors[-len(bits) :]
        parts = [
            self.operator.derivative_op(
                [*inputs, gradient], *self.scalars, [*earlier, bit, mask], self.batch_dims
            )
            for bit, gradient in zip(bits, upstream, strict=True)
        ]
        return [functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]

    def _zero_outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One for each floating output, taking no memory."""
        spec = self.operator.executor.derivative(self.path)
        results = describe_results(spec, tensors, self.batch_dims)
        return [
            torch.zeros((), dtype=dtype_of(output, results.dtype), device=results.device).expand(
                shape
            )
            for output, shape in zip(spec.outputs, results.shapes, strict=True)
            if output.floating
        ]


class PartialRules:
    """For a sum of products. Every derivative is made of add and mul, so there is no last order."""

    add: Any  # Set once those two are registered.
    mul: Any

    def __init__(self, operator: "Registration") -> None:
        self.operator = operator
        self.spec = spec = operator.executor.spec
        names = [tensor.name for tensor in spec.tensors]
        self.factors = [names.index(name) if name else None for name in spec.partials or ()]
        self.needed = functools.cache(self._needed)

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
