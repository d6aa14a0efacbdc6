"""Operators from `@ht.operator`, whose kernels are compiled when first called."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compiler.build import first_use, kept_schedules
from .._compiler.build.explanation import explain_kernels
from .._compiler.build.identity import identified
from .._compiler.build.interpreter import plain_values
from .._compiler.build.kernels import KernelRequest
from .._compiler.frontend.declaration import Declaration
from .._spec import schedule_files
from .._spec.operators import Argument, Constant, mask_of
from . import exported
from .dispatch.operands import as_tensors
from .dispatch.registration import Registration
from .eager import run_eagerly
from .execute.batches import flattened
from .execute.call import META, Call
from .execute.compiled import CompiledKernels, layout_for, specialties_for, worth_compiling
from .execute.validation import Results, describe_results, dtype_name, dtype_of
from .operator import Operator
from .trials import Trial

_SECONDS_TO_READ = 10.0  # For an operator that has not been called, and may never be.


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
    executor = (spec.gradient != "none" and executor.saver(given, scalars, mask)) or executor
    calls = [Call(executor, tensors, scalars, path)]
    if mask and spec.gradient != "none" and any(output.floating for output in spec.outputs):
        # Their geometry is enough, until they are run.
        outputs = zip(calls[0].finals(), executor.spec.outputs, strict=True)
        upstream = [torch.empty_like(o, device=results.device) for o, a in outputs if a.floating]
        calls.append(Call(executor, [*tensors, *upstream], scalars, (*path, mask)))
    requests = []
    for call in calls:
        wanted, saved = call.wanted(call.path), executor.source.saved
        specialty = worth_compiling(declaration, specialties_for(declaration), call.measures)[0]
        layout = layout_for(declaration, specialty, wanted, saved, call.layout(call.finals()))
        requests.append(KernelRequest(declaration, wanted, *specialty, layout, saved=saved))
    return list(zip(requests, calls, strict=True))


class _DeclaredOperator(Operator):
    _declaration: Declaration

    def _eager(self, member: Registration, arguments: Sequence[Any]) -> list[Tensor]:
        if not self._is_function:
            return super()._eager(member, arguments)
        operands, scalars = member.split(arguments)
        tensors, dtype = as_tensors(member, operands)
        results = run_eagerly(self._declaration.generator, member.spec, tensors, scalars)
        pairs = zip(results, member.spec.outputs, strict=True)
        return [result if output.dtype else result.to(dtype) for result, output in pairs]

    def _explain(self, member: Registration, arguments: Sequence[Any], source: bool) -> str:
        requests, calls = zip(*passes_of(member, arguments), strict=True)
        return explain_kernels(requests, calls[0].sizes, torch.get_num_threads(), source)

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
        kept_schedules.keep(schedule)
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


def _registration(member: Declaration) -> Registration:
    return Registration(exported.PREFIX + member.identity, member.spec, CompiledKernels(member))


def define(declaration: Declaration) -> Operator:
    def register(parameters: Mapping[str, Constant], absent: Sequence[str]) -> Registration:
        member = declaration.variant(parameters, absent)
        add_former_names(member.spec)
        return _registration(*identified([member]))

    def name_front(members: Sequence[Registration]) -> str:
        facts = [[m.namespace for m in members], [a.default for a in declaration.spec.inputs]]
        return exported.PREFIX + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def register_for_programs() -> None:
        """The first call reads the formula again, since what it uses may be defined later."""
        try:
            family = identified(declaration.family(), _SECONDS_TO_READ)
        except Exception:  # The first call reports what is wrong with a function.
            return
        members = list(map(_registration, family))
        defaults = (m for m in members if m.spec.parameters == declaration.spec.parameters)
        by_absent = {member.spec.absent: member for member in defaults}
        operator._op_over(lambda absent: by_absent[tuple(absent)])

    written = declaration.written
    names = written.__module__, written.__qualname__, written.__doc__
    operator = _DeclaredOperator(declaration.spec, register, name_front, *names)
    operator._declaration, operator._is_function = declaration, declaration.is_function
    add_former_names = exported.define_former_names(declaration, operator)
    exported.once_programs_can_be_loaded(register_for_programs)
    return operator
