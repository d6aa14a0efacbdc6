"""Checks that each index stays in its axis, and says where it does not."""

from typing import Any

from ...ir.expr import BOUNDARIES, INDEX, Expr, apply, cast, const, is_float, transform
from ...ir.intervals import Analysis, first
from ...ir.magnitudes import is_exact
from ...ir.simplify import simplify
from .scope import Scope
from .values import Value, as_kind, as_value

_CURES = {
    "read": "or read lang.pad(array); torch.where computes both of its sides.",
    "written": "and add 0 for the entries that lie outside.",
}
_FOLDS = {"reflect": "mirror_interior", "circular": "wrap"}


def as_integer(what: str, given: Any) -> Expr:
    value = as_value(given)
    if is_float(value.kind) or value.kind == "bool":
        raise TypeError(f"{what} needs an integer, got {value.kind}. Use // or .long().")
    return _narrowed(as_kind(value, "int64").expr)


def _narrowed(e: Expr) -> Expr:
    """As an index, if it has a bound: sums of those are what the compiler can analyse."""
    if e.type == INDEX or not is_exact(e):
        return e
    if e.op in ("add", "sub", "mul"):
        return simplify(apply(e.op, *map(_narrowed, e.args)))
    return simplify(
        cast(INDEX, e.args[0] if e.op == "cast" and not is_float(e.args[0].type) else e)
    )


def folded(index: Value, size: Value, mode: str) -> Value:
    place = as_integer("lang.pad", index)
    ends = (cast(place.type, end) for end in first(size.expr))
    return Value(apply(_FOLDS.get(mode, "clamp"), place, *ends), "int64")


def checked(scope: Scope, axis: str, index: Expr, size: Expr, use: str) -> Expr:
    """It stays inside even at points that no step visits, where a stage may still be computed."""
    low, high = whole = first(size)
    cure = f"Clamp the index, {_CURES[use]}"

    def with_an_element(e: Expr) -> Expr:
        """`clamp(0, N - 1)` gives -1 for an empty axis, which no index can read anyway."""
        ends = {simplify(cast(e.type, end)) for end in whole} if e.op == "min" else None
        return const(0, e.type) if ends == set(e.args) else e

    index = simplify(transform(index, with_an_element))
    core = index.args[0] if index.op == "cast" else index
    if core.op in BOUNDARIES and [simplify(cast(INDEX, end)) for end in core.args[1:]] == [*whole]:
        scope.require(size > 0, f"{axis} is empty, and is {use}.")
        return cast(INDEX, index)
    least, most = span = scope.extremes(index)
    if not span.bounded:
        raise IndexError(
            f"{axis} is {use} at an index that has no bound. Clamp it, as in "
            f"a[ids[i].clamp(0, N - 1)], {_CURES[use]}"
        )
    hulls = [scope.hulls[loop.index.expr] for loop in scope.loops]
    has_steps, analysis = [simplify(each.low <= each.high) for each in hulls], Analysis({}, 1)
    if not index.data and all(analysis.proves(fact) for fact in has_steps):
        if analysis.proves(least < 0):
            raise IndexError(
                f"{axis} is {use} before its start. No index counts from the end. {cure}"
            )
        if analysis.proves(most > high):
            raise IndexError(f"{axis} is {use} past its end. {cure}")
    scope.require(
        simplify((least >= low) & (most <= high)),
        *(f"{axis} has", size, f"elements, and is {use} from", least, "to", most, f"- {cure}"),
    )
    everywhere, plain = Analysis(scope.hulls).span(index), Analysis({})
    if plain.at_most(low, everywhere.low) and plain.at_most(everywhere.high, high):
        return cast(INDEX, index)
    return cast(INDEX, apply("clamp", index, *(cast(index.type, end) for end in whole)))
