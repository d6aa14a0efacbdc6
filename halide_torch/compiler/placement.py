"""The first half of an automatic schedule: which Funcs get a buffer, and what each loop reads."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .stages import Call, Stage, funcs_of, stages_of

_COSTLY = re.compile(r"\b(exp|log|pow|sqrt|a?(sin|cos|tan)h?|atan2)_f\d\d\(")


class Placement:
    """Funcs that are not `stored` are computed where they are used."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.funcs = {func.name(): func for func in funcs_of(outputs)}
        self.stages = stages_of(outputs)
        self.outputs = {func.name() for func in outputs}
        self.inputs = {func.name() for func in inputs}
        self.stored = set(self.outputs)
        self._rank = max(func.dimensions() for func in (*outputs, *inputs))
        self._recomputed: set[str] = set()
        self._unbounded: set[str] = set()
        for name in reversed(self.stages):
            if name not in self.outputs | self.inputs:
                self._place(name)

    def could_dwarf_the_tensors(self, name: str) -> bool:
        """As a table of all pairwise differences would."""
        return bool(self.funcs[name].dimensions() > self._rank)

    def copied_to_outputs(self) -> set[str]:
        copied = set(self.outputs)
        for name in reversed(self.stages):
            stages = self.stages[name]
            if name in copied and len(stages) == 1 and stages[0].copies:
                copied.add(stages[0].calls[0].callee)
        return copied - self.outputs

    def is_read_through_a_clamp(self, name: str) -> bool:
        return any("likely(" in index for _, call in self._uses(name) for index in call.arguments)

    def _uses(self, name: str) -> list[tuple[Stage, Call]]:
        return [
            (stage, call)
            for consumer, its_stages in self.stages.items()
            for stage in its_stages
            for call in stage.calls
            if call.callee == name != consumer
        ]

    def _place(self, name: str) -> None:
        stages, uses = self.stages[name], self._uses(name)
        # A Func that no stage calls feeds an extern stage.
        if not stages or not uses or not all(stage.gathers for stage in stages):
            self.stored.add(name)
        elif len(stages) == 1 and any(self._is_unbounded(*use) for use in uses):
            self._recomputed.add(name)  # No buffer could hold it.
            self._unbounded.add(name)
        elif len(uses) == 1 and self._once_per_point(*uses[0]):
            pass
        elif _cheap(stages) or self.could_dwarf_the_tensors(name):
            self._recomputed.add(name)
        else:
            self.stored.add(name)

    def _is_unbounded(self, stage: Stage, call: Call) -> bool:
        unclamped = any(not index.startswith("max(min(") for index in call.arguments)
        return call.unbounded or (unclamped and stage.func.name() in self._unbounded)

    def _once_per_point(self, stage: Stage, call: Call) -> bool:
        loops = {*stage.pure, *stage.reduced}
        return (
            stage.gathers  # A scatter runs on scalars, so it should do nothing else.
            and stage.func.name() not in self._recomputed
            and call.mentioned >= loops
            and len(call.arguments) >= len(loops)
        )

    def can_wrap(self, name: str) -> bool:
        """Whether a reduction can run inside a wrapper, which keeps its sum in a register."""
        stages = self.stages[name]
        has_extern_stage = not all(self.stages.values())
        return len(stages) > 1 and all(stage.gathers for stage in stages) and not has_extern_stage

    def loads(self, stage: Stage) -> Iterator[tuple[str, Call]]:
        """Each read of memory, in the stage's own variables, with the Func that makes it."""
        for call in stage.calls:
            if call.callee == stage.func.name():
                continue
            if call.callee in self.stored | self.inputs:
                yield stage.func.name(), call
                continue
            for inner in self.stages[call.callee]:
                parameters = [var.name() for var in inner.func.args()]
                for reader, load in self.loads(inner):
                    yield reader, load.seen_through(call, parameters)


def _cheap(stages: Sequence[Stage]) -> bool:
    callees = [call.callee for call in stages[0].calls]
    return (
        len(stages) == 1
        and len(set(callees)) == len(callees) <= 3
        and not _COSTLY.search(stages[0].text)
    )
