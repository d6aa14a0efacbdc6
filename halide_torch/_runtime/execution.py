"""Computes an operator or one of its derivatives, below autograd and every transform."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .._spec.operators import DerivativePath, KernelId, OperatorSpec, bits_of, mask_of, masked
from .kernels import Kernel, KernelSource, cpu_variant
from .launch import check_storage, launch
from .layout import span
from .plans import Plan, layouts_of
from .validation import Results, describe_results, dtype_name, empty_outputs

_MOST_PLANS = 256


def _kernel_dtype(spec: OperatorSpec, results: Results) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, spec.kernel_dtype(dtype_name(results.dtype)))
    return dtype


def _check_scalars(spec: OperatorSpec, scalars: Sequence[float]) -> None:
    for argument, scalar in zip(spec.scalars, scalars, strict=True):
        if argument.python_type == "int":
            limits = torch.iinfo(getattr(torch, argument.dtype or ""))
            if not limits.min <= scalar <= limits.max:
                raise ValueError(
                    f"{spec.name}: expected '{argument.name}' to fit {argument.dtype}, got {scalar}"
                )


def _empty_dimensions(spec: OperatorSpec, tensors: Sequence[Tensor]) -> dict[str, int]:
    """An upstream gradient's may be an expression, such as N - 2."""
    pairs = [] if spec.pointwise else zip(spec.tensors, tensors, strict=True)
    return {
        dimension: 0
        for argument, tensor in pairs
        for dimension, size in zip(
            reversed(argument.dims or ()), reversed(tensor.shape), strict=False
        )
        if not size
    }


class Executor:
    def __init__(self, spec: OperatorSpec, source: KernelSource) -> None:
        self.spec = spec
        self.source = source
        self.derivative = functools.cache(spec.derivative)
        self._plans: dict[Hashable, Plan] = {}
        self._watchers: dict[DerivativePath, Callable[[KernelId, Kernel], None]] = {}

    def watch(self, path: DerivativePath, watcher: Callable[[KernelId, Kernel], None]) -> None:
        """The watcher is shown each kernel that runs for this path."""
        self._watchers[path] = watcher

    def forget_plans(self) -> None:
        self._plans.clear()

    def fake(
        self, tensors: Sequence[Tensor], path: DerivativePath = (), batch_dims: int = 0
    ) -> list[Tensor]:
        spec = self.derivative(path)
        results = describe_results(spec, tensors, batch_dims)
        return empty_outputs(spec, tensors, results, results.dtype)

    def run(
        self,
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
        path: DerivativePath = (),
        batch_dims: int = 0,
    ) -> list[Tensor]:
        spec = self.derivative(path)
        layouts = None if spec.pointwise or batch_dims else layouts_of(tensors)
        if plan := self._plans.get((path, layouts)):
            _check_scalars(spec, scalars)
            if outputs := plan.run(tensors, scalars):
                return outputs

        results = describe_results(spec, tensors, batch_dims)
        dtype = _kernel_dtype(spec, results)
        outputs = empty_outputs(spec, tensors, results, dtype)
        kernels = self.run_into(outputs, results, tensors, scalars, path)
        pairs = zip(outputs, spec.outputs, strict=True)
        outputs = [out if argument.dtype else out.to(results.dtype) for out, argument in pairs]
        if layouts and kernels and Plan.suits(spec, kernels, dtype, tensors, outputs):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[path, layouts] = Plan(spec, kernels, tensors, outputs)
        return outputs

    def run_into(
        self,
        outputs: Sequence[Tensor],
        results: Results,
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
        path: DerivativePath = (),
    ) -> list[Kernel]:
        """Returns the kernels that ran."""
        spec = self.derivative(path)
        for argument, tensor in zip(spec.tensors, tensors, strict=True):
            check_storage(spec.name, argument.name, tensor, span(tensor))
        _check_scalars(spec, scalars)
        if not any(output.numel() for output in outputs):
            return []
        if path and not any(t.numel() for t in tensors[len(self.derivative(path[:-1]).tensors) :]):
            for output in outputs:  # Nothing flows back from an empty result.
                output.zero_()
            return []
        fused = self.source.fuses_gradients or self.source.has(
            *self._wanted(results, tensors, path)
        )
        fused = fused and all(output.numel() for output in outputs)
        if len(outputs) > 1 and path and not fused:
            return [
                kernel
                for bit, output in zip(bits_of(path[-1]), outputs, strict=True)
                for kernel in self.run_into([output], results, tensors, scalars, (*path[:-1], bit))
            ]
        return [self._launch(outputs, results, tensors, scalars, path)]

    def _wanted(
        self, results: Results, tensors: Sequence[Tensor], path: DerivativePath
    ) -> tuple[KernelId, dict[str, int]]:
        spec = self.derivative(path)
        target = "cuda" if results.device.type == "cuda" else cpu_variant()
        wanted = KernelId(self.spec.key, path, dtype_name(_kernel_dtype(spec, results)), target)
        return wanted, results.sizes | _empty_dimensions(spec, tensors)

    def _launch(
        self,
        outputs: Sequence[Tensor],
        results: Results,
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
        path: DerivativePath,
    ) -> Kernel:
        dtype = _kernel_dtype(self.derivative(path), results)
        wanted, sizes = self._wanted(results, tensors, path)
        kernel = self.source.find(wanted, sizes)
        if watcher := self._watchers.get(path):
            watcher(wanted, kernel)
        if kernel.traits.all_gradients:
            primal = self.spec.tensors
            every = [a for a in primal if a.floating]
            given = dict(zip(masked(primal, path[0]), outputs, strict=True))
            path = (mask_of(argument.floating for argument in primal),)
            batch_dims = 0 if self.spec.pointwise else tensors[0].dim() - len(primal[0].dims or ())
            whole = describe_results(self.derivative(path), tensors, batch_dims)
            spare = empty_outputs(self.derivative(path), tensors, whole, dtype)
            outputs = [given.get(a, unused) for a, unused in zip(every, spare, strict=True)]
        launch(self.derivative(path), kernel, dtype, tensors, scalars, outputs)
        return kernel
