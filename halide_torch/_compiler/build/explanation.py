"""Says how a kernel would be scheduled, without compiling it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..binding.interface import Interface
from ..codegen import pipelines
from ..codegen.cuda_kernels import CudaKernels, places_of
from ..errors import BuildError, Refusal
from ..frontend.reading import read
from ..ir.estimates import Estimates
from ..ir.routines import Run, buffers_of, calls_into_halide, steps_of
from ..ir.scans import with_updates
from ..rewrites.loops import routine_of
from ..rewrites.setting import Setting
from ..schedule import explanation
from ..schedule.automatic import cpu_schedule
from .isolation import run_isolated
from .kernels import KernelRequest


def explain_kernels(
    requests: Sequence[KernelRequest], sizes: Mapping[str, int], threads: int, source: bool
) -> str:
    outcomes = dict(
        run_isolated([functools.partial(_lines, r, sizes, threads, source) for r in requests])
    )
    sections = []
    for index, request in enumerate(requests):
        lines = outcomes[index]
        if isinstance(lines, Refusal):
            lines = [str(lines)]
        elif isinstance(lines, BuildError):
            raise BuildError(f"cannot build {request.describe()}: {lines}")
        sections.append("\n  ".join([request.describe(), *lines]))
    return "\n".join(sections)


def _lines(
    request: KernelRequest, sizes: Mapping[str, int], threads: int, source: bool
) -> list[str]:
    declaration, (_, path, dtype, variant) = request.declaration, request.kernel
    target, backward, spec = request.target(), request.backward, declaration.spec.derivative(path)
    written = read(declaration, backward, dtype, target, 1).program
    program, setting = request.tuned().to_schedule(written)
    if spec.strided and not with_updates(program).states:
        return ["One loop over the elements, with no memory beside the inputs and results"]
    if declaration.schedules_itself(path) and not request.derived:
        interface = Interface(spec, dtype, 1)
        if pipelines.by_hand(declaration, backward, written, interface, target):
            return ["As the generator schedules it"]
    if not path and (name := declaration.autoscheduler(variant)):
        return [f"As {name} schedules it"]
    spec, stored = request.spec(), request.stored_types()
    if setting.machine.gpu and calls_into_halide(program):
        return ["A thread for each point of each stage, in Halide's own kernels"]
    if setting.machine.gpu:
        kernels = CudaKernels(program, spec, stored, setting, spec.name)
        account = explanation.of_gpu_schedule(kernels.schedule, _given(sizes, kernels.setting))
        return explanation.with_total(account, 1) + kernels.source().splitlines() * source
    routine, setting = routine_of(program, places_of(program, spec), setting)
    given, numbers = _given(sizes, setting), {id(run): n for n, run in enumerate(steps_of(routine))}

    def of_run(run: Run, threads: int) -> explanation.Account:
        with setting.choices.part(f"part {numbers[id(run)]}") as choices:
            inner = replace(setting, choices=choices) if len(numbers) > 1 else setting
            return explanation.of_cpu_schedule(
                run.program, cpu_schedule(run.program, inner), given, threads
            )

    return explanation.with_total(
        explanation.of_routine(routine, of_run, buffers_of, given, threads), threads
    )


def _given(sizes: Mapping[str, int], setting: Setting) -> Estimates:
    """With those that the schedule's loops define."""
    return Estimates({**setting.estimates.sizes, **sizes})
