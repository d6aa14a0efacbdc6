"""An operator's Program: from its function's trace, its generator, or its package."""

from dataclasses import replace
from typing import Any

from ..._spec.operators import DRAWN_KEYS, OperatorSpec
from ..binding import dtypes, targets
from ..binding.interface import Interface
from ..errors import BuildError, Refusal
from ..ir.batching import batched
from ..ir.expr import Expr, walk
from ..ir.normalize import normalize, without_float16
from ..ir.program import Program
from ..ir.serialization import deserialized
from .declaration import Declaration
from .generators.running import Formula, formula_of, written_spec

_READS = ("load", "self")


def read(declaration: Declaration, backward: bool, dtype: str, target: Any, rank: int) -> Formula:
    if declaration.programs:
        program = _carried(declaration, backward, dtype, target)
        return Formula(_of_rank(program, declaration.spec, rank), scheduled=False)
    formula = as_written(declaration, backward, dtype, target, rank)
    if not formula.keys <= formula.program.inputs.keys():
        raise BuildError("it draws random numbers for some dtypes or devices, and not for others")
    program, spec = formula.program, declaration.with_every_input
    if any(argument.dtype == "float16" for argument in (*spec.tensors, *spec.outputs)):
        program = without_float16(program)
    program = normalize(program)
    if declaration.spec.strided:
        _check_pointwise(program)
    return replace(formula, program=program)


def as_written(
    declaration: Declaration, backward: bool, dtype: str, target: Any, rank: int
) -> Formula:
    """Before it is normalized."""
    interface = Interface(written_spec(declaration.spec, backward), dtypes.computed_in(dtype), rank)
    if declaration.is_function and not backward:
        program = _of_rank(declaration.traces[interface.dtype], declaration.spec, rank)
        return Formula(program, False, frozenset(program.inputs.keys() & {DRAWN_KEYS}))
    return formula_of(declaration, backward, interface, target)


def essence(declaration: Declaration, program: Program) -> Program:
    """What names a formula. A function's checks follow from it, and quote its file and lines."""
    return replace(program, requirements=()) if declaration.is_function else program


def _of_rank(program: Program, spec: OperatorSpec, rank: int) -> Program:
    """A pointwise operator's trace has no dimension, and its package's Program has one."""
    tensors = [name for name, source in program.inputs.items() if source.contents is None]
    for axis in range(len(program.outputs[0].box), rank) if spec.pointwise else ():
        program = batched(program, f"D{axis}", tensors)
    return program


def _carried(declaration: Declaration, backward: bool, dtype: str, target: Any) -> Program:
    """What the generator gave for this target, when its package was built."""
    dtype = declaration.spec.kernel_dtype(dtype)
    texts = {k.target: t for k, t in declaration.programs.items() if k[1:3] == (backward, dtype)}
    if (text := texts.get(targets.variant_of(target))) is None:
        raise Refusal(f"its package holds no formula for {dtype} on {targets.variant_of(target)}")
    return deserialized(text)


def _check_pointwise(program: Program) -> None:
    """The launcher reorders, merges and splits dimensions, so coordinates mean nothing."""
    whole = program.outputs[0].box
    for stage in program.every_stage():
        spanning = {axis for axis, span in zip(stage.axes, stage.box, strict=True) if span in whole}
        uses: list[Expr] = list(stage.expressions())
        if stage.update:
            uses = [use for use in uses if use not in stage.update.place]
        for e in walk(uses, lambda e: [a for a in e.args if a.op != "var" or e.op not in _READS]):
            reads_input = e.op == "load" and e.detail[0] in program.inputs
            if reads_input and program.inputs[e.detail[0]].contents is None:
                misused = [stage.ranges.get(i) for i in e.args] != list(whole)
            else:
                misused = (
                    e in spanning or e.op == "size" or (reads_input and bool(spanning & {*e.args}))
                )
            if misused:
                raise BuildError(
                    f"'{stage.label}' uses coordinates, but an operator with a [...] signature "
                    "must index its buffers with hl._ alone; name the dimensions instead"
                )
