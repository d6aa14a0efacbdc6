"""Hashes of integers, as expressions."""

from collections.abc import Iterable

from ..ir.expr import Expr, apply, cast

_MIXERS = ((16, 0x21F0AAAD), (15, 0x735A2D97))  # From Chris Wellons's search for hash functions.


def mixed(word: Expr) -> Expr:
    for shift, factor in _MIXERS:
        word = apply("bitwise_xor", word, apply("shift_right", word, shift)) * factor
    return apply("bitwise_xor", word, apply("shift_right", word, 15))


def keyed(word: Expr, key: Expr) -> Expr:
    """A uint32, from another and an int64."""
    high = cast("uint32", apply("shift_right", cast("uint64", key), 32))
    return mixed(apply("bitwise_xor", mixed(word + cast("uint32", key)), high))


def uniform(key: Expr, point: Iterable[Expr], type_: str) -> Expr:
    """In [0, 1), with 24 bits. The innermost coordinate goes last, so that the rest is hoisted."""
    word = cast("uint32", key)
    for coordinate in point:
        word = mixed(word) + cast("uint32", coordinate)
    return cast(type_, cast("int32", apply("shift_right", keyed(word, key), 8))) * 2.0**-24
