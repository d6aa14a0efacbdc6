"""Fused multiply-add on a CPU, which Halide gives only to arithmetic that is not strict.

So the target is not strict, and every definition is, but for a sum of products at its root. LLVM
takes it that such a sum is never NaN, and likewise a conversion between floats. Their results pass
through a zero that it cannot see, so that no test of them is dropped.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import halide as hl
import numpy as np

from ..ir.costs import work
from ..ir.expr import Expr, bits, const, is_float, walk
from ..ir.program import Program

# These convert between floats inside, or are left to Halide, which would lose their NaN.
_SPOILERS = ("pow", "mod", "sin", "cos", "lerp", "absd", "saturating_cast")
_LARGEST_TREE = 400_000  # hl.strict_float visits a shared node once for each way to it.
_COPIES = {"result": 0, "exp": 24, "torch_exp": 24, "sigmoid": 50, "tanh": 110}  # Ways to operands.


def gains_from_fusing(program: Program, target: Any) -> bool:
    stages, sizes = program.every_stage(), dict[Expr, float]()
    for e in walk(e for stage in stages for e in stage.expressions()):
        copies = _COPIES.get(e.op, 1 if work(e) <= 1 else 4)
        sizes[e] = 1 + work(e) + copies * sum(sizes[arg] for arg in e.args)
    floats = [e for e in sizes if is_float(e.type)]
    return (
        target.has_feature(hl.TargetFeature.FMA)
        and any(map(_is_product, floats))
        and max(sizes.values()) <= _LARGEST_TREE
        and not any(stage.extern for stage in stages)
        and not any(e.op in _SPOILERS or "fast_" in e.op or bits(e.type) < 32 for e in floats)
    )


def _is_product(e: Expr) -> bool:
    """Halide would fold a product with a constant 0 or infinity, whatever the other factor is."""
    if e.op not in ("mul", "scale", "meet") or not is_float(e.type):
        return False
    choices = walk(e.args, lambda each: each.args[1:] if each.op in ("select", "mux") else ())
    return all(0 < abs(c.detail) < math.inf for c in choices if c.op == "const")


def _terms(e: Expr) -> list[tuple[str, Expr]]:
    """Of a chain of sums, in order, each with the operation that takes it in."""
    if e.op == "add" and e.args[0].op == "state" and is_float(e.type):  # A sum's order is ours.
        return [("add", e.args[0]), *_terms(e.args[1])]
    terms = []
    while e.op in ("add", "sub") and is_float(e.type):
        terms.append((e.op, e.args[1]))
        e = e.args[0]
    return [("add", e), *reversed(terms)]


def products_in(e: Expr) -> int:
    """Those at its root that can be fused. Halide would cancel equal terms, or gather them."""
    terms = [term for _, term in _terms(e)]
    leaves = [leaf for t in terms for leaf in ({*t.args} if _is_product(t) else [t])]
    is_plain = len(set(leaves)) == len(leaves) and all(t.op != "const" for t in terms)
    return sum(map(_is_product, terms)) if len(terms) > 1 and is_plain else 0


def fused(e: Expr, strict: Callable[[Expr], Any], zero: Any, counters: Collection[Expr]) -> Any:
    def masked(value: Expr, by: Expr) -> Any:
        """LLVM would jump on a test that all lanes share, so each lane gets a 0 of its own."""
        lanes = sum(map(strict, sorted(value.variables - {*counters}, key=lambda v: v.order)), zero)
        word = hl.cast(hl.Int(bits(by.type)), zero & lanes)
        vanishes = hl.strict_float(strict(by) == hl.reinterpret(strict(by).type(), word))
        return hl.select(vanishes, strict(const(0, value.type)), strict(value))

    def product(op: str, a: Expr, b: Expr) -> Any:
        """A mask goes on the other factor, so that the product is a plain one."""
        return (masked(a, b) if op == "meet" else strict(a)) * (
            strict(b) if op == "mul" else masked(b, a)
        )

    total = None
    for op, term in _terms(e):
        value = product(term.op, *term.args) if _is_product(term) else strict(term)
        total = value if total is None else total + value if op == "add" else total - value
    return total


_ZEROS = np.zeros(2, np.int32)


def unknown_zero() -> Any:
    """Its index is strict, which turns LLVM's global assumptions off."""
    index = hl.select(hl.strict_float(hl.f32(1) < 0), 1, 0)
    return hl.Buffer(_ZEROS, "halide_torch_zeros")[index]


def hidden(value: Any, zero: Any) -> Any:
    """The same float, of which LLVM knows nothing."""
    word = hl.Int(value.type().bits())
    return hl.reinterpret(value.type(), hl.reinterpret(word, value) ^ hl.cast(word, zero))
