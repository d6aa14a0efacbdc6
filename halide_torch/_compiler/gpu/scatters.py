"""A GPU's scatters: atomic, in private copies where many collide, or the same on every run."""

import functools
import math
from collections.abc import Container
from dataclasses import replace

from ..ir.costs import steps
from ..ir.estimates import Estimates
from ..ir.expr import Expr, apply, bits, cast, const, is_float, load, node, select, var
from ..ir.folds import Fold
from ..ir.intervals import Span, first
from ..ir.program import Box, Stage, Values, at, put
from ..ir.simplify import simplify
from ..ir.stages import Stages
from ..rewrites.scatters import in_memory_order, with_inner_sum
from ..rewrites.setting import Setting
from ..rewrites.sums import GROUP, widened

_SERIAL_STEPS = 16
_FEW_PLACES, _MOST_COPIES = 1 << 14, 256
_LIMB = 31  # Bits. So 2**31 terms fit in an int64.


def is_atomic(stage: Stage, estimates: Estimates) -> bool:
    """Whether its update's steps go to many threads. There are no narrow atomics."""
    update = stage.update
    if not update or not update.combine or bits(stage.values[0].type) < 32:
        return False
    if math.prod(map(estimates.most, update.loops)) <= _SERIAL_STEPS:
        return False
    # Pure axes give it threads already, so what is likely a short margin may stay in order.
    margin = update.pure and not any(index.data for index in update.place)
    return not (margin and estimates.points(update.loops) <= _SERIAL_STEPS)


def with_scatters_arranged(stages: Stages, setting: Setting) -> Stages:
    result: Stages = {}
    for name, stage in stages.items():
        update = stage.update
        if update and is_atomic(stage, setting.estimates):
            stage = with_inner_sum(in_memory_order(stage, update), setting)
            if update.combine == "add" and is_float(stage.values[0].type):
                result |= (
                    _repeatable(name, stage)
                    if setting.deterministic
                    else _summed(name, stage, setting.estimates)
                )
                continue
        result[name] = stage
    return result


def _summed(name: str, stage: Stage, sizes: Estimates) -> Stages:
    """Where many terms may land on each point, they are added in float64."""
    update, points = stage.update, sizes.points(stage.box)
    assert update
    crowd, is_known = (
        steps(stage, sizes) / points,
        all(sizes.most(s) < math.inf for s in update.loops),
    )
    if crowd <= GROUP and is_known:
        return {name: stage}
    if crowd <= GROUP and sizes.informed:
        return _as_the_call_needs(name, stage, sizes)
    (term,), totals, copy = update.values, f"{name}.totals", var(f"{name}.copy")
    copies = int(min(_FEW_PLACES / points, crowd / GROUP, _MOST_COPIES)) if is_known else 0
    box, place, loops = stage.box, update.place, {}
    if copies > 1:
        loops[copy] = first(copies := 1 << copies.bit_length() - 1)
        longest = max(update.counters, key=lambda counter: sizes.extent(stage.ranges[counter]))
        box, place = (*box, loops[copy]), (*place, simplify(longest % copies))
    inner = replace(update, place=place, values=(widened(term),))
    (total,) = Fold.over(loops, [load(totals, (*stage.axes, *loops), "float64")], "add")
    sums = Stage(box, (const(0, "float64"),), inner, label=stage.label)
    return {totals: sums, name: _after(stage, cast(term.type, total))}


def _as_the_call_needs(name: str, stage: Stage, sizes: Estimates) -> Stages:
    """Both ways. The one that a call's sizes do not need has no steps, and next to no buffer."""
    update = stage.update
    assert update

    def count(box: Box) -> Expr:
        return functools.reduce(Expr.__mul__, (cast("float64", span.extent) for span in box))

    is_crowded = count((*update.loops, *(stage.box[d] for d in update.pure))) > count(
        (first(GROUP), *stage.box)
    )
    free = next(d for d, span in enumerate(update.loops) if sizes.most(span) == math.inf)

    def only_if(runs: Expr) -> Box:
        low, high = update.loops[free]
        return put(update.loops, free, Span(low, simplify(select(runs, high, low - 1))))

    box = tuple(Span(low, select(is_crowded, high, low)) for low, high in stage.box)

    def inside(index: Values, spared: Container[int] = ()) -> Values:
        pairs = enumerate(zip(index, box, strict=True))
        return tuple(i if d in spared else apply("clamp", i, *span) for d, (i, span) in pairs)

    place, (term,) = inside(update.place, update.pure), update.values
    inner = replace(update, loops=only_if(is_crowded), place=place, values=(widened(term),))
    total = cast(term.type, load(f"{name}.totals", inside(stage.axes), "float64"))
    return {
        f"{name}.totals": Stage(box, (const(0, "float64"),), inner, label=stage.label),
        name: replace(_after(stage, total), update=replace(update, loops=only_if(~is_crowded))),
    }


def _after(stage: Stage, total: Expr) -> Stage:
    values = Fold({}, stage.values, (), combine="add").including_initial((total,))
    return replace(stage, values=tuple(map(simplify, values)), update=None)


def _repeatable(name: str, stage: Stage) -> Stages:
    """Integers add up alike in any order. Each point's unit is set by its largest term."""
    update = stage.update
    assert update
    (term,), stages = update.values, dict[str, Stage]()
    is_finite, wide = node("is_finite", "bool", (term,)), cast("float64", term)

    def scattered(role: str, value: Expr, combine: str = "add", where: Expr = is_finite) -> Expr:
        inner = replace(
            update, values=(value,), where=simplify(update.where & where), combine=combine
        )
        stages[f"{name}.{role}"] = replace(stage, values=(const(0, value.type),), update=inner)
        return load(f"{name}.{role}", stage.axes, value.type)

    exponent = cast("int32", node("reinterpret", "int64", (wide,)) // 2**52 % 2048)
    top = scattered("exponents", exponent, "max")
    # Infinities and NaN add up alike in any order too. The swaps of a maximum show that.
    rising = scattered("rising", select(term < 0, const(0, term.type), term), "max", ~is_finite)
    falling = scattered("falling", term, "min", ~is_finite & (term < 0))
    left, total = _scaled(wide, 1022 + _LIMB - at(top, update.place)), const(0, "float64")
    for limb in range(bits(term.type) // 32):
        whole = apply("round", left)
        total += cast("float64", scattered(f"limb{limb}", cast("int64", whole))) * 2.0 ** (
            -_LIMB * limb
        )
        left = (left - whole) * 2.0**_LIMB
    result = cast(term.type, _scaled(total, top - 1022 - _LIMB)) + (rising + falling)
    return stages | {name: _after(stage, result)}


def _scaled(value: Expr, power: Expr) -> Expr:
    """In two steps, since 2**power itself may not be a float64."""
    halves: Values = (power // 2, power - power // 2)
    for half in halves:
        value = apply(
            "product", value, node("reinterpret", "float64", (cast("int64", half + 1023) * 2**52,))
        )
    return value
