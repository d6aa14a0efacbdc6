"""Operators from `@ht.operator`, whose kernels are compiled when first called."""

import collections
import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compiler.build import first_use, schedule_files
from .._compiler.build.explanation import explain_kernels
from .._compiler.build.interpreter import plain_values
from .._compiler.build.kernels import KernelRequest
from .._compiler.errors import Refusal
from .._compiler.frontend.declaration import Declaration
from .._spec.operators import Argument, DerivativePath, KernelId, mask_of
from .._spec.sizes import SizeClass, SizeClasses
from .kernels import Kernel, cpu_variant, open_library
from .operator import Operator
from .registration import Registration
from .trials import Call
from .validation import Results, describe_results, dtype_name, dtype_of

_definitions: collections.Counter[str] = collections.Counter()


class _FirstUse:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._first: tuple[str, str] | None = None  # A dtype, and the formula for it.
        self._refusals: dict[KernelId, str] = {}
        self._kernels: dict[tuple[KernelId, SizeClass], Kernel] = {}
        self._classes = SizeClasses()
        self._checked = False

    def restart(self, declaration: Declaration) -> None:
        """With another schedule."""
        self._declaration, self._kernels, self._classes = declaration, {}, SizeClasses()

    def has(self, wanted: KernelId, sizes: Mapping[str, int]) -> bool:
        return False

    def find(self, wanted: KernelId, sizes: Mapping[str, int]) -> Kernel:
        key = wanted, self._classes.of(sizes)
        if key not in self._kernels:
            self._kernels[key] = self._build(*key, sizes)
        return self._kernels[key]

    def _build(self, wanted: KernelId, size_class: SizeClass, sizes: Mapping[str, int]) -> Kernel:
        if wanted in self._refusals:
            raise Refusal(self._refusals[wanted])
        declaration = self._declaration
        if not self._checked:
            self._checked = True
            first_use.current_schedules(declaration)
        autoscheduled = not wanted.path and declaration.autoscheduler(wanted.target)
        request = KernelRequest(declaration, wanted, size_class=() if autoscheduled else size_class)
        dtype = self._first[0] if self._first else wanted.dtype
        try:
            library, formula = first_use.build_shared_library(request, dtype)
        except Refusal as refusal:
            self._refusals[wanted] = str(refusal)
            raise
        # generate() runs anew for each kernel, and a gradient must be that of the forward pass.
        self._first = self._first or (dtype, formula)
        if self._first[0] == dtype and formula != self._first[1]:
            raise RuntimeError(
                f"{declaration.spec.name}: what generate() computes has changed since the "
                "operator's first use; define the operator again"
            )
        kernel = open_library(library).kernels[wanted]
        if autoscheduled:
            request = replace(request, autoschedule_for=sizes)
            if tuned := first_use.build_autoscheduled_library(request, library):
                return open_library(tuned).kernels[wanted]._replace(fallback=kernel)
        return kernel


