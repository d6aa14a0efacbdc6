"""Proves inequalities between indices. Not finding a proof costs speed, never correctness."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TypeAlias

from .expr import INDEX, TRUE, Expr, apply, conjuncts, const
from .simplify import linear, simplify

_MOST_STEPS = 400

_Terms: TypeAlias = dict[Expr, Fraction | int]


class Prover:
    """Replaces each atom of a sum by its worst value, outermost first, until a number is left."""

    def __init__(
        self, ends: Callable[[Expr], tuple[Expr | None, Expr | None]], smallest_size: int
    ) -> None:
        self._ends, self._smallest_size = ends, smallest_size
        self._known: dict[Expr, bool] = {}

    def proves(self, condition: Expr, facts: Iterable[Expr] = ()) -> bool:
        facts = list(facts)
        margins = [fact.args[1] for fact in facts if _is_margin(fact)]

        def follows(part: Expr) -> bool:
            if part.op == "eq" and part.args[0].type == INDEX:
                return self.proves((part.args[1] <= 0) & (part.args[1] >= 0)) and not part.data
            if part.op == "le" and part.data and part.args[0].type == INDEX:
                # Only the ends of an interval are sure not to overflow.
                most, least = self._ends(part.args[0])[1], self._ends(part.args[1])[0]
                return most is not None and least is not None and self.proves(most <= least)
            return _is_margin(part) and any(
                self._nonnegative(simplify(part.args[1] - margin))
                for margin in (const(0), *margins)
            )

        condition = simplify(condition)
        return condition is TRUE or all(p in facts or follows(p) for p in conjuncts(condition))

    def _nonnegative(self, index: Expr) -> bool:
        if index not in self._known:
            self._known[index] = False  # Should the proof come to depend on itself.
            self._known[index] = self._search({}, 0, index, 1, [_MOST_STEPS])
        return self._known[index]

    def _search(
        self,
        others: _Terms,
        offset: Fraction | int,
        added: Expr | None,
        factor: Fraction | int,
        steps: list[int],
    ) -> bool:
        """Whether `others + offset + added * factor`, an integer, cannot be negative."""
        steps[0] -= 1
        if added is None or steps[0] < 0:
            return False
        terms = dict(others)
        for atom, coefficient in linear(added).terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * factor
        terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
        offset += linear(added).offset * factor
        if not terms:
            return offset > -1
        atom = max(terms, key=lambda a: (bool(a.variables), a.height, a.order))
        factor = terms.pop(atom)
        rising = factor > 0

        def holds_with(bound: Expr | None) -> bool:
            return self._search(terms, offset, bound, factor, steps)

        if atom.op == "size":
            return rising and holds_with(const(self._smallest_size))
        if atom.op == "clamp" and not atom.data:
            value, low, high = atom.args
            return holds_with(apply("max", apply("min", value, high), low))
        if atom.op in ("min", "max") and not atom.data:
            return (all if rising == (atom.op == "min") else any)(map(holds_with, atom.args))
        if atom.op == "div" and not atom.data and atom.args[1].op == "const":
            divisor = atom.args[1].detail
            if divisor > 0:
                lost = Fraction(divisor - 1, divisor) * factor * rising
                return self._search(
                    terms, offset - lost, atom.args[0], Fraction(factor, divisor), steps
                )
        if atom.variables or atom.data:
            return holds_with(self._ends(atom)[not rising])
        if atom.op == "select":
            return all(map(holds_with, atom.args[1:]))
        if atom.op == "mod":
            positive = self._nonnegative(simplify(atom.args[1] - 1))
            return holds_with(const(0) if rising else atom.args[1] - 1 if positive else None)
        if atom.op in ("mul", "div") and all(map(self._nonnegative, atom.args)):
            return holds_with(const(0) if rising else atom.args[0] if atom.op == "div" else None)
        return False


def _is_margin(condition: Expr) -> bool:
    """Whether it is `0 <= index`, as the simplifier writes every inequality of indices."""
    return condition.op == "le" and condition.args[0] is const(0) and not condition.data
