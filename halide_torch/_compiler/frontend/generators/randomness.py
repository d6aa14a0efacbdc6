"""Makes Halide's random numbers, a hash of the coordinates, depend on a key as well.

The key is a hidden input. For numbers with no seed, the caller draws one from torch's generator for
each item of the batch. For those with a seed, it is the item's number.
"""

from collections.abc import Callable, Mapping
from typing import Any

import halide as hl

from ...._spec.operators import DRAWN_KEYS, ITEM_NUMBERS, OperatorSpec
from ...errors import BuildError
from ...ir.expr import Expr, const, is_const, load, replace, select, transform
from ..hashing import keyed

NO_SEED = "halide_torch_no_seed"
_LAST_COEFFICIENT = 576942909  # Of the polynomial in Halide's Random.cpp.


def functions() -> dict[str, Callable[..., Any]]:
    """Halide folds a constant seed into its hash, where it would look like none."""

    def marked(original: Any, seed: Any = None) -> Any:
        if seed is None:
            return original(hl.Param(hl.Int(32), NO_SEED))
        seed = seed if isinstance(seed, hl.Expr) else hl.Expr(seed)
        return original(hl.reinterpret(seed.type(), seed))

    return dict.fromkeys(("random_float", "random_int", "random_uint"), marked)


class Keys:
    """Of one operator. `used` collects the hidden inputs that its formula reads."""

    def __init__(self, spec: OperatorSpec, rank: int) -> None:
        self._rank = rank if spec.pointwise else 0
        self._has_items = bool(spec.pointwise or spec.own_batch)
        self.used: set[str] = set()

    def mixed_in(self, root: Expr, variables: Mapping[str, Expr]) -> Expr:
        """`root` is as Halide serialized it, in a Func that has these variables."""
        return transform(root, lambda e: self._keyed(e, variables) if _is_random(e) else e)

    def _keyed(self, word: Expr, variables: Mapping[str, Expr]) -> Expr:
        seed = _seed_of(word.args[0])
        name = ITEM_NUMBERS if seed else DRAWN_KEYS
        if seed and not self._has_items:
            return word
        point = [variables.get(f"_{axis}") for axis in range(self._rank)]
        if None in point:
            raise BuildError("with a [...] signature, a random number needs a Func over hl._")
        self.used.add(name)
        index = [each for each in point if each]
        key = load(name, index, "int64")
        # A pointwise operator's coordinates mean nothing, but there each element has a key.
        word = transform(replace(word, dict.fromkeys(index, const(0))), _without_mark)
        mixed = keyed(word, key)
        return select(key.equals(0), word, mixed) if seed else mixed


def _is_round(e: Expr) -> bool:
    return e.op == "add" and e.type == "uint32" and is_const(e.args[1], _LAST_COEFFICIENT)


def _is_random(e: Expr) -> bool:
    """Whether it is the last step of Halide's hash."""
    return e.op == "bitwise_xor" and _is_round(e.args[0]) and e.args[1].args[:1] == e.args[:1]


def _seed_of(last_round: Expr) -> Expr | None:
    """Each round permutes the one before, plus a further argument. The first is the seed."""
    permuted = last_round.args[0].args[1]
    while permuted.op == "add" and _is_round(permuted.args[0]):
        permuted = permuted.args[0].args[0].args[1]
    if permuted.op == "add" and permuted.args[0].op == "const":  # From a C++ generator.
        return None
    return None if permuted.op == "cast" and permuted.args[0].detail == NO_SEED else permuted


def _without_mark(e: Expr) -> Expr:
    return const(0) if e.op == "scalar" and e.detail == NO_SEED else e
