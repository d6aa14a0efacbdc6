"""Cuts a long expression into stages, and some stages off a Program."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.costs import size
from ..ir.expr import Expr, apply, is_float, load, walk
from ..ir.intervals import first
from ..ir.program import Builder, Input, Program, Stage, Values, rewrite, with_values
from ..ir.routines import Allocate, Run, Statement
from ..ir.simplify import simplify

_NODES_IN_A_STAGE = 100


def with_short_expressions(program: Program) -> Program:
    """Halide's time grows as the square of an expression's length."""

    def shortened(builder: Builder, stage: Stage) -> Stage:
        if not stage.is_map or size(stage) <= 4 * _NODES_IN_A_STAGE:
            return stage
        nodes = list(walk(stage.values, lambda e: () if e.op == "load" else e.args))
        last_use = {arg: number for number, e in enumerate(nodes) for arg in e.args}
        done, live, start = dict[Expr, Expr](), set[Expr](), 0
        for number, e in enumerate(nodes):
            done[e] = e if e.op == "load" else e.with_args(done[arg] for arg in e.args)
            live = {
                x for x in (*live, e) if x.data and x.op != "load" and last_use.get(x, 0) > number
            }
            if live == {e} and is_float(e.type) and number - start >= _NODES_IN_A_STAGE:
                done[e], start = builder.map(done[e], stage.ranges, stage.label), number
        return stage.map(done.__getitem__)

    if all(size(stage) <= 4 * _NODES_IN_A_STAGE for stage in program.every_stage()):
        return program
    program = rewrite(program, lambda builder, _, stage: builder.define(shortened(builder, stage)))
    builder = Builder(program.stages)
    return builder.finish(program, [shortened(builder, output) for output in program.outputs])


def stored_first(
    program: Program, names: Sequence[str], prefix: str
) -> tuple[list[Statement], Program]:
    """What puts those stages into buffers, and the Program that reads them there."""
    inputs, held, outputs = dict(program.inputs), dict[str, Values](), dict[Expr, Stage]()
    for name in names:
        stage, held[name] = program.stages[name], ()
        shape = tuple(first(apply("max", span.extent, 1)) for span in stage.box)
        index = [simplify(x - span.low) for x, span in zip(stage.axes, stage.box, strict=True)]
        for component, value in enumerate(stage.values):
            inputs[buffer := f"{prefix}_{len(outputs)}"] = Input(value.type, shape)
            held[name] += (place := load(buffer, index, value.type),)
            copy = load(name, stage.axes, value.type, component)
            outputs[place] = Stage(stage.box, (copy,), label=stage.label)
    piece = with_values(replace(program, outputs=tuple(outputs.values())), {})
    allocations = [Allocate(n, source) for n, source in inputs.items() if n not in program.inputs]
    return [*allocations, Run.of(piece, tuple(outputs))], with_values(
        replace(program, inputs=inputs), held
    )
