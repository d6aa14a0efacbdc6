"""Takes a Program as a generator spelled it, and gives the form that every spelling shares."""

import collections
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace

from .expr import EXTREMES, INDEX, Expr, bits, cast, const, every, is_float, node, select, walk
from .expr import replace as replaced
from .inlining import inlined_into, reindexed
from .intervals import Analysis, Span, first
from .magnitudes import is_exact
from .program import (
    Box,
    Builder,
    Program,
    Stage,
    Update,
    Values,
    at,
    identity,
    own,
    rewrite,
    with_values,
)
from .regions import tidied, with_boxes
from .simplify import constant_of, simplify, substitute


def normalize(program: Program) -> Program:
    """Only the outputs of `program` need boxes."""
    program = rewrite(program, _canonical)
    while unbounded := _unbounded(program):
        program = inlined(program, lambda load: load.detail[0] in unbounded)
    program = with_boxes(program).map(tidied)
    return with_boxes(inlined(program, _in_readers_order(program)))


def specialized(program: Program, values: Mapping[Expr, int]) -> Program:
    """With constants for these sizes and scalars."""
    if not values:
        return program
    return _with_leaves(program, {leaf: const(value, leaf.type) for leaf, value in values.items()})


def with_positive_sizes(program: Program) -> Program:
    """Without what its boxes and indices say for the sake of empty axes."""
    plain, stages, changes = Analysis({}, 1), program.every_stage(), dict[Expr, Expr]()
    ends = (end for stage in stages for span in stage.ranges.values() for end in span)
    for e in walk([*ends, *indices_of(stages)]):
        if e.op in ("min", "max") and e.type == INDEX and not (e.variables or e.data):
            a, b = (substitute(arg, changes) for arg in e.args)
            changes[e] = plain.least(a, b) if e.op == "min" else plain.greatest(a, b)
    changes = {old: new for old, new in changes.items() if old is not new}
    return _with_leaves(program, changes) if changes else program


def _with_leaves(program: Program, constants: Mapping[Expr, Expr]) -> Program:
    def box_of(box: Box) -> Box:
        return tuple(Span(*(substitute(end, constants) for end in span)) for span in box)

    def change(stage: Stage) -> Stage:
        update = stage.update and replace(stage.update, loops=box_of(stage.update.loops))
        stage = replace(stage, box=box_of(stage.box), update=update)
        return tidied(stage.map(lambda value: replaced(value, constants)))

    inputs = {name: replace(i, box=box_of(i.box)) for name, i in program.inputs.items()}
    return replace(program, inputs=inputs).map(change)


def with_constants(program: Program, scalars: Mapping[str, int]) -> Program:
    """For those of them that are bools, or that shape its loops and indices."""
    stages = program.every_stage() if scalars else []
    spans = [span for s in stages for span in (*s.box, *(s.update.loops if s.update else ()))]
    shaping = walk([*indices_of(stages), *(end for span in spans for end in span)])
    bools = (e for stage in stages for e in walk(stage.expressions()) if e.type == "bool")
    leaves = [e for e in (*shaping, *bools) if e.op == "scalar" and e.detail in scalars]
    if not leaves:
        return program
    return normalize(specialized(program, {leaf: scalars[leaf.detail] for leaf in leaves}))


def without_empty_loops(program: Program) -> Program:
    """Halide checks the reads in a loop of no steps too."""

    def is_empty(box: Box) -> bool:
        return any(span.bounded and (constant_of(span.high - span.low) or 0) < 0 for span in box)

    def change(stage: Stage) -> Stage:
        if stage.update and is_empty(stage.update.loops):
            return replace(stage, update=None)
        return stage

    outputs = [
        replace(output, values=(const(0, output.values[0].type),))
        if is_empty(output.box)
        else output
        for output in program.outputs
    ]
    idle = {name: s.initial.values for name, s in program.states.items() if is_empty(s.next.box)}
    program = replace(program.map(change), outputs=tuple(outputs))
    while idle.keys() & program.states.keys():  # One may start from another.
        program = with_values(program, idle)
        idle = {name: program.states[name].initial.values for name in idle.keys() & program.states}
    return with_boxes(with_values(program, {}))


def with_zeros_for(program: Program, inputs: Container[str]) -> Program:
    def zero(e: Expr) -> Expr:
        return const(0, e.type) if e.op == "load" and e.detail[0] in inputs else e

    return with_values(program.map(lambda stage: stage.transform(zero)), {})


def without_float16(program: Program) -> Program:
    """Half types are computed in float32."""

    def widened(e: Expr) -> Expr:
        if e.op == "reinterpret" and bits(e.type) == 16:
            half = e.with_args(
                [cast("float16", e.args[0]) if is_float(e.args[0].type) else e.args[0]]
            )
            return cast("float32", half) if is_float(e.type) else half
        return node(e.op, "float32", e.args, e.detail) if e.type == "float16" else e

    return program.map(lambda stage: stage.transform(widened))


def _canonical(builder: Builder, _: str, stage: Stage) -> Values:
    update = stage.update
    if stage.extern or (stage.pinned and not update):
        return builder.define(stage)
    if update is None:
        return tuple(builder.map(value, stage.ranges, stage.label) for value in stage.values)
    if stage.pinned:  # The buffer is then a copy, so that the update can take any form.
        values = _canonical(builder, _, replace(stage, pinned=False))
        return builder.define(replace(stage, values=values, update=None))
    if any(e.op == "scatter_gather" for e in walk(stage.expressions())):
        return builder.define(stage)
    if not update.loops:
        return _canonical(builder, _, _as_map(stage, update))
    combined = [_combining(update, component) for component in range(len(update.values))]
    if None in combined:
        return _define(builder, stage)
    return tuple(
        _combined(builder, replace(stage, values=(initial,), update=part))
        for initial, part in zip(stage.values, combined, strict=True)
    )


