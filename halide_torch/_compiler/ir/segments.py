"""A segment is a range with both ends from data, such as a sparse matrix's row.

A table over rows and steps is needed only within each row's segment, so it never gets a buffer.
"""

from collections.abc import Iterable
from dataclasses import replace

from .expr import Expr, conjuncts, every, load, transform, walk
from .expr import replace as replaced
from .folds import limited_by_data
from .inlining import reindexed
from .program import Builder, Program, Stage, at, axes


def with_tables_in_segments(program: Program) -> Program:
    """Each gets a copy under its reader's condition, which its gradient then inherits."""
    stages: dict[str, Stage] = {}
    for name, stage in program.stages.items():
        for step, within in _segments(stage.update.where).items() if stage.update else ():
            if step not in stage.axes:
                stage = _reading_within(name, stage, step, within, stages)
        stages[name] = stage
    return replace(program, stages=stages)


def tables_in_segments(program: Program) -> set[str]:
    """Those copies, their cotangents, and all that keeps their axis of steps."""
    steps: dict[str, set[int]] = {}
    for name, stage in program.stages.items():
        conditions = [e.args[0] for e in walk(stage.expressions()) if e.op == "select"]
        conditions += [stage.update.where] if stage.update else []
        found = {step for condition in conditions for step in _segments(condition)}
        found |= {e.args[d] for e in stage.loads() for d in steps.get(e.detail[0], ())}
        if stage.is_pointwise and found & {*stage.axes}:
            steps[name] = {d for d, axis in enumerate(stage.axes) if axis in found}
    return set(steps)


def _segments(where: Expr) -> dict[Expr, Expr]:
    """For each variable that is held to one, the condition that does so."""
    found = {}
    for step, rows in limited_by_data(where).items():
        tests = [c for c in conjuncts(where) if step in limited_by_data(c)]
        if rows and len({test.args[0] is step for test in tests}) == 2:
            found[step] = every(tests)
    return found


def _reading_within(
    name: str, stage: Stage, step: Expr, within: Expr, stages: dict[str, Stage]
) -> Stage:
    """Adds the copies to `stages`."""

    def change(e: Expr) -> Expr:
        source = stages.get(e.detail[0]) if e.op == "load" else None
        if not (source and source.is_pointwise and _is_a_table(e.args, step, within)):
            return e
        if not source.update:
            return transform(at(source.values[e.detail[1]], e.args), change)
        builder = Builder()
        read = reindexed(builder, source, e.args, stage.ranges)[e.detail[1]]
        if not within.variables <= {*read.args}:
            return e
        table, label = builder.stages[read.detail[0]], f"{name}.within{len(stages)}"
        assert table.update
        names = dict(zip(read.args, axes(len(read.args)), strict=True))
        inside = replaced(within, names)
        table = replace(table, update=replace(table.update, where=inside & table.update.where))
        table = _reading_within(f"{label}.", table, names[step], inside, stages)
        stages[label] = table
        return load(label, read.args, e.type, e.detail[1])

    return stage.transform(change)


def _is_a_table(index: Iterable[Expr], step: Expr, within: Expr) -> bool:
    """Whether the rows have axes of their own, beside the step's."""
    uses = [i.variables for i in index]
    apart = frozenset[Expr]().union(*(each for each in uses if step not in each))
    return any(step in each for each in uses) and within.variables - {step} <= apart
