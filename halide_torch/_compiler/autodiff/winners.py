"""Updates that choose among their steps, as argmin does."""

from dataclasses import replace

from ..ir.expr import INDEX, TRUE, const, select, walk
from ..ir.expr import replace as replaced
from ..ir.program import Builder, Stage, Values, own
from ..ir.simplify import simplify


def by_winner(builder: Builder, stage: Stage) -> Values | None:
    """If each step either overwrites a point or leaves it, as in argmin: the last one's values."""
    update = stage.update
    assert update
    olds = [own(update.place, v.type, i) for i, v in enumerate(update.values)]
    wins, news = set(), []
    for value, old in zip(update.values, olds, strict=True):
        if value.op == "select" and old in value.args[1:]:
            condition, then, otherwise = value.args
            wins.add(condition if otherwise is old else simplify(~condition))
            news.append(then if otherwise is old else otherwise)
        else:
            wins.add(TRUE)
            news.append(value)
    if len(wins) > 1 or any(e.op == "self" for e in walk(news)):
        return None
    # The steps are replayed with their counters as further components.
    (win,), count = wins, len(olds)
    marks = (*update.counters, const(1))
    noted = [select(win, m, own(update.place, INDEX, count + i)) for i, m in enumerate(marks)]
    replay = replace(
        stage,
        values=(*stage.values, *[const(0)] * len(marks)),
        update=replace(update, values=(*update.values, *noted)),
    )
    *winner, won = builder.define(replay)[count:]
    last = {c: s.nearest(w) for c, s, w in zip(update.counters, update.loops, winner, strict=True)}
    return tuple(
        builder.map(select(won > 0, replaced(new, last), initial), stage.ranges, stage.label)
        for new, initial in zip(news, stage.values, strict=True)
    )
