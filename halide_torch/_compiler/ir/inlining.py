"""Moves a stage's computation to the places that read it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .expr import Expr, transform, walk
from .expr import replace as replaced
from .intervals import Ranges
from .program import Builder, Stage, Values, at, axes, own
from .simplify import simplify


def in_loop_order(variables: frozenset[Expr], ranges: Ranges) -> list[Expr]:
    return [variable for variable in ranges if variable in variables]


def reindexed(builder: Builder, stage: Stage, index: Sequence[Expr], ranges: Ranges) -> Values:
    """A pointwise stage's values at `index`, from a copy whose axes are the reader's variables."""
    if not stage.update:
        return tuple(at(value, index) for value in stage.values)
    used = frozenset().union(*(e.variables for e in stage_inputs(stage)))
    pairs = [(axis, i) for axis, i in zip(stage.axes, index, strict=True) if axis in used]
    variables = in_loop_order(frozenset().union(*(i.variables for _, i in pairs)), ranges)
    new_axes = axes(len(variables))
    renaming = dict(zip(variables, new_axes, strict=True))
    moved: dict[Expr, Expr] = {axis: replaced(i, renaming) for axis, i in pairs}
    for component, value in enumerate(stage.values):
        moved[own(stage.axes, value.type, component)] = own(new_axes, value.type, component)
    copy = stage.map(lambda value: replaced(value, moved))
    assert copy.update
    box = tuple(ranges[variable] for variable in variables)
    copy = replace(copy, box=box, update=replace(copy.update, place=new_axes))
    return tuple(at(value, variables) for value in builder.define(copy))


def stage_inputs(stage: Stage) -> list[Expr]:
    """The variables that a pointwise stage's values depend on."""
    assert stage.update
    roots = (*stage.values, stage.update.where, *stage.update.values)
    return [e for e in walk(roots, lambda e: () if e.op == "self" else e.args) if e.op == "var"]


def inlined_into(builder: Builder, reader: Stage, chosen: Callable[[Expr], bool]) -> Stage:
    """The chosen loads, of pointwise stages in `builder`, are computed where they stand."""

    def inline(e: Expr) -> Expr:
        if e.op != "load" or e.detail[0] not in builder.stages or not chosen(e):
            return e
        index = tuple(map(simplify, e.args))
        name, component = e.detail
        return reindexed(builder, builder.stages[name], index, reader.ranges)[int(component)]

    return reader.map(lambda value: transform(value, inline))