class _DeclaredOperator(Operator):
    _declaration: Declaration
    _source: _FirstUse

    def _passes(self, tensors: Sequence[Tensor], results: Results) -> list[KernelRequest]:
        spec = self._declaration.spec
        paths: list[DerivativePath] = [()]
        wanted = mask_of(t.requires_grad for t in tensors) or mask_of(
            a.floating for a in spec.tensors
        )
        if wanted and spec.gradient != "none" and any(output.floating for output in spec.outputs):
            paths.append((wanted,))
        dtype = spec.kernel_dtype(dtype_name(results.dtype))
        target = "cuda" if results.device.type == "cuda" else cpu_variant()
        kernels = [KernelId(spec.key, path, dtype, target) for path in paths]
        size_class = SizeClasses().of(results.sizes)
        return [KernelRequest(self._declaration, k, size_class=size_class) for k in kernels]

    def _explain(self, tensors: Sequence[Tensor]) -> str:
        results = describe_results(self._declaration.spec, tensors)
        return explain_kernels(self._passes(tensors, results), results.sizes)

    def _tune(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], seconds: float, save: Path | None
    ) -> None:
        from .tuning import Tuner  # It is slow to import.

        declaration, tuner = self._declaration, Tuner(self.__name__, seconds)
        spec, results = declaration.spec, describe_results(declaration.spec, tensors)
        if results.device.type == "meta" or 0 in (*results.sizes.values(), *results.shapes[0]):
            raise ValueError(f"tune: expected tensors with elements for {spec.name} to run on")
        earlier = schedule_files.read_schedules(save) if save and save.exists() else []
        requests = self._passes(tensors, results)
        dtype = getattr(torch, requests[0].kernel.dtype)
        inputs = [
            t.detach().to("cpu", dtype_of(a, dtype))
            for t, a in zip(tensors, spec.tensors, strict=True)
        ]
        draw = torch.Generator().manual_seed(0)
        upstream = [
            torch.randn(shape, dtype=dtype_of(output, dtype), generator=draw, device="cpu")
            for output, shape in zip(spec.outputs, results.shapes, strict=True)
            if output.floating
        ]
        calls = [
            (r, Call(spec.derivative(path), dtype, results.device, given, scalars))
            for r, given in zip(requests, (inputs, inputs + upstream), strict=False)
            for path in [r.kernel.path]
        ]
        passes = tuner.tune(calls)
        formula = first_use.formula_of(declaration, dtype_name(dtype))
        schedule = schedule_files.TunedSchedule(
            formula, results.device.type, dtype_name(dtype), requests[0].size_class, passes
        )
        self._declaration = replace(declaration, tuned=(schedule, *declaration.tuned))
        self._source.restart(self._declaration)
        self._registration.executor.forget_plans()
        schedule_files.keep(schedule)
        if save:
            schedule_files.write_schedules(save, schedule, earlier)

    def _plain_values(
        self, calls: Sequence[Sequence[Tensor]], scalars: Sequence[float]
    ) -> list[list[Tensor]] | None:
        spec = self._declaration.spec
        if self._declaration.sources:
            return None
        described = [describe_results(spec, tensors) for tensors in calls]
        dtype = torch.promote_types(described[0].dtype, torch.float32)

        def array(tensor: Tensor, argument: Argument, results: Results) -> Any:
            tensor = tensor.expand(results.shapes[0]).flatten() if spec.pointwise else tensor
            return tensor.to("cpu", dtype_of(argument, dtype)).contiguous().numpy()

        arrays = [
            [array(t, a, results) for t, a in zip(tensors, spec.tensors, strict=True)]
            for tensors, results in zip(calls, described, strict=True)
        ]
        outputs = plain_values(self._declaration, dtype_name(dtype), arrays, list(scalars))
        return [
            [
                torch.from_numpy(value).view(shape).to(results.device, dtype_of(a, results.dtype))
                for value, shape, a in zip(values, results.shapes, spec.outputs, strict=True)
            ]
            for values, results in zip(outputs, described, strict=True)
        ]


def _stable_hash(declaration: Declaration) -> int:
    """Exported programs hold it, so it must be the same in every release."""
    spec = declaration.spec
    arguments = [[[a.name, a.dims, a.dtype] for a in side] for side in (spec.inputs, spec.outputs)]
    facts = [spec.name, arguments, spec.dtypes, spec.gradient, spec.strided]
    # The operators from one factory differ only in what generate() captures.
    for cell in getattr(declaration.generator.generate, "__closure__", None) or ():
        with contextlib.suppress(TypeError, ValueError):  # Not plain data, or not set yet.
            facts.append(json.dumps(cell.cell_contents))
    return zlib.crc32(json.dumps(facts).encode())


def define(declaration: Declaration) -> Operator:
    # torch.compile caches graphs by the op's name, and autograd graphs outlive a definition, so
    # each spec and each redefinition gets a namespace of its own.
    namespace = f"halide_torch_{_stable_hash(declaration):08x}"
    _definitions[namespace] += 1
    if _definitions[namespace] > 1:
        namespace += f"_{_definitions[namespace]}"
    written = declaration.generator.__base__
    source = _FirstUse(declaration)
    operator = _DeclaredOperator(
        Registration(namespace, declaration.spec, source),
        written.__module__,
        written.__qualname__,
        written.__doc__,
    )
    operator._declaration, operator._source = declaration, source
    return operator
