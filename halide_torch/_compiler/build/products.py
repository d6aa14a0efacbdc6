"""Writes one kernel's files: a static library from Halide, C++ for the host, or both."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import halide as hl

from ..._spec.operators import KernelTraits, OperatorSpec, mask_of
from ..binding import targets
from ..binding.interface import Interface
from ..codegen import pipelines
from ..codegen.atomics import refuse_cpu_loops
from ..codegen.cuda_kernels import CudaKernels, places_of
from ..codegen.cuda_lowering import lower_for_cuda
from ..codegen.routines import CpuRoutine
from ..errors import BuildError
from ..frontend.generators.schedules import GivenSchedule
from ..ir.program import Program
from ..ir.routines import Run, calls_into_halide
from ..printing.host import Host
from ..rewrites.choices import Question
from ..rewrites.loops import routine_of
from ..rewrites.setting import Setting
from .extern_stages import extern_functions
from .isolation import run_isolated
from .nvrtc import ptx_of

_READABLE_FILES = {
    "stmt": hl.OutputFileType.conceptual_stmt,
    "assembly": hl.OutputFileType.assembly,
    "ptx": hl.OutputFileType.device_code,
}
_USUAL = {"tables": [], "stages": [], "questions": {}, "parts": [""], "has_host": False}

Facts = dict[str, Any]


@dataclass(frozen=True)
class Products:
    """Each method returns the facts of the kernel's entry in the cache."""

    stem: Path
    host: str
    emit: tuple[str, ...]
    target: Any
    traits: KernelTraits

    def automatic(
        self,
        program: Program,
        interface: Interface,
        operator: OperatorSpec,
        stored: Mapping[str, str],
        setting: Setting,
    ) -> Facts:
        spec = interface.spec
        if setting.machine.gpu and calls_into_halide(program):
            pipeline = pipelines.point_by_point(program, interface, setting, self.target)
            return self.of_pipeline(pipeline, operator)
        if setting.machine.gpu:
            return self._of_kernels(CudaKernels(program, spec, stored, setting, self.stem.name))
        routine, inner = routine_of(program, places_of(program, spec), setting)
        if len(routine) == 1 and isinstance(routine[0], Run):
            pipeline = pipelines.automatic(routine[0].program, interface, setting, self.target)
            return self.of_pipeline(pipeline, operator)
        parts = CpuRoutine(routine, stored, inner, self.stem.name, self.target)
        host = Host(spec, stored, (), on_gpu=False)
        with host.function(self.stem.name, setting.estimates.exact):
            host.require(program.requirements)
            parts.print(host)
        self._write(".cpp", '#include "routine.h"\n' + parts.declarations() + host.lines.text())

        def build(number: int) -> tuple[bool, dict[str, Question]]:
            module, narrow = parts.module(number)
            self._archive(module, f".{number}")
            return narrow, inner.choices.asked

        # The longest first, so that the cores end together.
        order = sorted(range(len(parts.runs)), key=lambda n: -len(parts.runs[n].program.stages))
        traits = self.traits
        for _, outcome in run_isolated([functools.partial(build, number) for number in order]):
            if isinstance(outcome, BuildError):
                raise outcome
            traits = traits._replace(narrow=traits.narrow or outcome[0])
            setting.choices.asked |= outcome[1]
        setting.choices.asked = dict(sorted(setting.choices.asked.items()))
        names = [f".{number}" for number in sorted(order)]
        return _USUAL | {"traits": traits, "parts": names, "has_host": True}

    def of_pipeline(self, pipeline: pipelines.Pipeline, operator: OperatorSpec) -> Facts:
        stages, name = extern_functions(pipeline.program, operator), self.stem.name
        traits = self.traits._replace(origins=pipeline.origins, narrow=pipeline.widths.is_narrow)
        if self.target.has_gpu_feature():
            module, traits = lower_for_cuda(pipeline, name, self.target, traits)
        else:
            module = pipeline.lower(name, self.target)
            if pipeline.given and GivenSchedule(pipeline.outputs).parallel_rvar:
                refuse_cpu_loops(module, self.stem.parent)
        self._archive(module)
        return _USUAL | {"traits": traits, "tables": pipeline.tables, "stages": stages}

    def _of_kernels(self, kernels: CudaKernels) -> Facts:
        ptx = ptx_of(kernels.source())
        self._write(".cpp", '#include "routine.h"\n' + kernels.host(self.stem.name, ptx))
        for kind, text in (("ptx", ptx), ("stmt", kernels.source())):
            if kind in self.emit:
                self._write(f".{kind}", text)
        traits = self.traits._replace(
            unit_stride=kernels.unit_stride,
            atomic=not kernels.schedule.is_repeatable,
            narrow=kernels.widths.is_narrow,
            vectors=mask_of(kernels.aligned),
        )
        return _USUAL | {
            "traits": traits,
            "tables": kernels.tables,
            "parts": [],
            "has_host": True,
        }

    def _write(self, suffix: str, text: str) -> None:
        Path(f"{self.stem}{suffix}").write_text(text)

    def _archive(self, module: Any, part: str = "") -> None:
        kinds = (kind for kind in self.emit if kind != "ptx" or self.target.has_gpu_feature())
        files = {
            hl.OutputFileType.static_library: targets.archive_suffix(self.host),
            hl.OutputFileType.c_header: ".h",
            **{_READABLE_FILES[kind]: f".{kind}" for kind in kinds},
        }
        module.compile({kind: f"{self.stem}{part}{suffix}" for kind, suffix in files.items()})
