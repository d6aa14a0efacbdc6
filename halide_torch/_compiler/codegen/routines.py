"""A Routine for the CPU: a Halide pipeline for each of its Programs, and C++ for its loops."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import halide as hl

from ..._spec.operators import Argument, OperatorSpec
from ..binding.interface import Interface
from ..ir.expr import Expr, const, walk
from ..ir.program import Box, Program
from ..ir.routines import Routine, Run, allocations_of, buffers_of, steps_of
from ..ir.simplify import linear, substitute
from ..printing.arithmetic import type_name
from ..printing.host import Host
from ..rewrites.setting import Setting
from . import pipelines


class CpuRoutine:
    """`stored` has the type in memory of each of the kernel's own arguments."""

    def __init__(
        self, routine: Routine, stored: Mapping[str, str], setting: Setting, name: str, target: Any
    ) -> None:
        self._routine, self._setting, self._target = routine, setting, target
        self._stored = {**stored, **{a.name: a.buffer.type for a in allocations_of(routine)}}
        self._calls: dict[int, tuple[str, OperatorSpec, list[Expr]]] = {}
        self.runs: list[Run] = []
        for number, run in enumerate(steps_of(routine)):
            self.runs.append(replace(run, program=replace(run.program, requirements=())))
            spec, leaves = spec_of(self.runs[-1], self._stored, setting.estimates.exact)
            self._calls[id(run)] = f"{name}_part{number}", spec, leaves

    def module(self, number: int) -> tuple[Any, bool]:
        """That Run's, and whether it is narrow."""
        name, spec, _ = list(self._calls.values())[number]
        with self._setting.choices.part(f"part {number}") as choices:
            pipeline = self._pipeline(
                self.runs[number], spec, replace(self._setting, choices=choices)
            )
        return pipeline.lower(name, self._target), pipeline.widths.is_narrow

    def _pipeline(self, run: Run, spec: OperatorSpec, setting: Setting) -> pipelines.Pipeline:
        interface = Interface(spec, "float32", 1, setting.estimates.exact)
        program = run.program
        pipeline = pipelines.automatic(program, interface, setting, self._target, fresh=False)
        for func, output, place in zip(pipeline.outputs, program.outputs, run.places, strict=True):
            if output.box and _steps(place, output.axes[0]) != [(0, 1)]:
                func.output_buffer().dim(0).set_stride(hl.Expr())
        return pipeline

    def declarations(self) -> str:
        lines = []
        for name, spec, _ in self._calls.values():
            buffers = (["halide_buffer_t*"] * len(each) for each in (spec.tensors, spec.outputs))
            scalars = [type_name(str(scalar.dtype)) for scalar in spec.scalars]
            lines.append(
                f'extern "C" int {name}({", ".join([*next(buffers), *scalars, *next(buffers)])});\n'
            )
        return "".join(lines)

    def print(self, host: Host) -> None:
        host.routine(self._routine, lambda run: self._call(run, host), buffers_of)

    def _call(self, run: Run, host: Host) -> None:
        (name, spec, leaves), lines, views = self._calls[id(run)], host.lines, []
        for output, place in zip(run.program.outputs, run.places, strict=True):
            buffer = host.buffer(place.detail[0])

            def total(terms: list[tuple[int, object]], buffer: str = buffer) -> str:
                return (
                    " + ".join(f"int64_t({n}) * {buffer}.dim[{d}].stride" for d, n in terms) or "0"
                )

            corner = (substitute(i, dict.fromkeys(output.axes, const(0))) for i in place.args)
            offset = total(list(enumerate(map(lines, corner))))
            axes = ", ".join(
                f"{{{lines(span.extent)}, {total([*_steps(place, axis)])}}}"
                for axis, span in zip(output.axes, output.box, strict=True)
            )
            views.append(lines.fresh("view"))
            lines.add(f"ht::View<{len(output.box)}> {views[-1]}({buffer}, {offset}, {{{axes}}});")
        arguments = [f"&{host.buffer(tensor.name)}" for tensor in spec.tensors]
        arguments += [f"{type_name(leaf.type)}({lines(leaf)})" for leaf in leaves]
        arguments += [f"&{view}.buffer" for view in views]
        lines.add(f"HT_CHECK({name}({', '.join(arguments)}));")


def _steps(place: Expr, axis: Expr) -> list[tuple[int, int]]:
    """The buffer's axes that move with that one, and by how much."""
    return [(d, linear(i).terms[axis]) for d, i in enumerate(place.args) if axis in i.variables]


def spec_of(
    run: Run, stored: Mapping[str, str], exact: Mapping[str, int]
) -> tuple[OperatorSpec, list[Expr]]:
    """As if its Program were an operator, which takes its sizes as scalars; and those leaves."""
    program, unnamed = run.program, (f"halide_torch_extent{n}" for n in itertools.count())

    def dims(box: Box) -> tuple[str, ...]:
        extents = (span.extent for span in reversed(box))
        return tuple(
            str(e.detail)
            if e.op == "size" or (e.op == "const" and e.detail >= 0)
            else next(unnamed)
            for e in extents
        )

    leaves = [e for e in _leaves(program) if not (e.op == "size" and e.detail in exact)]
    tensors = [
        Argument(name, dims(i.box), stored[name])
        for name, i in program.inputs.items()
        if i.contents is None
    ]
    scalars = [Argument(leaf.detail, None, leaf.type) for leaf in leaves]
    outputs = (
        Argument(f"halide_torch_result{number}", dims(output.box), stored[place.detail[0]])
        for number, (output, place) in enumerate(zip(program.outputs, run.places, strict=True))
    )
    sizes = tuple(leaf.detail for leaf in leaves if leaf.op == "size")
    spec = OperatorSpec(
        "part", "", (*tensors, *scalars), tuple(outputs), (), "none", None, False, sizes
    )
    return spec, leaves


def _leaves(program: Program) -> list[Expr]:
    stages = program.every_stage()
    spans = [span for stage in stages for span in stage.ranges.values()]
    spans += [span for source in program.inputs.values() for span in source.box]
    roots = [*(e for span in spans for e in span), *(e for s in stages for e in s.expressions())]
    for requirement in program.requirements:
        roots += [requirement.condition, *(p for p in requirement.message if isinstance(p, Expr))]
    return [e for e in walk(roots) if e.op in ("size", "scalar")]
