"""A Program as text. Two Programs with the same text compute the same, so it keys the cache."""

import collections
import hashlib
from collections.abc import Iterable, Iterator

from .expr import INDEX, TRUE, Expr, walk
from .program import Box, Program, Stage

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|"}
_SYMBOLS |= {"lt": "<", "le": "<=", "eq": "=="}
_LONGEST_REPEAT = 24


class _Printer:
    """Names what is used twice, so that the text grows as the graph does and not as its tree."""

    def __init__(self, roots: Iterable[Expr]) -> None:
        roots = list(roots)
        nodes = list(walk(roots))
        uses = collections.Counter([*roots, *(arg for e in nodes for arg in e.args)])
        self.text: dict[Expr, str] = {}
        self.definitions: list[str] = []
        for e in nodes:
            self.text[e] = text = self._format(e)
            if uses[e] > 1 and len(text) > _LONGEST_REPEAT:
                self.text[e] = f"t{len(self.definitions)}"
                self.definitions.append(f"{self.text[e]} = {text}")

    def list(self, values: Iterable[Expr]) -> str:
        return ", ".join(self.text[value] for value in values)

    def box(self, box: Box) -> str:
        return ", ".join(f"{self.text[low]}..{self.text[high]}" for low, high in box)

    def _format(self, e: Expr) -> str:
        if e.op == "const":
            return repr(e.detail) + ("" if e.type in (INDEX, "bool") else f":{e.type}")
        if e.op in ("var", "size"):
            return str(e.detail)
        if e.op == "scalar":
            return f"{e.detail}:{e.type}"
        if e.op in ("load", "self"):
            name, component = e.detail if e.op == "load" else ("self", e.detail)
            return f"{name}{f'.{component}' * bool(component)}[{self.list(e.args)}]"
        if e.op in _SYMBOLS:
            return f"({self.text[e.args[0]]} {_SYMBOLS[e.op]} {self.text[e.args[1]]})"
        changes_type = not e.args or e.type != e.args[-1].type
        name = e.op + f":{e.type}" * changes_type + f"<{e.detail!r}>" * (e.detail is not None)
        return f"{name}({self.list(e.args)})"


def expression_text(expression: Expr) -> str:
    printer = _Printer([expression])
    return "; ".join([*printer.definitions, printer.text[expression]])


def _stage_lines(name: str, stage: Stage) -> Iterator[str]:
    printer = _Printer(
        [*(end for span in stage.ranges.values() for end in span), *stage.expressions()]
    )
    yield f"{name}[{printer.box(stage.box)}]{' pinned' * stage.pinned}:"
    yield from (f"  {definition}" for definition in printer.definitions)
    yield f"  = {printer.list(stage.values)}"
    if update := stage.update:
        where = "" if update.where is TRUE else f" if {printer.text[update.where]}"
        yield f"  for {printer.box(update.loops)}{where}:"
        place, values = printer.list(update.place), printer.list(update.values)
        yield f"    [{place}] {update.combine or ''}= {values}"
    if extern := stage.extern:
        arguments = printer.list(extern.arguments)
        yield f"  by {extern.function}({arguments}), {extern.device, extern.mangling}"


def program_text(program: Program) -> str:
    lines = []
    for name, source in program.inputs.items():
        shape = _Printer(end for span in source.box for end in span).box(source.box)
        contents = source.contents and hashlib.sha256(source.contents).hexdigest()
        lines.append(f"{name}[{shape}]: {source.type} {contents or ''}".rstrip())
    for requirement in program.requirements:
        parts = [p if isinstance(p, str) else expression_text(p) for p in requirement.message]
        lines.append(f"require {expression_text(requirement.condition)}: {parts}")
    outputs = {f"output {index}": stage for index, stage in enumerate(program.outputs)}
    for name, state in program.states.items():
        order = "down" if state.reverse else "up"
        outputs[f"{name} at first"] = state.initial
        outputs[f"{name} next, {order} x{state.axis} of {state.scan}, {state.depth} deep"] = (
            state.next
        )
    for name, stage in (dict(program.stages) | outputs).items():
        lines += _stage_lines(name, stage)
    return "\n".join(lines)
