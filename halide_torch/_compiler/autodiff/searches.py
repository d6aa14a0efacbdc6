"""Narrows a maximum over pairs to the blocks of steps from its first winner's to its last's.

That is nearly always one block, so the gradient does not compute every pair again.
"""

from collections.abc import Container
from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import INDEX, TRUE, Expr, apply, const, load, node, select, walk
from ..ir.intervals import first
from ..ir.program import Program, Stage, Update, axes, identity, own
from ..ir.scans import scans_of, step_of
from ..ir.simplify import simplify, substitute
from .ties import is_extreme, with_gradients

_BLOCK, _FEWEST_STEPS, _FEWEST_RESULTS, _TIMES_THE_TENSORS = 16, 512, 128, 8


def search_name(name: str) -> str:
    return f"{name}.winners"


def worth_narrowing(program: Program, estimates: Estimates, known: Container[str]) -> list[str]:
    """A guess at sizes is not enough, since the gradient gives up a gather for a scatter."""
    tensors = sum(estimates.points(source.box) for source in program.inputs.values())
    in_steps = {name for scan in scans_of(program) for name in step_of(program, scan)}

    def is_long(stage: Stage) -> bool:
        update = stage.update
        if not (update and stage.is_pointwise and len(update.loops) == 1 and update.where is TRUE):
            return False
        results, steps = estimates.points(stage.box), estimates.points(update.loops)
        return (
            all(e.detail in known for e in walk(*update.loops) if e.op in ("size", "scalar"))
            and steps >= _FEWEST_STEPS
            and results >= max(_FEWEST_RESULTS, _TIMES_THE_TENSORS * tensors / steps)
        )

    found = [name for name, s in program.stages.items() if is_extreme(s) and is_long(s)]
    return [name for name in found if name not in in_steps and name in with_gradients(program)]


def with_searches(program: Program, names: Container[str]) -> Program:
    """Every stage keeps its name, by which its result may be saved."""
    stages: dict[str, Stage] = {}
    for name, stage in program.stages.items():
        if name in names and (update := stage.update):
            stages[f"{name}.blocks"] = blocks = _best_of_blocks(stage, update)
            stages[search_name(name)] = _search(f"{name}.blocks", blocks, str(update.combine))
            (step,), (span,) = update.counters, update.loops
            start, end = (load(search_name(name), stage.axes, INDEX, i) for i in (1, 2))
            within = (span.low + start * _BLOCK <= step) & (
                step <= span.low + end * _BLOCK + _BLOCK - 1
            )
            stage = replace(stage, update=replace(update, where=within))
        stages[name] = stage
    return replace(program, stages=stages)


def _best_of_blocks(stage: Stage, update: Update) -> Stage:
    """Its last axis counts the blocks. The last of those may repeat a step."""
    (term,), (step,), (span,) = update.values, update.counters, update.loops
    point = axes(len(stage.box) + 1)
    place = apply("min", span.low + point[-1] * _BLOCK + step, span.high)
    term = apply("detach", substitute(term, {step: place}))
    return replace(
        stage,
        box=(*stage.box, first(simplify((span.extent + _BLOCK - 1) // _BLOCK))),
        values=(identity(str(update.combine), term.type),),
        update=replace(update, loops=(first(_BLOCK),), place=point, values=(term,)),
    )


def _search(name: str, blocks: Stage, combine: str) -> Stage:
    """The best term, and the first and the last block that reach it."""
    *box, numbers = blocks.box
    point, type_ = axes(len(box)), blocks.values[0].type
    update = Update((numbers,), point, ())
    (block,) = update.counters
    term = load(name, (*point, block), type_)
    best, start, end = (own(point, t, i) for i, t in enumerate((type_, INDEX, INDEX)))
    low, high = (term, best) if combine.endswith("min") else (best, term)
    values: tuple[Expr, ...] = (
        apply(combine, best, term),
        # Every term shares in the gradient of a NaN.
        select(node("is_nan", "bool", (term,)), 0, select(low < high, block, start)),
        select(high < low, end, block),
    )
    initial = (blocks.values[0], const(0), const(0))
    return Stage(tuple(box), initial, replace(update, values=values), label=blocks.label)
