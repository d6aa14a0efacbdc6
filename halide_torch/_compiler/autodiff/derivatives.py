"""The Program of any derivative of an operator."""

from dataclasses import replace

from ..._spec.operators import DerivativePath, OperatorSpec, masked
from ..._spec.sizes import UNLIMITED, SizeClass
from ..ir.estimates import Estimates
from ..ir.expr import Expr, const
from ..ir.program import Builder, Program, rewrite
from .gradients import gradients


def estimates_for(program: Program, size_class: SizeClass) -> Estimates:
    sizes = {**Estimates.guess(program).sizes, **dict(size_class)}
    return Estimates(sizes, [symbol for symbol, size in size_class if size < UNLIMITED])


def derivative(
    program: Program, spec: OperatorSpec, path: DerivativePath, backward: bool, estimates: Estimates
) -> Program:
    """`program` is the forward pass; or, if `backward`, every first gradient."""
    if backward:
        outputs = iter(program.outputs)
        by_tensor = [next(outputs) if tensor.floating else None for tensor in spec.tensors]
        program = Builder(program.stages).finish(program, filter(None, masked(by_tensor, path[0])))
    for order in range(backward, len(path)):
        known, further = (spec.derivative(path[:end]).tensors for end in (order, order + 1))
        upstream = [tensor.name for tensor in further[len(known) :]]
        wanted = [tensor.name for tensor in masked(known, path[order])]
        program = gradients(program, upstream, wanted, estimates)
    return _without_empty_inputs(program, estimates) if len(path) > backward else program


def _without_empty_inputs(program: Program, estimates: Estimates) -> Program:
    """A derivative reads a tensor's nearest element where it needs none, and these have none."""
    if 0 not in estimates.sizes.values():
        return program
    empty = {
        name
        for name, source in program.inputs.items()
        if any(estimates.interval(span.extent, {})[1] <= 0 for span in source.box)
    }

    def zero(e: Expr) -> Expr:
        return const(0, e.type) if e.op == "load" and e.detail[0] in empty else e

    program = replace(program, outputs=tuple(output.transform(zero) for output in program.outputs))
    return rewrite(program, lambda builder, _, stage: builder.define(stage.transform(zero)))
