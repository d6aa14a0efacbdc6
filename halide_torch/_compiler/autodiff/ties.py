"""Makes the terms of a maximum round alike wherever they are computed.

Its gradient finds the winners by computing the terms again and comparing, and so may a formula.
The same goes for any two floats that it tests for equality, and for one that it rounds: a cell and
the fraction of the way through it must agree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..ir.expr import AS_WRITTEN, EXTREMES, Expr, is_float, node, walk
from ..ir.program import Program, Stage
from .rules import STEPS

_TESTS = ("lt", "le", "eq", "rank")
_WITH_PRODUCTS = ("lerp", "exp", "torch_exp", "sigmoid", "tanh")


def is_extreme(stage: Stage) -> bool:
    update = stage.update
    return bool(update and update.combine not in (None, "add") and is_float(stage.values[0].type))


def with_repeatable_terms(program: Program, differentiated: Sequence[Stage]) -> Program:
    """Their products are never fused into a sum, and their sums keep one order.

    `differentiated` are the outputs that have gradients.
    """
    extremes = {name for name, stage in program.stages.items() if is_extreme(stage)}
    tied = extremes and extremes & with_gradients(replace(program, outputs=(*differentiated,)))
    nodes = list(walk(e for stage in program.every_stage() for e in stage.expressions()))
    roots = [e.args[0] for e in nodes if _rounds(e)]
    for test in nodes:
        if test.op in _TESTS and all(is_float(a.type) and a.data for a in test.args):
            compared = extremes.intersection(map(_read_by, test.args))
            tied = tied | compared
            are_two = test.args[0] is not test.args[-1]
            roots += test.args * (bool(compared) or (test.op == "eq" and are_two))
    whole = program.upstream([*tied, *_sources(roots)])
    stages = [program.stages[name] for name in whole if name in program.stages]
    stages += [program.states[name].next for name in whole if name in program.states]
    exact = set(walk([*roots, *(e for stage in stages for e in stage.expressions())]))
    exact |= _shifted_by_extremes(program, nodes, extremes)

    def repeatable(stage: Stage) -> Stage:
        done: dict[Expr, Expr] = {}
        for e in walk(stage.expressions()):
            op = "product" if e.op == "mul" and is_float(e.type) and e in exact else e.op
            detail = AS_WRITTEN if e.op in _WITH_PRODUCTS and e in exact else e.detail
            done[e] = node(op, e.type, tuple(done[arg] for arg in e.args), detail)
        if stage.update and stage.update.combine == "add" and stage in stages:
            stage = replace(stage, update=replace(stage.update, ordered=True))
        return stage.map(done.__getitem__)

    return program.map(repeatable) if exact else program


def _rounds(e: Expr) -> bool:
    to_an_integer = e.op == "cast" and not is_float(e.type) and is_float(e.args[0].type)
    return e.data and (to_an_integer or (e.op in STEPS and e.op != "detach"))


def _shifted_by_extremes(program: Program, nodes: list[Expr], extremes: set[str]) -> set[Expr]:
    """In `x * s - top`, a fused product would leave its rounding error for an exponential."""

    def below(e: Expr) -> Iterable[Expr]:
        stage = program.stages.get(e.detail[0]) if e.op == "load" else None
        return stage.values if stage and stage.is_map else e.args

    rivals: dict[Expr, set[Expr]] = {}  # The terms of the extremes that each is made of.
    for e in walk(nodes, below):
        rivals[e] = set() if e.op == "sub" else set().union(*map(rivals.__getitem__, below(e)))
        if e.op == "load" and e.detail[0] in extremes:
            rivals[e] = set(program.stages[e.detail[0]].expressions())
        elif e.op in EXTREMES and is_float(e.type) and all(arg.data for arg in e.args):
            rivals[e] = {e}
    shifts = (e for e in nodes if e.op == "sub" and any(rivals[arg] for arg in e.args))
    return set(walk((r for e in shifts for arg in e.args for r in (arg, *rivals[arg])), below))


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
    names = {e.detail[0] for e in reached if e.op == "load"}
    return {name for name in names if not _has_detached_terms(program.stages.get(name))}


def _has_detached_terms(stage: Stage | None) -> bool:
    if not (stage and stage.update and stage.update.combine):
        return False
    return stage.values[0].op == "const" and stage.update.values[0].op == "detach"
