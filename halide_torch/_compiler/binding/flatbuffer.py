"""Decodes what `hl.serialize_pipeline` writes. The schema is Halide's `src/halide_ir.fbs`."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import BuildError

_VERSION = "18.0.1"  # Of the serialization, which Halide 21 writes.

_BINARY = "Add Sub Mul Div Mod Min Max EQ NE LT LE GT GE And Or".split()  # noqa: SIM905
# The members of the union, in order from 1.
_EXPRESSIONS = [
    *("IntImm", "UIntImm", "FloatImm", "StringImm", "Cast", "Reinterpret", *_BINARY, "Not"),
    *("Select", "Load", "Ramp", "Broadcast", "Let", "Call", "Variable", "Shuffle", "VectorReduce"),
]

# Each table's fields in order, as far as they are needed. One letter is a `struct` code.
_SCHEMA = {
    "IntImm": "value:q type:Type",
    "UIntImm": "value:Q type:Type",
    "FloatImm": "value:d type:Type",
    "StringImm": "value:str",
    "Cast": "value:Expr type:Type",
    "Reinterpret": "value:Expr type:Type",
    **dict.fromkeys(_BINARY, "a:Expr b:Expr"),
    "Not": "a:Expr",
    "Select": "condition:Expr then:Expr otherwise:Expr",
    "Let": "name:str value:Expr body:Expr",
    "Call": "name:str args:[Expr] call_type:B func:i component:i table:str parameter:str type:Type",
    "Variable": "name:str type:Type parameter:str table:str domain:Domain",
    "Domain": "",
    "Type": "code:b bits:B",
    "Pipeline": "funcs:[Func] _:i _:i _:i _:i parameters:[Parameter] _:i tables:[Buffer] "
    "_:i version:str",
    "Buffer": "_:B name:str type:Type _:i dims:[Dimension] data:bytes",
    "Dimension": "min:i extent:i stride:i",
    "Parameter": "_:B _:B _:i _:i name:str alignment:i constraints:[Constraint]",
    "Constraint": "min:Expr extent:Expr stride:Expr",
    "Func": "name:str _:i types:[Type] _:i _:i args:[str] schedule:FuncSchedule pure:Definition "
    "updates:[Definition] _:i _:i extern_args:[ExternArgument] extern:str mangling:B device:b",
    "ExternArgument": "kind:B func:i table:str value:Expr parameter:str",
    "Definition": "_:B where:Expr values:[Expr] place:[Expr] schedule:StageSchedule "
    "specializations:[Specialization]",
    "Specialization": "condition:Expr definition:Definition failure:str",
    "FuncSchedule": "store:Level compute:Level hoist:Level storage:[Storage] bounds:[Bound] "
    "estimates:[Bound] wrappers:[Wrapper] memory:b memoized:B asynchronous:B ring:Expr",
    "Level": "func:str stage:i var:str is_rvar:B",
    "Storage": "var:str alignment:Expr bound:Expr fold:Expr forward:B",
    "Bound": "var:str min:Expr extent:Expr modulus:Expr remainder:Expr",
    "Wrapper": "reader:str func:i",
    "StageSchedule": "loops:[Loop] splits:[Split] dims:[Dim] prefetches:[Prefetch] fuse:Fuse _:i "
    "_:B races:B atomic:B unproven:B",
    "Loop": "var:str min:Expr extent:Expr",
    "Split": "old:str outer:str inner:str factor:Expr exact:B tail:B split_type:B",
    "Dim": "var:str for_type:b device:b dim_type:B partition:b",
    "Prefetch": "name:str at:str start:str offset:Expr strategy:B parameter:str",
    "Fuse": "level:Level aligned:[str] strategies:bytes",
}


def _layout(fields: str) -> dict[str, tuple[int, str]]:
    slots, slot = {}, 0
    for name, kind in (field.split(":") for field in fields.split()):
        slot += "Expr" in kind  # A union's tag takes the slot before it.
        slots[name], slot = (slot, kind), slot + 1
    return {name: place for name, place in slots.items() if name != "_"}


_LAYOUTS = {table: _layout(fields) for table, fields in _SCHEMA.items()}


class Slot(NamedTuple):
    """An expression, with the positions of the tag and of the offset that lead to it."""

    table: "Table"
    tag: int
    offset: int


class Table:
    """Decodes a field when it is asked for. An undefined expression is None."""

    def __init__(self, data: bytes, position: int, table_kind: str) -> None:
        self._data, self.position, self.table_kind = data, position, table_kind

    @staticmethod
    def pipeline(data: bytes) -> "Table":
        pipeline = Table(data, struct.unpack_from("<I", data)[0], "Pipeline")
        if pipeline.version != _VERSION:
            raise BuildError(
                f"this Halide serializes pipelines in version {pipeline.version}, and halide-torch "
                f"reads {_VERSION}: pip install 'halide==21.*'"
            )
        return pipeline

    def fields(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in _LAYOUTS[self.table_kind])

    def place_of(self, name: str) -> int:
        return self._field(_LAYOUTS[self.table_kind][name][0])

    def target_of(self, name: str) -> int:
        """The position that the field's offset leads to."""
        return int(self.place_of(name) + self._number("I", self.place_of(name)))

    def slots(self, name: str) -> list[Slot]:
        """Of a field that holds one expression, or several. Undefined ones are left out."""
        slot, kind = _LAYOUTS[self.table_kind][name]
        tag, offset, value = self._field(slot - 1), self._field(slot), getattr(self, name)
        if kind == "Expr":
            return [Slot(value, tag, offset)] if value else []
        (tag, _), (offset, _) = self._vector(tag), self._vector(offset)
        return [Slot(e, tag + i, offset + 4 * i) for i, e in enumerate(value) if e]

    def descendants(self) -> Iterator["Table"]:
        """Of an expression, with itself."""
        waiting = [self]
        for e in waiting:
            yield e
            fields = (name for name, (_, kind) in _LAYOUTS[e.table_kind].items() if "Expr" in kind)
            waiting += [slot.table for name in fields for slot in e.slots(name)]

    def __getattr__(self, name: str) -> Any:
        slot, kind = _LAYOUTS[self.table_kind][name]
        position = self._field(slot)
        if len(kind) == 1:
            return self._number(kind, position) if position else 0
        if not position:
            return {"str": "", "bytes": b""}.get(kind, [] if "[" in kind else None)
        if kind == "Expr":
            return self._object(position, kind, self._number("B", self._field(slot - 1)))
        if "[" not in kind:
            return self._object(position, kind)
        start, count = self._vector(position)
        tags = self._object(self._field(slot - 1), "bytes") if kind == "[Expr]" else bytes(count)
        return [self._object(start + 4 * i, kind[1:-1], tags[i]) for i in range(count)]

    def _number(self, code: str, position: int) -> Any:
        return struct.unpack_from(f"<{code}", self._data, position)[0]

    def _field(self, slot: int) -> int:
        """Its position, or 0 if it has the default value."""
        vtable = self.position - self._number("i", self.position)
        entry = 4 + 2 * slot
        offset = self._number("H", vtable + entry) if entry < self._number("H", vtable) else 0
        return int(offset and self.position + offset)

    def _vector(self, position: int) -> tuple[int, int]:
        position += self._number("I", position)
        return position + 4, self._number("I", position)

    def _object(self, position: int, kind: str, tag: int = 0) -> Any:
        if kind in ("str", "bytes"):
            start, count = self._vector(position)
            content = self._data[start : start + count]
            return content.decode() if kind == "str" else content
        if kind == "Expr":
            if tag > len(_EXPRESSIONS):
                return None
            kind = _EXPRESSIONS[tag - 1]
        return Table(self._data, position + self._number("I", position), kind)
