"""Gives a stage to each value that many points share, as a row's scale is.

Its cotangent is then summed first, as in torch, and its slopes are taken once.
"""

from collections.abc import Sequence

from ..ir.costs import work
from ..ir.expr import TRUE, Expr, is_float, walk
from ..ir.expr import replace as replaced
from ..ir.program import Builder, Program, Stage
from .cotangents import Activity


def with_broadcasts_staged(program: Program, wanted: Sequence[str]) -> Program:
    activity, builder = Activity(program, wanted), Builder(program.stages)
    timed = program.downstream(program.states)

    def staged(stage: Stage) -> Stage:
        is_plain = not stage.update or (stage.update.combine and stage.update.where is TRUE)
        if not is_plain or stage.extern or not all(s.bounded for s in stage.ranges.values()):
            return stage
        if any(read.detail[0] in timed for read in stage.loads()):
            return stage
        varied, changes = activity.varied(stage.expressions()), dict[Expr, Expr]()
        for e in walk(stage.expressions(), lambda e: () if e.op == "load" else e.args):
            for arg in e.args if e in varied and e.op != "load" else ():
                if arg in varied and arg.variables < e.variables and _has_slopes(arg):
                    changes[arg] = builder.map(replaced(arg, changes), stage.ranges, stage.label)
        return stage.map(lambda value: replaced(value, changes))

    for name, stage in program.stages.items():
        builder.stages[name] = staged(stage)
    return builder.finish(program, [*map(staged, program.outputs)])


def _has_slopes(e: Expr) -> bool:
    inside = walk([e], lambda each: () if each.op == "load" else each.args)
    return is_float(e.type) and any(work(each) > 1 for each in inside)
