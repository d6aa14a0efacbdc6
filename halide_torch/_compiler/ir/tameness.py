"""Which indices no tensor's contents can upset."""

import functools

from .expr import BOUNDARIES, INDEX, Expr, bits, is_float, walk
from .intervals import may_wrap

_BOUNDED_IF_THEIR_ARGUMENTS_ARE = ("add", "sub", "mul", "div", "min", "max")


@functools.lru_cache(1 << 16)
def is_tame(index: Expr) -> bool:
    """Whether no tensor's contents can make it overflow, and Halide can see as much."""
    if index.type == "bool" or not (index.data or _twiddles_bits(index)):
        return True
    if is_float(index.type):
        return False
    if index.op in (*BOUNDARIES, "promise", "select", "mod", "mux"):
        return all(map(is_tame, index.args[1:]))
    if index.op == "cast" and index.type == INDEX and not is_float(index.args[0].type):
        return bits(index.args[0].type) <= 8
    return index.op in _BOUNDED_IF_THEIR_ARGUMENTS_ARE and all(map(is_tame, index.args))


def _twiddles_bits(index: Expr) -> bool:
    """Halide's simplifier and its bounds inference disagree about the range of a hash."""
    return any(
        e.variables and (e.op.startswith(("bitwise", "shift")) or may_wrap(e))
        for e in walk([index])
    )
