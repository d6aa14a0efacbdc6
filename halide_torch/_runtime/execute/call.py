"""Makes the plan for a call of a new geometry: which kernels run, and on what."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from ... import _C
from ..._spec.operators import (
    TOO_NARROW,
    Arrangement,
    DerivativePath,
    KernelId,
    Layout,
    OperatorSpec,
    batch_symbol,
    bits_of,
    last_derivative,
    mask_of,
    order_of,
    unless_usual,
    with_gradients,
)
from ..._spec.sizes import SHORT, Measures
from .batches import flattened
from .kernels import Kernel, KernelSource, cpu_variant
from .launch import Launch, RejectedSizes, Step, is_packed
from .messages import with_axis_named
from .validation import (
    Results,
    check_scalars,
    check_storage,
    describe_results,
    dtype_name,
    empty_outputs,
)

Function: TypeAlias = Callable[[Sequence[Tensor], Sequence[float]], list[Tensor]]
Planned: TypeAlias = "tuple[_C.Plan | Function, list[Tensor]]"  # With this call's results.

META = torch.device("meta")
_SHORT_ROW = 16


class Runner(Protocol):
    spec: OperatorSpec
    source: KernelSource

    @property
    def derivative(self) -> Callable[[DerivativePath], OperatorSpec]: ...

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], path: DerivativePath
    ) -> list[Tensor]: ...


class Call:
    """One that has no plan yet."""

    def __init__(
        self,
        executor: Runner,
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
        path: DerivativePath,
    ) -> None:
        self._executor, self.tensors, self.scalars = executor, tensors, scalars
        self._given = given = executor.derivative(path)
        self.results: Results = describe_results(given, tensors, scalars)
        for argument, tensor in zip(given.tensors, tensors, strict=True):
            check_storage(given.name, argument.name, tensor)
        check_scalars(given, scalars)
        self._asked, self._may_branch = path, True
        self.path = path or given.own_batch  # That of its kernels.
        self.batch = self.results.batch if self.path != path else None
        self.spec = spec = executor.derivative(self.path)
        self.dtype = self.results.dtype
        self.sizes = dict(self.results.sizes)
        if self.batch is not None:
            self.sizes[batch_symbol(self.path)] = torch.Size(self.batch).numel()
        # An upstream gradient's dimension may be an expression, such as N - 2.
        for argument, tensor in [] if spec.pointwise else zip(given.tensors, tensors, strict=True):
            pairs = zip(reversed(argument.dims or ()), reversed(tensor.shape), strict=False)
            self.sizes |= {dimension: 0 for dimension, size in pairs if not size}
        for name in spec.shape_ints:
            if self.sizes[name] <= SHORT:  # It can be a constant instead.
                del self.sizes[name]
        named = zip(spec.scalars, scalars, strict=True)
        self.measures = Measures(self.sizes, {a.name: int(v) for a, v in named if not a.floating})
        self.fixed = set(spec.shape_ints)  # The scalars whose values its plan depends on.
        computed = spec.kernel_dtype(dtype_name(self.dtype))
        if computed != dtype_name(self.dtype) and not executor.source.takes_halves(
            self.wanted(self.path), self.measures
        ):
            self.dtype = getattr(torch, computed)

    def wanted(self, path: DerivativePath) -> KernelId:
        target = "cuda" if self.results.device.type == "cuda" else cpu_variant()
        return KernelId(self.spec.key, path, dtype_name(self.dtype), target)

    def finals(self) -> list[Tensor]:
        """Its results, on the meta device."""
        return empty_outputs(self._given, self.tensors, self.results, self.results.dtype, META)

    def nothing_flows_back(self) -> bool:
        if not order_of(self.path):
            return False
        known = len(self._executor.derivative(self.path[: last_derivative(self.path)]).tensors)
        return not any(tensor.numel() for tensor in self.tensors[known:])

    def kernel(self, path: DerivativePath, layout: Layout) -> Kernel:
        kernel = self._executor.source.find(self.wanted(path), self.measures, layout)
        self.fixed.update(kernel.fixed)
        return kernel

    def _steps(self, outputs: Sequence[Tensor]) -> tuple[list[Step], list[Tensor], list[int]]:
        """The kernels, all that they write, and which of that was asked for."""
        path, every = self.path, list(range(len(outputs)))
        if not order_of(path):
            return [Step(self.kernel(path, self.layout(outputs)), every)], list(outputs), every
        mask = path[last_derivative(path)]
        masks = self._executor.source.masks(self.wanted(path), self.measures)
        if not all(map(Tensor.numel, outputs)) and sum(masks) == mask:
            masks = [bit for bit, o in zip(bits_of(mask), outputs, strict=True) if o.numel()]
        layout = self.layout(outputs) if masks == [mask] else ()
        kernels = [self.kernel(with_gradients(path, each), layout) for each in masks]
        if tied := [kernel for kernel in kernels if kernel.traits.all_gradients]:
            kernels, masks = tied[:1], [mask_of(a.floating for a in self._executor.spec.tensors)]
        if (written := sum(masks) | mask) != mask:  # The others are computed and dropped.
            spec = self._executor.derivative(with_gradients(path, written))
            results = describe_results(spec, self.tensors, self.scalars)
            outputs = empty_outputs(spec, self.tensors, results, self.dtype, META)

        def places(chosen: int) -> list[int]:
            return [bits_of(written).index(bit) for bit in bits_of(chosen)]

        return list(map(Step, kernels, map(places, masks))), list(outputs), places(mask)

    def layout(self, outputs: Sequence[Tensor]) -> Layout:
        if self.spec.pointwise:
            return ()
        # Their geometry alone is wanted, and flattening a batch may take a copy.
        given = (
            torch.empty_strided(t.shape, t.stride(), device=META) for t in (*self.tensors, *outputs)
        )
        layout = tuple(
            _arrangement(_viewed(self._given, self.batch, i, tensor))
            for i, tensor in enumerate(given)
        )
        return unless_usual(layout, len(self.tensors))

    def launch(self, steps: Sequence[Step], outputs: Sequence[Tensor]) -> Launch:
        device, view = self.results.device, functools.partial(_viewed, self._given, self.batch)
        return Launch(self.spec, steps, self.dtype, device, self.tensors, outputs, view)

    def planned(self, finals: Sequence[Tensor]) -> Planned:
        outputs = empty_outputs(self._given, self.tensors, self.results, self.dtype, META)
        if self.batch is not None and len(self.batch) != 1:  # So that they can be flattened.
            outputs = _contiguous(outputs)
        steps, outputs, kept = self._steps(outputs)
        if any(step.kernel.traits.atomic for step in steps) and self._may_branch:
            return self._in_either_mode(finals)
        if not self.spec.pointwise and not steps[0].kernel.layout:
            outputs = _contiguous(outputs)
        try:
            return self._run(steps, outputs, kept, finals)
        except RejectedSizes as error:
            rejection = error
        if fallback := steps[0].kernel.fallback:
            with contextlib.suppress(RejectedSizes):
                return self._run([steps[0]._replace(kernel=fallback)], outputs, kept, finals)
        # Halide checks its bounds first, so one that has overflowed can be what it reports.
        narrow = TOO_NARROW in str(rejection) or any(s.kernel.traits.narrow for s in steps)
        if self.measures.wide or not (narrow or fallback):
            message = with_axis_named(str(rejection), self.spec, steps[0].kernel.layout)
            raise RejectedSizes(message) from None
        self.measures = self.measures._replace(wide=True)
        try:
            return self.planned(finals)
        except NotImplementedError as missing:  # A package that cannot compile.
            raise RuntimeError(f"{rejection}; {missing}") from None

    def _run(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Tensor],
        kept: Sequence[int],
        finals: Sequence[Tensor],
    ) -> Planned:
        if len(steps) > 1 and any(step.kernel.tables for step in steps):
            return self._one_by_one()
        launch = self.launch(steps, outputs)
        prepared, launch.prepared = launch.prepared, []

        def finish(written: Sequence[Tensor]) -> list[Tensor]:
            return [as_final(written[i], final) for i, final in zip(kept, finals, strict=True)]

        def converting(tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
            return finish(launch.native.launch(launch.prepare(tensors), scalars, ()))

        written = launch.native.launch(prepared, self.scalars, ())
        results = finish(written)
        direct = launch.takes_them_as_they_are and list(map(id, results)) == list(map(id, written))
        return launch.native if direct else converting, results

    def _in_either_mode(self, finals: Sequence[Tensor]) -> Planned:
        """Torch's deterministic mode takes another kernel, and can change between calls."""
        executor, path, wide = self._executor, self._asked, self.measures.wide
        plans: dict[bool, _C.Plan | Function] = {}

        def either(tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
            if plan := plans.get(mode := torch.are_deterministic_algorithms_enabled()):
                return (
                    plan.launch(tensors, scalars, ())
                    if isinstance(plan, _C.Plan)
                    else plan(tensors, scalars)
                )
            call = Call(executor, tensors, scalars, path)
            call._may_branch, usual = False, call.measures._replace(wide=wide)
            try:
                call.measures = usual._replace(deterministic=mode)
                plans[mode], results = call.planned(finals)
            except NotImplementedError:  # A package that cannot compile. Its kernel says so.
                call.measures = usual
                plans[mode], results = call.planned(finals)
            return results

        return either, either(self.tensors, self.scalars)

    def _one_by_one(self) -> Planned:
        """Each gradient's kernel has tables of its own."""
        executor, path = self._executor, self.path
        paths = [with_gradients(path, bit) for bit in bits_of(path[last_derivative(path)])]

        def each(tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
            return [executor.run(tensors, scalars, path)[0] for path in paths]

        return each, each(self.tensors, self.scalars)


def _viewed(
    spec: OperatorSpec, batch: Sequence[int] | None, position: int, tensor: Tensor
) -> Tensor:
    if batch is None:  # A derivative's is flat already.
        return tensor
    return flattened(tensor, (*spec.tensors, *spec.outputs)[position], batch)


def _arrangement(tensor: Tensor) -> Arrangement:
    """By its strides, if some other dimension than the last is dense."""
    order = tuple(range(tensor.dim()))
    long = [dim for dim in order if tensor.shape[dim] > 1]
    if long and tensor.stride(long[-1]) > 1 and any(tensor.stride(dim) == 1 for dim in long):
        strides = {dim: tensor.stride(dim) for dim in long if tensor.stride(dim)}
        order = tuple(sorted(order, key=lambda dim: -strides.get(dim, 2**63)))
    moved = tensor.permute(order)
    return Arrangement(order, is_packed(moved) and 1 < moved.shape[-1] <= _SHORT_ROW)


def _contiguous(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_like(output, memory_format=torch.contiguous_format) for output in outputs]


def as_final(tensor: Tensor, final: Tensor) -> Tensor:
    """In the dtype and layout that fake tensors promise."""
    pairs = zip(tensor.stride(), final.stride(), tensor.shape, strict=True)
    if tensor.dtype == final.dtype and all(a == b or size < 2 for a, b, size in pairs):
        return tensor
    return torch.empty_like(final, device=tensor.device).copy_(tensor)
