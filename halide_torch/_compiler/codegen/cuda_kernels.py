"""A Program's automatic CUDA kernels: their source, and the host's code that launches them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._spec.operators import Argument, OperatorSpec, Table
from ..gpu.emission import Emitter
from ..gpu.kernels import Buffer, GpuSchedule, Kernel
from ..gpu.lowering import lowered
from ..gpu.scheduler import gpu_schedule
from ..gpu.statements import Launch
from ..ir.bounds import reaches
from ..ir.expr import const, load, node, size
from ..ir.magnitudes import UNKNOWN, Magnitudes
from ..ir.normalize import specialized
from ..ir.program import Program, Values
from ..ir.routines import steps_of
from ..ir.simplify import simplify, substitute
from ..ir.widths import Widths
from ..printing.arithmetic import type_name
from ..printing.cuda import CudaKernel
from ..printing.host import Host
from ..rewrites.setting import Setting


def places_of(program: Program, spec: OperatorSpec) -> Values:
    pairs = zip(spec.outputs, program.outputs, strict=True)
    return tuple(load(a.name, output.axes, output.values[0].type) for a, output in pairs)


def schedule_of(
    program: Program,
    spec: OperatorSpec,
    stored: Mapping[str, str],
    setting: Setting,
    widths: Widths,
) -> tuple[GpuSchedule, Setting]:
    exact = setting.estimates.exact
    ints = {
        node("scalar", str(s.dtype), detail=s.name)
        for s in spec.scalars
        if s.name in spec.shape_ints
    }
    leaves = (*map(size, exact), *(leaf for leaf in ints if leaf.detail in exact))
    program = specialized(program, {leaf: exact[leaf.detail] for leaf in leaves})
    buffers = {
        (name, 0): Buffer(name, stored.get(name, source.type), source.box, "input")
        for name, source in program.inputs.items()
    }
    for argument, output in zip(spec.outputs, program.outputs, strict=True):
        buffers[argument.name, 0] = Buffer(
            argument.name, stored[argument.name], output.box, "output"
        )
    return gpu_schedule(program, places_of(program, spec), buffers, setting, widths)


class CudaKernels:
    """`stored` has the type in memory of each argument."""

    def __init__(
        self,
        program: Program,
        spec: OperatorSpec,
        stored: Mapping[str, str],
        setting: Setting,
        name: str,
    ) -> None:
        self._program, self._spec, self.widths = program, spec, setting.widths()
        self._tables = {
            n: source for n, source in program.inputs.items() if source.contents is not None
        }
        self._stored = {**stored, **{n: source.type for n, source in self._tables.items()}}
        self.schedule, self.setting = schedule_of(program, spec, stored, setting, self.widths)
        # A large call is worth a copy, in the rare case that its rows are not dense.
        self.unit_stride = any(least for least, _ in setting.estimates.limits.values())
        self._launches: dict[int, tuple[str, Launch, CudaKernel]] = {}
        aligned: set[str] = set()
        by_name = {buffer.name: buffer for buffer in self.schedule.buffers.values()}
        for number, kernel in enumerate(self.schedule.kernels):
            emitter = Emitter(self.schedule.buffers, self.unit_stride)
            launch = lowered(kernel, emitter, self.setting.estimates, setting.wide)
            label = re.sub(r"\W", "", kernel.phases[-1].label.replace(" ", "_"), flags=re.ASCII)[
                :40
            ]
            symbol = f"{name}_{number}_{label}"
            self._launches[id(kernel)] = symbol, launch, CudaKernel(symbol, launch, by_name)
            aligned |= emitter.addresses.in_vectors
            self._limit(kernel, launch)
        self.aligned = [tensor.name in aligned for tensor in spec.tensors]

    def _limit(self, kernel: Kernel, launch: Launch) -> None:
        """A map has no more points than a buffer can hold, but a scatter may have more steps."""
        if not launch.is_wide and any(e.detail for p in kernel.phases for e in p.accesses("store")):
            total = const(1)
            for factor in launch.factors:
                total *= factor
            self.widths.require_within(Magnitudes(lambda _: UNKNOWN)(simplify(total)), 32)

    @property
    def tables(self) -> list[Table]:
        shapes = ([span.extent.detail for span in reversed(t.box)] for t in self._tables.values())
        return [
            Table.of(t.type, tuple(s), t.contents or b"")
            for t, s in zip(self._tables.values(), shapes, strict=True)
        ]

    def source(self) -> str:
        return "\n".join(kernel.text() for _, _, kernel in self._launches.values())

    def host(self, name: str, ptx: str) -> str:
        tables = [
            Argument(n, tuple(str(s.extent.detail) for s in t.box[::-1]), t.type)
            for n, t in self._tables.items()
        ]
        host = Host(self._spec, self._stored, tables, on_gpu=True)
        lines = host.lines
        text = "\n".join(map(json.dumps, ptx.splitlines(keepends=True)))
        lines.add(f"static const char {name}_ptx[] =\n{text};")
        with host.function(name, self.setting.estimates.exact):
            for limit in self.widths.requirements():
                condition = substitute(limit.condition, self.setting.extremes)
                host.require([replace(limit, condition=condition)])
            host.require(self._program.requirements)
            self._check_reads(host)
            lines.add("static void* loaded = nullptr;")
            lines.add("ht::Module module(&loaded);")
            lines.add(f"HT_CHECK(module.load({name}_ptx, sizeof {name}_ptx));")
            host.routine(self.schedule.routine, lambda k: self._launch(k, host), self._buffers_of)
        return lines.text()

    def _buffers_of(self, routine: Sequence[Any]) -> set[str]:
        return {
            b.name for kernel in steps_of(routine) for b in self._launches[id(kernel)][2].buffers
        }

    def _launch(self, kernel: Kernel, host: Host) -> None:
        (symbol, launch, printed), lines = self._launches[id(kernel)], host.lines
        arguments = [f"{host.buffer(buffer.name)}.device" for buffer in printed.buffers]
        for leaf in printed.leaves:
            is_stride = leaf.op == "stride"
            value = (
                f"{host.buffer(leaf.detail[0])}.dim[{leaf.detail[1]}].stride"
                if is_stride
                else lines(leaf)
            )
            arguments.append(f"{type_name(leaf.type)}({value})")
        blocks = f"ht::blocks({{{host.each(launch.factors)}}}, {launch.teams_in_a_block})"
        arguments[:0] = json.dumps(symbol), blocks, str(launch.threads)
        lines.add(f"HT_CHECK(module.launch({', '.join(arguments)}));")

    def _check_reads(self, host: Host) -> None:
        """The kernels clamp every index, so one that is wrong must be refused first."""
        for has_points, name, axis, span in reaches(self._program, self.setting.derived):
            with host.lines.scope(f"if ({host.lines(has_points)})"):
                low, high = self._program.inputs[name].box[axis]
                ends = host.each(simplify(e - low) for e in (*span, high))
                host.lines.add(f'HT_CHECK(ht::check_reads("Input buffer {name}", {axis}, {ends}));')
