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
from .._compiler.frontend.declaration import Declaration
from .._spec.operators import Argument, Constant, mask_of
from .._spec.sizes import Specialties
from .dispatch.registration import Registration
from .execute.batches import flattened
from .execute.call import META, Call
from .execute.compiled import CompiledKernels, specialized
from .execute.validation import Results, describe_results, dtype_name, dtype_of
from .operator import Operator
from .trials import Trial

_definitions: collections.Counter[str] = collections.Counter()


def _source_of(member: Registration) -> CompiledKernels:
    source = member.executor.source
    assert isinstance(source, CompiledKernels)
    return source


def passes_of(member: Registration, arguments: Sequence[Any]) -> list[tuple[KernelRequest, Call]]:
    """Forward; and backward for the tensors that require grad, or for all if none does."""
    spec, declaration = member.spec, _source_of(member).declaration
    given, scalars = member.split(arguments)
    results = describe_results(spec, given, scalars)
    mask = mask_of(t.requires_grad for t in given) or mask_of(a.floating for a in spec.tensors)
    tensors = [
        flattened(t.detach(), a, results.batch) for t, a in zip(given, spec.tensors, strict=True)
    ]
    path, executor = spec.own_batch, member.executor
    if path and not declaration.is_free_form:  # Its kernels take one item at a time.
        tensors = [t[0] if a.batched else t for t, a in zip(tensors, spec.tensors, strict=True)]
        path, executor = (), executor.for_one_item
    calls = [Call(executor, tensors, scalars, path)]
    if mask and spec.gradient != "none" and any(output.floating for output in spec.outputs):
        # Their geometry is enough, until they are run.
        outputs = zip(calls[0].finals(), spec.outputs, strict=True)
        upstream = [torch.empty_like(o, device=results.device) for o, a in outputs if a.floating]
        calls.append(Call(executor, [*tensors, *upstream], scalars, (*path, mask)))
    requests = []
    for call in calls:
        given_layout = call.layout(call.finals())
        specialty, layout = specialized(declaration, Specialties(), call.measures, given_layout)
        requests.append(KernelRequest(declaration, call.wanted(call.path), *specialty, layout))
    return list(zip(requests, calls, strict=True))


class _DeclaredOperator(Operator):
    _declaration: Declaration

    def _explain(self, member: Registration, arguments: Sequence[Any]) -> str:
        requests, calls = zip(*passes_of(member, arguments), strict=True)
        return explain_kernels(requests, calls[0].sizes)

    def _tune(
        self, member: Registration, arguments: Sequence[Any], seconds: float, save: Path | None
    ) -> None:
        from .tuning import Tuner  # It is slow to import.

        tuner, source = Tuner(self.__name__, seconds), _source_of(member)
        passes = passes_of(member, arguments)
        request, forward = passes[0]
        if forward.results.device == META or 0 in (
            *forward.sizes.values(),
            *forward.results.shapes[0],
        ):
            raise ValueError(f"tune: expected tensors with elements for {self.__name__} to run on")
        earlier = schedule_files.read_schedules(save) if save and save.exists() else []
        dtype = request.kernel.dtype
        answers = tuner.tune([(r, Trial.of(call, r.layout)) for r, call in passes])
        formula = first_use.formula_of(source.declaration, dtype)
        schedule = schedule_files.TunedSchedule(
            formula,
            forward.results.device.type,
            dtype,
            request.size_class,
            answers,
            request.constants,
        )
        source.restart(replace(source.declaration, tuned=(schedule, *source.declaration.tuned)))
        member.executor.forget_plans()
        schedule_files.keep(schedule)
        if save:
            siblings = self._declaration.family()
            formulas = {
                formula,
                *(first_use.formula_of(d, e.dtype) for d in siblings for e in earlier),
            }
            schedule_files.write_schedules(
                save, schedule, [e for e in earlier if e.formula in formulas]
            )

    def _plain_values(
        self, member: Registration, calls: Sequence[Sequence[Tensor]], scalars: Sequence[float]
    ) -> list[list[Tensor]] | None:
        spec, declaration = member.spec, _source_of(member).declaration
        if declaration.sources:
            return None
        described = [describe_results(spec, tensors, scalars) for tensors in calls]
        dtype = torch.promote_types(described[0].dtype, torch.float32)

        def array(tensor: Tensor, argument: Argument, results: Results) -> Any:
            tensor = tensor.expand(results.shapes[0]).flatten() if spec.pointwise else tensor
            tensor = flattened(tensor, argument, results.batch)
            return tensor.to("cpu", dtype_of(argument, dtype)).contiguous().numpy()

        arrays = [
            [array(t, a, results) for t, a in zip(tensors, spec.tensors, strict=True)]
            for tensors, results in zip(calls, described, strict=True)
        ]
        outputs = plain_values(declaration, dtype_name(dtype), arrays, list(scalars))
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
    marks = [(a.batched, a.optional) for a in spec.inputs]
    if any(map(any, marks)) or spec.autocast or spec.preserves_format:
        facts.append([marks, spec.autocast, spec.preserves_format])
    facts += [declaration.origins] if declaration.origins else []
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

    def register(parameters: Mapping[str, Constant], absent: Sequence[str]) -> Registration:
        member = declaration.variant(parameters, absent)
        return Registration(namespace, member.spec, CompiledKernels(member))

    written = declaration.generator.__base__
    operator = _DeclaredOperator(
        declaration.spec, register, written.__module__, written.__qualname__, written.__doc__
    )
    operator._declaration = declaration
    for member in declaration.family():  # An exported program may name any of them.
        operator._member(dict(member.spec.parameters), member.spec.absent)
    return operator
