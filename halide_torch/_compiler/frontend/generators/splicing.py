"""Replaces expressions in a scheduled pipeline, which Halide's own interface cannot do.

The new expressions are serialized as a pipeline of their own, with stand-ins for whatever they
read. An offset in a flatbuffer can only point forward. So the result is the old pipeline, whose
roots point into the new one; then that, whose stand-ins point on; and then the old one again.
"""

import struct
from collections.abc import Sequence
from typing import Any

import halide as hl

from ...binding.dtypes import halide_type
from ...binding.flatbuffer import Slot, Table
from ...errors import BuildError
from .expressions import type_of

_NAMES = {
    "Variable": ("name", "parameter", "table", "domain"),
    "Call": ("name", "parameter", "table"),
}


class Splicer:
    def __init__(self, outputs: Sequence[Any]) -> None:
        self._outputs = list(outputs)
        self._data, self._parameters = hl.serialize_pipeline(
            hl.Pipeline(self._outputs), get_params=True
        )
        self.pipeline = Table.pipeline(self._data)
        self._originals: dict[str, Table] = {}  # By their stand-ins' names.
        self._holders: dict[str, tuple[Any, Slot]] = {}

    def variable(self, original: Table) -> Any:
        stand_in = hl.Param(halide_type(type_of(original.type)))
        self._originals[stand_in.name()] = original
        return hl.Expr(stand_in)

    def call(self, original: Table, index: Sequence[Any]) -> Any:
        type_ = halide_type(type_of(original.type))
        if original.parameter or original.table:
            stand_in = hl.Buffer(type_, [1] * len(index), f"stand_in_table{len(self._originals)}")
            self._originals[stand_in.name()] = original
            return stand_in[list(index)]
        stand_in = hl.Func("stand_in")
        stand_in[tuple(hl.Var() for _ in index)] = (hl.cast(type_, 0),) * (original.component + 2)
        self._originals[stand_in.name()] = original
        return hl.Expr(stand_in[tuple(index)][original.component])

    def replace(self, slot: Slot, value: Any) -> None:
        # A number that is 0 is left out, so the holders come first in the table of Funcs.
        holder = hl.Func("holder")
        holder[()] = value
        self._holders[holder.name()] = holder, slot

    def outputs(self) -> list[Any]:
        if not self._holders:
            return self._outputs
        new = hl.serialize_pipeline(hl.Pipeline([holder for holder, _ in self._holders.values()]))
        old, padded = (data + bytes(-len(data) % 8) for data in (self._data, new))
        whole, new_start, copy_start = bytearray(old + padded + old), len(old), len(old + padded)

        def point(offset: int, target: int) -> None:
            struct.pack_into("<I", whole, offset, target - offset)

        for func in (f for f in Table.pipeline(new).funcs if f.name in self._holders):
            slot, (root,) = self._holders[func.name][1], func.pure.slots("values")
            whole[slot.tag] = new[root.tag]
            point(slot.offset, new_start + root.table.position)
            for e in root.table.descendants():
                original = self._originals.get(e.name) if e.table_kind in _NAMES else None
                for field in _NAMES[e.table_kind] if original else ():
                    assert original
                    point(new_start + e.place_of(field), copy_start + original.target_of(field))
                if original and e.table_kind == "Call":
                    if not e.place_of("func"):
                        raise BuildError("Halide has numbered its Funcs in an unexpected order")
                    struct.pack_into("<i", whole, new_start + e.place_of("func"), original.func)
        return list(hl.deserialize_pipeline(bytes(whole), self._parameters).outputs())