def _define(builder: Builder, stage: Stage) -> Values:
    if stage.is_pointwise:  # This drops the axes that it does not vary along.
        return reindexed(builder, stage, stage.axes, stage.ranges)
    return builder.define(stage)


def _combined(builder: Builder, stage: Stage) -> Expr:
    update = stage.update
    assert update
    (term,) = update.values
    if _may_outgrow_32_bits(stage, term):
        wide = replace(update, values=(cast("int64", term),))
        stage = replace(stage, values=(cast("int64", stage.values[0]),), update=wide)
        return node("total", INDEX, _define(builder, stage))
    if term.op != "rank" or update.combine != "max":
        return _define(builder, stage)[0]
    # ht.math.amax takes the maximum of integers that sort as the floats do.
    update = replace(update, values=term.args, combine="torch_max")
    initial = identity("max", term.args[0].type)
    return node(
        "rank", term.type, _define(builder, replace(stage, values=(initial,), update=update))
    )


def _may_outgrow_32_bits(stage: Stage, term: Expr) -> bool:
    """Of a reduction of indices. Its result is then a `total`: an index that is held in 64 bits."""
    assert stage.update
    if term.type != INDEX or not (is_exact(term) and is_exact(stage.values[0])):
        return False
    if stage.update.combine != "add":
        return any(e.op == "mul" for e in walk([term], lambda e: e.args if is_exact(e) else ()))
    span = Analysis({}).span(term)
    return not term.data and any(end.op != "const" or abs(end.detail) > 1 for end in span)


def _as_map(stage: Stage, update: Update) -> Stage:
    """An update of one step writes no point twice, so it is a choice between old and new."""
    before: dict[Expr, Expr] = {}
    for read in stage.own_reads():
        before[read] = at(stage.values[read.detail], [replaced(i, before) for i in read.args])
    here = every(axis.equals(index) for axis, index in zip(stage.axes, update.place, strict=True))
    pairs = zip(update.values, stage.values, strict=True)
    values = (replaced(select(here & update.where, new, old), before) for new, old in pairs)
    return replace(stage, values=tuple(map(simplify, values)), update=None)


def _reads_own(*roots: Expr) -> bool:
    return any(e.op == "self" for e in walk(roots))


def _combining(update: Update, component: int) -> Update | None:
    """The component as a sum or an extreme of terms that do not depend on it, if it is one."""
    value, where = update.values[component], update.where
    old = own(update.place, value.type, component)
    if value.op == "select" and old in value.args[1:]:
        condition, then, otherwise = value.args
        where &= condition if otherwise is old else ~condition
        value = then if otherwise is old else otherwise
    if value.op in EXTREMES and old in value.args:
        combine, term = value.op, value.args[value.args[0] is old]
    else:
        combine, term = "add", _added_to(old, value) or old
    if value.type == "bool" or _reads_own(term, where, *update.place):
        return None
    return replace(update, values=(term,), where=simplify(where), combine=combine)


def _added_to(old: Expr, value: Expr) -> Expr | None:
    """`value - old`, if `old` is one of the summands of `value`."""
    if value.op not in ("add", "sub"):
        return None
    a, b = value.args
    if a is old:
        return b if value.op == "add" else -b
    if (rest := _added_to(old, a)) is not None:
        return value.with_args((rest, b))
    if value.op == "add" and b is old:
        return a
    rest = _added_to(old, b) if value.op == "add" else None
    return None if rest is None else a + rest


def _unbounded(program: Program) -> set[str]:
    """Stages that no buffer could hold, such as a boundary condition read at places from data."""
    stages = with_boxes(program, pinned=first(1)).stages
    return {
        name
        for name, stage in stages.items()
        if stage.is_pointwise and not all(span.bounded for span in stage.box)
        if any(
            load.detail[0] == name and not all(index.op == "var" for index in load.args)
            for reader in program.every_stage()
            for load in reader.loads()
        )
    }


def inlined(program: Program, chosen: Callable[[Expr], bool]) -> Program:
    builder = Builder(program.stages)
    for name, stage in program.stages.items():
        builder.stages[name] = inlined_into(builder, stage, chosen)
    program = program.with_roots(lambda root: inlined_into(builder, root, chosen))
    return builder.finish(program, program.outputs)


def _in_readers_order(program: Program) -> Callable[[Expr], bool]:
    """`hl.sum` orders its axes as they happen to appear, and `+=` as the author did."""
    uses = collections.defaultdict(set)
    for number, reader in enumerate(program.every_stage()):
        for load in reader.loads():
            uses[load.detail[0]].add((number, load.args))

    def chosen(load: Expr) -> bool:
        stage = program.stages.get(load.detail[0])
        return (
            bool(stage and stage.update and stage.is_pointwise)
            and len(uses[load.detail[0]]) == 1
            and len({index for index in load.args if index.op == "var"}) == len(load.args)
        )

    return chosen


def indices_of(stages: Iterable[Stage]) -> list[Expr]:
    return [
        index
        for stage in stages
        for access in (*(load.args for load in stage.loads()), stage.update and stage.update.place)
        for index in access or ()
    ]
