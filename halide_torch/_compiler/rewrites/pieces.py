"""Cuts a long expression into stages, and some stages off a Program."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ..ir.costs import size
from ..ir.estimates import Estimates
from ..ir.expr import Expr, apply, is_float, load, walk
from ..ir.intervals import first
from ..ir.program import Builder, Input, Program, Stage, Values, rewrite, sources_of, with_values
from ..ir.routines import Allocate, Run, Statement
from ..ir.simplify import simplify
from .storage import dwarfs_the_tensors

_NODES_IN_A_STAGE, _STAGES_IN_A_PIECE = 100, 64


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


def first_piece(program: Program, estimates: Estimates) -> list[str]:
    """Halide's time also grows as the square of the stages' number, so a long Program is cut.

    These are the stages before the first cut that are read after it. Each must be fit to store.
    """
    names, last_read = list(program.stages), dict[str, int]()
    for number, stage in enumerate(program.every_stage()):
        last_read |= dict.fromkeys(sources_of([stage]), number)

    def is_fit(stage: Stage) -> bool:
        bounded = all(span.bounded for span in stage.box)
        return bounded and not dwarfs_the_tensors(stage, program, estimates)

    unfit = functools.cache(lambda name: not is_fit(program.stages[name]))
    for cut in range(_STAGES_IN_A_PIECE, len(names) - 2 * _STAGES_IN_A_PIECE):
        live = [name for name in names[:cut] if last_read[name] >= cut]
        if not any(map(unfit, live)):
            return live
    return []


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
