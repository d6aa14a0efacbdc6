"""Finds the functions that reach a pipeline already expanded, such as `hl.erf` and `ht.math.exp`.

Each is expanded once more around a placeholder, and matched as a pattern. So it does not matter how
the function was imported, and its derivative is the true one, not its approximation's.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import halide as hl

from ...binding import math
from ...binding.flatbuffer import Table
from ...ir.expr import Expr, apply, node, walk
from .expressions import MARK, ExpressionReader, type_of

# Each operation's function, which codegen calls to expand it again.
FLOAT32_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(hl, name) for name in ("erf", "fast_exp", "fast_log", "fast_sin", "fast_cos")
} | {"torch_exp": math.exp, "torch_log": math.log}
FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_abs": math.abs,
    "relu": math.relu,
    "sigmoid": math.sigmoid,
    "torch_max": math.maximum,
    "torch_min": math.minimum,
    "rank": math.rank,
    "unrank": math.unrank,
}
_BOUNDARY_CONDITIONS = {
    "wrap": hl.BoundaryConditions.repeat_image,
    "mirror": hl.BoundaryConditions.mirror_image,
    "mirror_interior": hl.BoundaryConditions.mirror_interior,
}


def _expansions() -> Iterator[tuple[str, Any]]:
    for bits in (32, 64):
        a, b = (hl.Expr(hl.Param(hl.Float(bits), f"{name}{bits}")) for name in "ab")
        for op, function in (
            FLOAT_FUNCTIONS | FLOAT32_FUNCTIONS if bits == 32 else FLOAT_FUNCTIONS
        ).items():
            ranked = hl.Expr(hl.Param(hl.Int(bits), f"i{bits}"))
            arguments = {"torch_max": (a, b), "torch_min": (a, b), "unrank": (ranked,)}
            yield op, function(*arguments.get(op, (a,)))


@functools.cache
def patterns() -> dict[tuple[str, str], list[tuple[str, Expr]]]:
    """By the op and type of their roots, largest first."""
    ops, funcs = {}, []
    x, low, extent = hl.Var("a"), hl.Param(hl.Int(32), "b"), hl.Param(hl.Int(32), "c")
    for op, expansion in _expansions():
        funcs.append(hl.Func())
        funcs[-1][()] = expansion
        ops[funcs[-1].name()] = op
    source = hl.Func()
    source[x] = x
    for op, condition in _BOUNDARY_CONDITIONS.items():
        funcs.append(condition(source, [hl.Range(low, extent)]))
        ops[funcs[-1].name()] = op

    reader = ExpressionReader(
        lambda _, args: args[0], lambda e: node("hole", type_of(e.type), detail=e.name)
    )
    by_root = collections.defaultdict(list)
    for func in Table.pipeline(hl.serialize_pipeline(hl.Pipeline(funcs))).funcs:
        if func.name in ops:
            pattern = reader.read(func.pure.values[0], {})
            by_root[pattern.op, pattern.type].append((ops[func.name], pattern))
    return {root: sorted(found, key=lambda p: -p[1].height) for root, found in by_root.items()}


def _matches(pattern: Expr, e: Expr, bound: dict[Expr, Expr]) -> bool:
    if pattern in bound:
        return bound[pattern] is e
    bound[pattern] = e
    if pattern.op == "hole":
        return pattern.type == e.type
    return (
        (pattern.op, pattern.type, len(pattern.args)) == (e.op, e.type, len(e.args))
        and (bool(e.args) or pattern is e)
        and all(_matches(p, arg, bound) for p, arg in zip(pattern.args, e.args, strict=True))
    )


def _outermost(e: Expr) -> Expr:
    for op, pattern in patterns().get((e.op, e.type), ()):
        bound: dict[Expr, Expr] = {}
        if _matches(pattern, e, bound):
            holes = sorted((hole for hole in bound if hole.op == "hole"), key=lambda h: h.detail)
            args = [bound[hole] for hole in holes]
            if op in _BOUNDARY_CONDITIONS:
                args[2] = args[1] + args[2] - 1
            return node(op, e.type, tuple(args))
    if e.op == "max" and e.args[0].op == "min":
        value, high = e.args[0].args
        return apply("clamp", value, e.args[1], high)
    return e


def recognized(root: Expr) -> Expr:
    outermost = functools.cache(_outermost)
    done: dict[Expr, Expr] = {}
    for e in walk([root], lambda e: outermost(e).args):
        args = [done[arg] for arg in outermost(e).args]
        done[e] = args[0] if e.op == MARK else outermost(e).with_args(args)
    return done[root]
