"""The stages behind lang's reductions, and behind lang.scatter."""

import functools
from collections.abc import Sequence

from ....lang._evaluator import Reduction
from ...ir.expr import INDEX, Expr, apply, bits, cast, const, is_float, limits, node, select
from ...ir.intervals import first
from ...ir.program import axes, identity, own
from ...ir.simplify import simplify, substitute
from .primitives import where
from .scope import Scope
from .values import Value, as_kind, tracer

_COMBINE = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def reduced(scope: Scope, kind: Reduction, loops: Sequence[Expr], term: Value) -> Value:
    """`loops` are variables, the innermost first."""
    if kind == "logsumexp":
        term = term if is_float(term.kind) else as_kind(term, tracer().dtype)
        top = _folded(scope, "amax", loops, term.detach())
        shift = where(top.isinf(), 0, top)
        return _folded(scope, "sum", loops, (term - shift).exp()).log() + shift  # type: ignore[no-any-return]
    if kind in ("sum", "prod"):
        return _folded(scope, kind, loops, term if is_float(term.kind) else as_kind(term, "int64"))
    if _is_even(scope, loops):
        scope.require(
            _count(scope, loops) > 0, f"lang.{kind} needs at least one term.", around=loops
        )
    number = as_kind(term, "uint8") if term.kind == "bool" else term
    return as_kind(_folded(scope, kind, loops, number), term.kind)


def _folded(scope: Scope, kind: Reduction, loops: Sequence[Expr], term: Value) -> Value:
    if not loops:
        return term
    op = _COMBINE[kind]
    initial = const(1, term.kind) if kind == "prod" else identity(op, term.kind)
    step = apply(op, own((), term.kind), cast(term.kind, term.expr))
    return Value(scope.updated(f"lang.{kind}", (), (initial,), loops, (), (step,))[0])


def _is_even(scope: Scope, loops: Sequence[Expr]) -> bool:
    return all(scope.steps[v] == scope.hulls[v] for v in loops)


def _count(scope: Scope, loops: Sequence[Expr]) -> Expr:
    lengths = (apply("max", scope.steps[v].extent, 0) for v in loops)
    return simplify(functools.reduce(Expr.__mul__, lengths))


def best(
    scope: Scope, caller: str, loops: Sequence[Expr], term: Value, count: int, largest: bool
) -> tuple[list[Value], list[Value]]:
    """One pass keeps the best steps in order. Their terms are computed again, for the gradient."""
    if not _is_even(scope, loops[:-1]):
        raise TypeError(f"{caller}: only its first lang.range may have ends that vary")
    if _is_even(scope, loops):
        scope.require(
            _count(scope, loops) >= count, f"{caller} needs at least {count} terms.", around=loops
        )
    key = as_kind(term, "uint8" if term.kind == "bool" else term.kind).detach()
    nan_wins = largest or caller == "lang.argmin"
    is_held = term.expr.op == "load" and term.expr.detail[0] not in scope.builder.stages
    if is_held and nan_wins and count == len(loops) == 1 and _is_even(scope, loops):
        return _first_best(scope, loops[0], term, key, largest)
    is_ranked = count > 1 and is_float(key.kind)
    plain = cast(key.kind, key.expr)
    compared = _ranked(plain, largest) if is_ranked else plain
    candidate, width = (compared, *loops), 1 + len(loops)
    before = [simplify(scope.hulls[v].low - 1) for v in loops]  # Marks a slot that is still empty.
    slots = [
        tuple(own((), e.type, rank * width + i) for i, e in enumerate(candidate))
        for rank in range(count)
    ]
    beats = [
        compared < held
        if is_ranked
        else _beats(compared, held, largest, nan_wins) | step.equals(before[0])
        for held, step, *_ in slots
    ]
    values = []
    for rank, slot in enumerate(slots):
        for i, kept in enumerate(slot):
            new = (
                select(beats[rank - 1], slots[rank - 1][i], candidate[i]) if rank else candidate[i]
            )
            values.append(select(beats[rank], new, kept))
    empty = identity("min", compared.type) if is_ranked else const(0, compared.type)
    initial = (empty, *before) * count
    found = scope.updated(caller, (), initial, loops, (), tuple(values))

    terms, places = [], []
    for rank in range(count):
        steps = found[rank * width + 1 : (rank + 1) * width]
        winner = {v: scope.hulls[v].nearest(step) for v, step in zip(loops, steps, strict=True)}
        place = const(0)
        for v in reversed(loops):
            place = place * scope.steps[v].extent + winner[v] - scope.steps[v].low
        value = Value(substitute(term.expr, winner), term.kind)
        if not _is_even(scope, loops):  # There may be too few terms.
            is_empty = steps[0].equals(before[0])
            worst = identity("max" if largest else "min", value.expr.type)
            value = Value(select(is_empty, worst, value.expr), term.kind)
            place = select(is_empty, const(rank), apply("max", place, 0))
        terms.append(value)
        places.append(Value(place, "int64"))
    return terms, places


def _first_best(
    scope: Scope, loop: Expr, term: Value, key: Value, largest: bool
) -> tuple[list[Value], list[Value]]:
    """In two passes, which can run in any order, since the terms need no computing."""
    top, span = _folded(scope, "amax" if largest else "amin", [loop], key).expr, scope.hulls[loop]
    wins = key.expr.equals(top) | ~key.expr.equals(key.expr)
    step = apply("min", own((), INDEX), select(wins, loop, span.high))
    winner = span.nearest(scope.updated("lang.argmax", (), (span.high,), [loop], (), (step,))[0])
    return [Value(substitute(term.expr, {loop: winner}), term.kind)], [
        Value(winner - span.low, "int64")
    ]


def _ranked(key: Expr, largest: bool) -> Expr:
    """An integer that is less for a better float, and never its type's greatest.

    One comparison with each slot then covers NaN, and slots that are empty.
    """
    word = f"int{bits(key.type)}"
    rank = node("rank", word, (key,))
    rank = select(rank.equals(-1), 0, apply("min", rank, limits(word)[1] - 1))  # -0.0 ranks -1.
    return -1 - rank if largest else rank


def _beats(new: Expr, kept: Expr, largest: bool, nan_wins: bool) -> Expr:
    better = new > kept if largest else new < kept
    if not is_float(new.type):
        return better
    new_is_nan, kept_is_nan = (node("is_nan", "bool", (each,)) for each in (new, kept))
    return better | (new_is_nan & ~kept_is_nan if nan_wins else kept_is_nan & ~new_is_nan)


def scattered(
    scope: Scope, shape: Sequence[Expr], loops: Sequence[Expr], place: Sequence[Expr], term: Value
) -> Value:
    """In terms of the axes. `shape`, `loops` and `place` have the innermost first."""
    kind = term.kind if is_float(term.kind) else "int64"
    box, inner = tuple(map(first, shape)), axes(len(shape))
    # A loop that is the index of a whole axis becomes that axis, where no two steps collide.
    pure = {
        index: axis
        for index, axis, span in zip(place, inner, box, strict=True)
        if index in loops and scope.steps[index] == span
        if not any(index in end.variables for v in loops for end in scope.steps[v])
        if not any(index in other.variables for other in place if other is not index)
        if place.count(index) == 1
    }
    index = tuple(substitute(each, pure) for each in place)
    total = own(index, kind) + cast(kind, substitute(term.expr, pure))
    rest = [v for v in loops if v not in pure]
    return Value(scope.updated("lang.scatter", box, (const(0, kind),), rest, index, (total,))[0])
