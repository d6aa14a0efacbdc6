"""Says how a kernel would be scheduled, without compiling it."""

import functools
from collections.abc import Mapping, Sequence

from ..binding.interface import Interface
from ..codegen import pipelines
from ..errors import BuildError, Refusal
from ..frontend.reading import read
from ..ir.estimates import Estimates
from ..schedule.automatic import cpu_schedule, gpu_schedule
from ..schedule.explanation import explained
from .isolation import run_isolated
from .kernels import KernelRequest


def explain_kernels(
    requests: Sequence[KernelRequest], sizes: Mapping[str, int], threads: int
) -> str:
    outcomes = dict(run_isolated([functools.partial(_lines, r, sizes, threads) for r in requests]))
    sections = []
    for index, request in enumerate(requests):
        lines = outcomes[index]
        if isinstance(lines, Refusal):
            lines = [str(lines)]
        elif isinstance(lines, BuildError):
            raise BuildError(f"cannot build {request.describe()}: {lines}")
        sections.append("\n  ".join([request.describe(), *lines]))
    return "\n".join(sections)


def _lines(request: KernelRequest, sizes: Mapping[str, int], threads: int) -> list[str]:
    declaration, (_, path, dtype, variant) = request.declaration, request.kernel
    target, backward, spec = request.target(), request.backward, declaration.spec.derivative(path)
    written = read(declaration, backward, dtype, target, 1).program
    program, setting = request.tuned().to_schedule(written)
    if spec.strided:
        return ["One loop over the elements, with no memory beside the inputs and results"]
    if declaration.schedules_itself(path) and not request.derived:
        interface = Interface(spec, dtype, 1)
        if pipelines.by_hand(declaration, backward, written, interface, target):
            return ["As the generator schedules it"]
    if not path and (name := declaration.autoscheduler(variant)):
        return [f"As {name} schedules it"]
    if setting.machine.gpu:
        return explained(program, gpu_schedule(program, setting), Estimates(sizes), threads)
    return explained(program, cpu_schedule(program, setting), Estimates(sizes), threads)
