"""Brings expressions to a canonical form without changing any value, NaN and -0.0 included.

An index becomes a sorted sum of multiples, and a comparison of indices becomes `0 <= sum`. So two
spellings of one index are one object, and analyses read coefficients instead of matching trees.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    apply,
    bits,
    conjuncts,
    const,
    is_const,
    is_float,
    limits,
    node,
    replace,
    walk,
)


class Linear(NamedTuple):
    terms: dict[Expr, int]  # Each atom's coefficient, never zero.
    offset: int

    def plus(self, other: "Linear", factor: int = 1) -> "Linear":
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * coefficient
        return Linear({a: c for a, c in terms.items() if c}, self.offset + factor * other.offset)

    def expr(self) -> Expr:
        ordered = sorted(self.terms.items(), key=lambda term: (term[1] < 0, term[0].order))
        parts = [atom if factor == 1 else atom * factor for atom, factor in ordered]
        if self.offset or not parts:
            parts.append(const(self.offset))
        return functools.reduce(operator.add, parts)


_NOTHING = Linear({}, 0)


@functools.lru_cache(1 << 16)
def linear(index: Expr) -> Linear:
    """Of an index whose arguments are simplified."""
    if index.op == "const":
        return Linear({}, index.detail)
    if index.op in ("add", "sub"):
        return linear(index.args[0]).plus(linear(index.args[1]), 1 if index.op == "add" else -1)
    if index.op == "mul":
        for factor, other in (index.args, index.args[::-1]):
            if factor.op == "const":
                return _NOTHING.plus(linear(other), factor.detail)
    return Linear({index: 1}, 0)


def constant_of(index: Expr) -> int | None:
    index = simplify(index)
    return index.detail if index.op == "const" else None


_simplified: dict[Expr, Expr] = {}


def simplify(root: Expr) -> Expr:
    if root in _simplified:
        return _simplified[root]
    for expression in walk([root], lambda e: () if e in _simplified else e.args):
        if expression not in _simplified:
            result = _rewrite(expression.with_args(_simplified[a] for a in expression.args))
            _simplified[expression] = _simplified[result] = result
    return _simplified[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return simplify(replace(root, replacements))


def _rewrite(e: Expr) -> Expr:
    if e.args and all(a.op == "const" for a in e.args) and (folded := _fold(e)) is not None:
        return folded
    if e.op in ("and", "or", "not"):
        return _logic(e)
    if e.op == "select":
        return _select(e, *e.args)
    if e.op == "mux" and e.args[0].op == "const":
        choices = e.args[1:]
        return choices[e.args[0].detail if 0 <= e.args[0].detail < len(choices) else -1]
    if e.op == "cast":
        return _cast(e, e.args[0])
    if e.op == "guard" and e.args[0] is TRUE:
        return TRUE
    if e.op == "unrank" and e.args[0].op == "rank":
        return e.args[0].args[0]
    if is_float(e.type):
        if e.op in ("mul", "div", "pow") and is_const(e.args[1], 1):
            return e.args[0]
        return e.args[1] if e.op == "mul" and is_const(e.args[0], 1) else e
    if e.type == INDEX and e.op in ("add", "sub", "mul"):
        return linear(e).expr()
    # The rest assumes that nothing overflows, which data cannot promise.
    return _index(e) if e.args and e.args[0].type == INDEX and not e.data else e


def _euclidean_quotient(a: int, b: int) -> int:
    return (a - a % abs(b)) // b if b else 0


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "min": min,
    "max": max,
    "clamp": lambda value, low, high: max(min(value, high), low),
}
_INTEGER_FOLDS: dict[str, Callable[..., Any]] = _FOLDS | {
    "div": _euclidean_quotient,
    "mod": lambda a, b: a % abs(b) if b else 0,
}
_FLOAT_FOLDS: dict[str, Callable[..., Any]] = _FOLDS | {
    "div": operator.truediv,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": lambda value: math.sqrt(value) if value > 0 else math.nan,
}


def _fold(e: Expr) -> Expr | None:
    values, source = [a.detail for a in e.args], e.args[0].type
    if any(is_float(t) and bits(t) == 16 for t in (source, e.type)):
        return None
    if e.op == "cast" and is_float(source) and not is_float(e.type) and e.type != "bool":
        low, high = limits(e.type)
        return const(0 if math.isnan(values[0]) else max(min(values[0], high), low), e.type)
    if e.op == "cast":
        wraps = e.type == INDEX and source.startswith("uint")
        return const((values[0] + 2**31) % 2**32 - 2**31 if wraps else values[0], e.type)
    fold = (_FLOAT_FOLDS if is_float(source) else _INTEGER_FOLDS).get(e.op)
    if fold is None or source == "bool" or not all(map(math.isfinite, values)):
        return None
    signed_zeros = (
        is_float(e.type) and 0 in values and (e.op not in ("min", "max") or not any(values))
    )
    signed_zeros &= e.op == "div" or any(math.copysign(1, value) < 0 for value in values)
    return None if signed_zeros else const(fold(*values), e.type)


def _cast(e: Expr, value: Expr) -> Expr:
    if value.type == e.type:
        return value
    there_and_back = value.op == "cast" and value.args[0].type == e.type
    if there_and_back and is_float(value.type) == is_float(e.type):
        return value.args[0] if bits(value.type) > bits(e.type) else e
    return e


def _select(e: Expr, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or then is otherwise:
        return then
    if condition is FALSE:
        return otherwise
    if (
        condition.op == "or" and then.op == "const" and otherwise.op != "const"
    ):  # "Outside" becomes "inside", a conjunction.
        return simplify(e.with_args((~condition, otherwise, then)))
    if then.op == "select" and then.args[2] is otherwise:
        return node("select", e.type, (simplify(condition & then.args[0]), then.args[1], otherwise))
    return e


def _logic(e: Expr) -> Expr:
    a = e.args[0]
    if e.op == "not":
        if a.op == "const":
            return const(not a.detail, "bool")
        if a.op == "or":
            return simplify(~a.args[0] & ~a.args[1])
        if a.op == "le" and a.args[0].type == INDEX and not a.data:
            return simplify(a.args[1] < a.args[0])
        return a.args[0] if a.op == "not" else e
    if e.op == "or":
        if TRUE in e.args:
            return TRUE
        return e.args[1] if a is FALSE else a if e.args[1] in (FALSE, a) else e
    parts = set(conjuncts(e))
    if FALSE in parts or any(simplify(~part) in parts for part in parts):
        return FALSE
    return functools.reduce(operator.and_, sorted(parts, key=lambda p: p.order) or [TRUE])


_SHIFTS = {"shift_left": "mul", "shift_right": "div"}


def _index(e: Expr) -> Expr:
    if e.op in ("lt", "le", "eq", "min", "max"):
        a, b = e.args
        gap = linear(b).plus(linear(a), -1)
        if e.op in ("min", "max"):
            if not gap.terms:
                return a if (gap.offset >= 0) == (e.op == "min") else b
            return apply(e.op, *sorted(e.args, key=lambda arg: (not arg.variables, arg.order)))
        gap = gap._replace(offset=gap.offset - (e.op == "lt"))
        if not gap.terms:
            return const(gap.offset == 0 if e.op == "eq" else gap.offset >= 0, "bool")
        if e.op == "eq" and gap.terms[min(gap.terms, key=lambda atom: atom.order)] < 0:
            gap = _NOTHING.plus(gap, -1)
        return node("eq" if e.op == "eq" else "le", "bool", (const(0), gap.expr()))
    if e.op in _SHIFTS and e.args[1].op == "const" and 0 <= e.args[1].detail < 30:
        return simplify(apply(_SHIFTS[e.op], e.args[0], 1 << e.args[1].detail))
    if e.op in ("div", "mod") and e.args[1].op == "const" and e.args[1].detail > 0:
        return _divide(e.op, linear(e.args[0]), e.args[1].detail)
    return e


def _divide(op: str, dividend: Linear, divisor: int) -> Expr:
    whole = {atom: c // divisor for atom, c in dividend.terms.items() if c % divisor == 0}
    quotient = Linear(whole, dividend.offset // divisor)
    rest = dividend.plus(quotient, -divisor)
    if not rest.terms:
        return const(rest.offset) if op == "mod" else quotient.expr()
    if op == "mod":
        return rest.expr() % divisor
    for atom, coefficient in rest.terms.items():
        # Halving eight times is one division, so a pyramid's sizes stay short.
        if atom.op == "div" and coefficient == 1 and 0 < (constant_of(atom.args[1]) or 0) < 1 << 20:
            inner = atom.args[1].detail
            merged = linear(atom.args[0]).plus(rest.plus(linear(atom), -1), inner)
            return quotient.plus(linear(_divide(op, merged, inner * divisor))).expr()
    common = math.gcd(divisor, *rest.terms.values())
    rest = Linear({atom: c // common for atom, c in rest.terms.items()}, rest.offset // common)
    return quotient.plus(linear(rest.expr() // (divisor // common))).expr()
