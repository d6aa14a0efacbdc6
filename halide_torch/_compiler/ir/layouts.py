"""Restates a Program for tensors whose dimensions lie in another order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ..._spec.operators import Arrangement, Layout
from .expr import Expr, node
from .program import Program, Stage, at, axes

_Item = TypeVar("_Item")


def _moved(items: Sequence[_Item], arrangement: Arrangement) -> tuple[_Item, ...]:
    """They are innermost first, and `order` is in torch's terms."""
    return tuple(items[len(items) - 1 - dim] for dim in reversed(arrangement.order))


def rearranged(program: Program, tensors: Sequence[str], layout: Layout) -> Program:
    if not layout:
        return program
    given = dict(zip(tensors, layout, strict=False))

    def change(e: Expr) -> Expr:
        if e.op not in ("load", "stride") or not (arrangement := given.get(e.detail[0])):
            return e
        if e.op == "load":
            return e.with_args(_moved(e.args, arrangement))
        axis = _moved(range(len(arrangement.order)), arrangement).index(e.detail[1])
        return node(e.op, e.type, detail=(e.detail[0], axis))

    def output(stage: Stage, arrangement: Arrangement) -> Stage:
        old = _moved(range(len(stage.box)), arrangement)
        point = [axes(len(old))[old.index(d)] for d in range(len(old))]
        values = tuple(at(value, point) for value in stage.values)
        return replace(stage, box=_moved(stage.box, arrangement), values=values)

    inputs = {
        name: replace(source, box=_moved(source.box, given[name]), packed=given[name].packed)
        if name in given
        else source
        for name, source in program.inputs.items()
    }
    program = program.map(lambda stage: stage.transform(change))
    outputs = tuple(map(output, program.outputs, layout[len(tensors) :]))
    return replace(program, inputs=inputs, outputs=outputs)
