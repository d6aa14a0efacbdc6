"""Tells whether a generator still computes what it did."""

import itertools
import re
import zlib
from typing import Any
from unittest import mock

import halide as hl

from .algorithm import build_algorithm
from .declaration import Declaration
from .stages import stages_of


def describe_algorithm(declaration: Declaration, dtype: str) -> str:
    """The forward pass as text, the same whichever numbers Halide gave its automatic names."""
    facts: list[str] = []
    # A stage's text leaves out its domain and the contents of tables.
    read, make_domain = hl.Buffer.__getitem__, hl.RDom.__init__

    def note_domain(domain: Any, *arguments: Any, **named: Any) -> None:
        make_domain(domain, *arguments, **named)
        facts.append(repr(domain))

    def read_table(table: Any, place: Any) -> Any:
        facts.append(str(zlib.crc32(bytes(memoryview(table)))))
        return read(table, place)

    with (
        mock.patch.object(hl.RDom, "__init__", note_domain),
        mock.patch.object(hl.RDom, "where", lambda _, condition: facts.append(repr(condition))),
        mock.patch.object(hl.Buffer, "__getitem__", read_table),
    ):
        algorithm = build_algorithm(declaration, (), dtype, hl.get_host_target())
    for stage in itertools.chain(*stages_of(algorithm.outputs).values()):
        facts.append(f"{stage.place} = {stage.text}")
    numbering = re.compile(r"(?<=\b[a-z])\d+\b|[$_]\d+\b")
    return "\n".join(sorted(numbering.sub("", fact) for fact in facts))
