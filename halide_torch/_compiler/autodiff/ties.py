"""Makes the terms of a maximum round alike wherever they are computed.

Its gradient finds the winners by computing the terms again and comparing, and so may a formula.
The same goes for any two floats that it tests for equality.
"""

from collections.abc import Iterable
from dataclasses import replace

from ..ir.expr import Expr, is_float, node, walk
from ..ir.program import Program, Stage
from .rules import STEPS

_TESTS = ("lt", "le", "eq", "rank")


def is_extreme(stage: Stage) -> bool:
    update = stage.update
    return bool(update and update.combine not in (None, "add") and is_float(stage.values[0].type))


def with_repeatable_terms(program: Program, differentiated: bool) -> Program:
    """Their products are never fused into a sum, and their sums keep one order."""
    extremes = {name for name, stage in program.stages.items() if is_extreme(stage)}
    tied = extremes & with_gradients(program) if differentiated and extremes else set()
    roots: list[Expr] = []
    for test in walk(e for stage in program.every_stage() for e in stage.expressions()):
        if test.op in _TESTS and all(is_float(a.type) and a.data for a in test.args):
            compared = extremes.intersection(map(_read_by, test.args))
            tied |= compared
            are_two = test.args[0] is not test.args[-1]
            roots += test.args * (bool(compared) or (test.op == "eq" and are_two))
    whole = program.upstream([*tied, *_sources(roots)])
    stages = [program.stages[name] for name in whole if name in program.stages]
    stages += [program.states[name].next for name in whole if name in program.states]
    exact = set(walk([*roots, *(e for stage in stages for e in stage.expressions())]))

    def repeatable(stage: Stage) -> Stage:
        done: dict[Expr, Expr] = {}
        for e in walk(stage.expressions()):
            op = "product" if e.op == "mul" and is_float(e.type) and e in exact else e.op
            done[e] = node(op, e.type, tuple(done[arg] for arg in e.args), e.detail)
        if stage.update and stage.update.combine == "add" and stage in stages:
            stage = replace(stage, update=replace(stage.update, ordered=True))
        return stage.map(done.__getitem__)

    return program.map(repeatable) if exact else program


def _read_by(e: Expr) -> str | None:
    """The buffer whose element this is, give or take its sign."""
    while e.op in ("detach", "cast") or (e.op == "mul" and e.args[1].op == "const"):
        e = e.args[0]
    return e.detail[0] if e.op == "load" else None


def _sources(roots: Iterable[Expr]) -> list[str]:
    return [e.detail[0] for e in walk(roots) if e.op == "load"]


def with_gradients(program: Program) -> set[str]:
    """The buffers that an output depends on through floats."""

    def below(e: Expr) -> Iterable[Expr]:
        if e.op in STEPS or not is_float(e.type):
            return ()
        if e.op != "load":
            return e.args
        if state := program.states.get(e.detail[0]):
            return (*state.initial.values, *state.next.values)
        return list(stage.expressions()) if (stage := program.stages.get(e.detail[0])) else ()

    reached = walk((value for output in program.outputs for value in output.values), below)
    return {e.detail[0] for e in reached if e.op == "load"}
