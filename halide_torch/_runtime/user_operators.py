"""Operators from `@ht.operator`, whose kernels are compiled when first called."""

import collections
import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compiler.build import first_use
from .._compiler.build.explanation import explain_kernels
from .._compiler.build.interpreter import plain_values
from .._compiler.build.kernels import KernelRequest
from .._compiler.errors import Refusal
from .._compiler.frontend.declaration import Declaration
from .._spec.operators import Argument, DerivativePath, KernelId, mask_of
from .._spec.sizes import size_class
from .kernels import Kernel, cpu_variant, open_library
from .operator import Operator
from .registration import Registration
from .validation import Results, describe_results, dtype_name, dtype_of

_definitions: collections.Counter[str] = collections.Counter()


class _FirstUse:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._first: tuple[str, str] | None = None  # A dtype, and the formula for it.
        self._refusals: dict[KernelId, str] = {}

    def find(self, wanted: KernelId, sizes: Mapping[str, int]) -> Kernel:
        if wanted in self._refusals:
            raise Refusal(self._refusals[wanted])
        declaration = self._declaration
        autoscheduled = not wanted.path and declaration.autoscheduler(wanted.target)
        request = KernelRequest(
            declaration, wanted, size_class=() if autoscheduled else size_class(sizes)
        )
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

    def _explain(self, tensors: Sequence[Tensor]) -> str:
        spec = self._declaration.spec
        results = describe_results(spec, tensors)
        paths: list[DerivativePath] = [()]
        wanted = mask_of(t.requires_grad for t in tensors) or mask_of(
            a.floating for a in spec.tensors
        )
        if wanted and spec.gradient != "none" and any(output.floating for output in spec.outputs):
            paths.append((wanted,))
        dtype = spec.kernel_dtype(dtype_name(results.dtype))
        target = "cuda" if results.device.type == "cuda" else cpu_variant()
        kernels = [KernelId(spec.key, path, dtype, target) for path in paths]
        requests = [
            KernelRequest(self._declaration, k, size_class=size_class(results.sizes))
            for k in kernels
        ]
        return explain_kernels(requests, results.sizes)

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
    operator = _DeclaredOperator(
        Registration(namespace, declaration.spec, _FirstUse(declaration)),
        written.__module__,
        written.__qualname__,
        written.__doc__,
    )
    operator._declaration = declaration
    return operator
