"""A Program as text that packages carry. Every later release must be able to read it."""

import base64
import json
import zlib
from typing import Any

from ..errors import BuildError
from .expr import Expr, node, walk
from .intervals import Span
from .program import Box, Input, Program, Requirement, Stage, State, Update

_VERSION = 2  # The first had no states.
# Ends a requirement that wheels of format 3 carry, and that a kernel compiled now does not need.
FORMER_INDEX_LIMIT = "is part of an index, so it must lie within 2**30 of zero"


def serialized(program: Program) -> str:
    """Of one with no extern stage. Expressions are numbers in a table, so shared ones stay so."""
    numbers: dict[Expr, int] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, Expr):
            return list(map(plain, value)) if isinstance(value, tuple) else value
        for e in walk([value], lambda e: () if e in numbers else e.args):
            numbers.setdefault(e, len(numbers))
        return numbers[value]

    def stage(s: Stage) -> Any:
        update = (u.loops, u.place, u.values, u.where, u.combine) if (u := s.update) else None
        return plain((s.box, s.values, update, s.label))

    data = {
        "version": _VERSION,
        "inputs": {
            name: plain((i.type, i.box, None if i.contents is None else i.contents.hex()))
            for name, i in program.inputs.items()
        },
        "stages": {name: stage(each) for name, each in program.stages.items()},
        "states": {
            name: (s.scan, s.depth, s.axis, s.reverse, stage(s.initial), stage(s.next))
            for name, s in program.states.items()
        },
        "outputs": list(map(stage, program.outputs)),
        "requirements": [plain((r.condition, r.message)) for r in program.requirements],
    }
    data["nodes"] = [(e.op, e.type, [numbers[arg] for arg in e.args], e.detail) for e in numbers]
    return base64.b64encode(zlib.compress(json.dumps(data).encode())).decode()


def deserialized(text: str) -> Program:
    data = json.loads(zlib.decompress(base64.b64decode(text)))
    if data["version"] > _VERSION:
        raise BuildError("its formula is from a later halide-torch; upgrade halide-torch")
    nodes: list[Expr] = []

    def each(numbers: list[int]) -> tuple[Expr, ...]:
        return tuple(nodes[number] for number in numbers)

    for op, type_, args, detail in data["nodes"]:
        nodes.append(node(op, type_, each(args), tuple(detail) if type(detail) is list else detail))

    def box(spans: list[list[int]]) -> Box:
        return tuple(Span(*each(span)) for span in spans)

    def stage(spans: Any, values: Any, update: Any, label: str) -> Stage:
        if update:
            loops, place, terms, where, combine = update
            update = Update(box(loops), each(place), each(terms), nodes[where], combine)
        return Stage(box(spans), each(values), update, label=label)

    return Program(
        {
            name: Input(type_, box(spans), None if contents is None else bytes.fromhex(contents))
            for name, (type_, spans, contents) in data["inputs"].items()
        },
        {name: stage(*fields) for name, fields in data["stages"].items()},
        tuple(stage(*fields) for fields in data["outputs"]),
        tuple(
            Requirement(nodes[test], tuple(p if type(p) is str else nodes[p] for p in message))
            for test, message in data["requirements"]
            if not any(str(part).endswith(FORMER_INDEX_LIMIT) for part in message)
        ),
        states={
            name: State(scan, depth, axis, reverse, stage(*initial), stage(*after))
            for name, (scan, depth, axis, reverse, initial, after) in data.get("states", {}).items()
        },
    )
