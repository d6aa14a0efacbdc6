"""Keeps a long float32 running sum in float64, as `torch.cumsum` does on the CPU."""

from dataclasses import replace

from ..ir.estimates import Estimates
from ..ir.expr import Expr, cast, load, node, walk
from ..ir.expr import replace as replaced
from ..ir.program import Program, Stage, own
from .sums import adds_many, widened


def _summands(e: Expr) -> tuple[Expr, ...]:
    return e.args if e.op in ("add", "sub") else e.args[1:] if e.op == "select" else ()


def additive_part(value: Expr, reads: set[Expr]) -> list[Expr]:
    """The nodes through which `value` adds something to these reads, innermost first; or none."""
    found: dict[Expr, None] = {}
    for e in walk([value], _summands):
        if e in reads or any(arg in found for arg in _summands(e)):
            found[e] = None
    return list(found) if any(e.op in ("add", "sub") for e in found) else []


def with_running_sums_widened(program: Program, estimates: Estimates) -> Program:
    stages = {}
    for name, stage in program.stages.items():
        update = stage.update
        long = update and not update.combine and adds_many(update.loops, "add", estimates)
        if long and (wide := _widened(stage)):
            stages[totals := f"{name}.totals"] = wide
            pairs = enumerate(zip(stage.values, wide.values, strict=True))
            values = (cast(v.type, load(totals, stage.axes, w.type, i)) for i, (v, w) in pairs)
            stage = replace(stage, values=tuple(values), update=None)
        stages[name] = stage
    return replace(program, stages=stages)


def _widened(stage: Stage) -> Stage | None:
    update = stage.update
    assert update
    earlier = [e for e in stage.own_reads() if stage.is_pointwise or e.args != update.place]
    sums = {
        component: part
        for component, value in enumerate(update.values)
        if value.type == "float32"
        if (part := additive_part(value, {e for e in earlier if e.detail == component}))
    }
    if not sums:
        return None
    reads: dict[Expr, Expr] = {}
    for e in (e for e in stage.own_reads() if e.detail in sums):
        reads[e] = cast(e.type, own((replaced(i, reads) for i in e.args), "float64", e.detail))
    initial, values = list(stage.values), [replaced(value, reads) for value in update.values]
    for component, part in sums.items():
        wide: dict[Expr, Expr] = {}
        for e in part:
            if e.op == "self":
                wide[e] = reads[e].args[0]
            else:
                kept = [replaced(e.args[0], reads)] * (e.op == "select")
                terms = (wide.get(a) or widened(replaced(a, reads)) for a in _summands(e))
                wide[e] = node(e.op, "float64", (*kept, *terms))
        initial[component] = widened(initial[component])
        values[component] = wide[update.values[component]]
    where, *place = (replaced(e, reads) for e in (update.where, *update.place))
    update = replace(update, place=tuple(place), values=tuple(values), where=where)
    return replace(stage, values=tuple(initial), update=update)
