"""The Program of any derivative of an operator."""

from dataclasses import replace

from ..._spec.operators import DerivativePath, OperatorSpec, masked
from ..._spec.sizes import SHORT, SizeClass
from ..ir.estimates import Estimates
from ..ir.expr import Expr, const
from ..ir.normalize import specialized
from ..ir.program import Builder, Program, rewrite
from .gradients import gradients


def derivative(
    program: Program,
    spec: OperatorSpec,
    path: DerivativePath,
    backward: bool,
    size_class: SizeClass = (),
) -> Program:
    """`program` is the forward pass; or, if `backward`, every first gradient."""
    estimates = Estimates.of_class(program, size_class)
    # The long sizes keep their names, by which the scheduler tells dimensions apart.
    program = specialized(program, {s: n for s, n in estimates.exact.items() if n <= SHORT})
    if backward:
        outputs = iter(program.outputs)
        by_tensor = [next(outputs) if tensor.floating else None for tensor in spec.tensors]
        program = Builder(program.stages).finish(program, filter(None, masked(by_tensor, path[0])))
    for order in range(backward, len(path)):
        known, further = (spec.derivative(path[:end]).tensors for end in (order, order + 1))
        upstream = [tensor.name for tensor in further[len(known) :]]
        wanted = [tensor.name for tensor in masked(known, path[order])]
        program = gradients(program, upstream, wanted, estimates)
    tensors = spec.derivative(path).tensors
    empty = {t.name for t in tensors if any((dim, 0, 0) in size_class for dim in t.dims or ())}
    return _without(program, empty) if empty and len(path) > backward else program


def _without(program: Program, empty: set[str]) -> Program:
    """A derivative reads a tensor's nearest element where it needs none, and these have none."""

    def zero(e: Expr) -> Expr:
        return const(0, e.type) if e.op == "load" and e.detail[0] in empty else e

    program = replace(program, outputs=tuple(output.transform(zero) for output in program.outputs))
    return rewrite(program, lambda builder, _, stage: builder.define(stage.transform(zero)))
