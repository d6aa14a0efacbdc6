"""Gives a Program one more dimension, along which it runs once for each item."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from .expr import Expr, const, size
from .intervals import first
from .program import Builder, Program, Stage, Update, axes, counters
from .simplify import substitute


def batched(
    program: Program, symbol: str, inputs: Collection[str], summed: Sequence[bool] = ()
) -> Program:
    """The other inputs are shared. So are the `summed` outputs, which add up all the items'."""
    span, varying = first(size(symbol)), _downstream(program, inputs)

    def longer(stage: Stage) -> Stage:
        item = axes(len(stage.box) + 1)[-1]

        def change(e: Expr) -> Expr:
            varies = e.op == "self" or (e.op == "load" and e.detail[0] in varying)
            return e.with_args((*e.args, item)) if varies else e

        stage = stage.transform(change)
        update = stage.update and replace(stage.update, place=(*stage.update.place, item))
        return replace(stage, box=(*stage.box, span), update=update)

    builder = Builder(program.stages)
    for name, stage in program.stages.items():
        builder.stages[name] = longer(stage) if name in varying else stage
    states = {n: s.map(longer) if n in varying else s for n, s in program.states.items()}
    outputs = list(map(longer, program.outputs))
    for position in (position for position, flag in enumerate(summed) if flag):
        whole, (value,) = program.outputs[position], outputs[position].values
        term = substitute(value, {outputs[position].axes[-1]: counters(1)[0]})
        update = Update((span,), whole.axes, (term,), combine="add")
        total = builder.define(replace(whole, values=(const(0, value.type),), update=update))
        outputs[position] = replace(whole, values=total)
    sources = {
        name: replace(source, box=(*source.box, span)) if name in inputs else source
        for name, source in program.inputs.items()
    }
    return builder.finish(replace(program, inputs=sources, states=states), outputs)


def _downstream(program: Program, inputs: Collection[str]) -> set[str]:
    """A scan's states vary together."""
    found = program.downstream(inputs)
    scans = {state.scan for name, state in program.states.items() if name in found}
    others = {name for name, state in program.states.items() if state.scan in scans} - found
    return _downstream(program, found | others) if others else found
