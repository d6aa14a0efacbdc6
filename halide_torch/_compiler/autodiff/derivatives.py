"""The Program of any derivative of an operator."""

from ..._spec.operators import DerivativePath, OperatorSpec, batch_symbol, masked, order_of
from ..._spec.sizes import SHORT, SizeClass
from ..ir.batching import batched
from ..ir.estimates import Estimates
from ..ir.expr import size
from ..ir.normalize import specialized, with_positive_sizes, with_zeros_for, without_empty_loops
from ..ir.program import Builder, Program
from ..ir.widths import Widths
from .gradients import gradients


def derivative(
    program: Program,
    spec: OperatorSpec,
    path: DerivativePath,
    backward: bool,
    size_class: SizeClass = (),
    widths: Widths | None = None,
) -> Program:
    """`program` is the forward pass; or, if `backward`, every first gradient."""
    estimates = Estimates.of_class(program, size_class)
    # The long sizes keep their names, by which the scheduler tells dimensions apart.
    constants = {size(symbol): value for symbol, value in estimates.exact.items() if value <= SHORT}
    program = specialized(program, constants)
    if zeros := {size(symbol): 0 for symbol, _, most in size_class if not most}:
        program = without_empty_loops(specialized(program, zeros))
    elif size_class:
        program = with_positive_sizes(program)
    for end, step in enumerate(path, start=1):
        known, further = (spec.derivative(path[:each]).tensors for each in (end - 1, end))
        chosen = [tensor.name for tensor in masked(known, abs(step))]
        floating = [tensor.name for tensor in known if tensor.floating]
        # Until the first derivative is taken, a hand-written one is carried along whole.
        carried = backward and not order_of(path[: end - 1])
        if step < 0:
            upstream = [name for name in program.inputs if carried and name.startswith("grad1_")]
            summed = [name not in chosen for name in floating] if carried else []
            program = batched(program, batch_symbol(path[:end]), chosen + upstream, summed)
            program = specialized(program, constants)
        elif carried:
            outputs = [program.outputs[floating.index(name)] for name in chosen]
            program = Builder(program.stages).finish(program, outputs)
        else:
            program = gradients(
                program, further[len(known) :], chosen, estimates, widths or Widths()
            )
    tensors = spec.derivative(path).tensors
    empty = {t.name for t in tensors if any((dim, 0, 0) in size_class for dim in t.dims or ())}
    # A derivative reads a tensor's nearest element where it needs none, and these have none.
    return with_zeros_for(program, empty) if empty and order_of(path) > backward else program
