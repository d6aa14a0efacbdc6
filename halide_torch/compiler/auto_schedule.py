"""A schedule for any pipeline that is right at every size, from a few rules and no estimates."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import halide as hl

from .stages import Call, Stage, funcs_of, stages_of

_GUARD = hl.TailStrategy.GuardWithIf  # The only tail that suits every size.
_ELEMENTS_PER_TASK = 4096
_THREADS_PER_BLOCK = 128
_COSTLY = re.compile(r"\b(exp|log|pow|sqrt|a?(sin|cos|tan)h?|atan2)_f\d\d\(")


class Plan:
    """Decides which Funcs get a buffer; the others are computed where they are used."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.funcs = {func.name(): func for func in funcs_of(outputs)}
        self.stages = stages_of(outputs)
        self.outputs = {func.name() for func in outputs}
        self.inputs = {func.name() for func in inputs}
        self.stored = set(self.outputs)
        self._rank = max(func.dimensions() for func in (*outputs, *inputs))
        self._recomputed: set[str] = set()
        for name in reversed(self.stages):
            if name not in self.outputs | self.inputs:
                self._place(name)

    def _place(self, name: str) -> None:
        stages = self.stages[name]
        uses = [
            (stage, call)
            for consumer, its_stages in self.stages.items()
            for stage in its_stages
            for call in stage.calls
            if call.callee == name != consumer
        ]
        # A Func that no stage calls feeds an extern stage.
        if not stages or not uses or not all(stage.gathers for stage in stages):
            self.stored.add(name)
        elif len(uses) == 1 and self._once_per_point(*uses[0]):
            pass
        elif _cheap(stages) or self.funcs[name].dimensions() > self._rank:
            # The second kind, such as all pairwise differences, could dwarf the tensors.
            self._recomputed.add(name)
        else:
            self.stored.add(name)

    def _once_per_point(self, stage: Stage, call: Call) -> bool:
        loops = {*stage.pure, *stage.reduced}
        return (
            stage.func.name() not in self._recomputed
            and call.mentioned >= loops
            and len(call.arguments) >= len(loops)
        )

    def loads(self, stage: Stage) -> Iterator[tuple[str, Call]]:
        """Each read of memory, in the stage's own variables, with the Func that makes it."""
        for call in stage.calls:
            if call.callee == stage.func.name():
                continue
            if call.callee in self.stored | self.inputs:
                yield stage.func.name(), call
                continue
            for inner in self.stages[call.callee]:
                args = (var.name() for var in inner.func.args())
                given = dict(zip(args, call.variables, strict=True))
                for reader, load in self.loads(inner):
                    variables = tuple(
                        frozenset().union(*(given.get(name, ()) for name in names))
                        for names in load.variables
                    )
                    yield reader, Call(load.callee, load.arguments, variables)


def _cheap(stages: Sequence[Stage]) -> bool:
    callees = [call.callee for call in stages[0].calls]
    return (
        len(stages) == 1
        and len(set(callees)) == len(callees) <= 3
        and not _COSTLY.search(stages[0].text)
    )


def schedule_automatically(outputs: Sequence[Any], inputs: Sequence[Any], target: Any) -> None:
    """The outputs must be pure Funcs; `inputs` are the Funcs that read the buffers."""
    plan = Plan(outputs, inputs)
    scheduler = _GpuScheduler(plan) if target.has_gpu_feature() else _CpuScheduler(plan, target)
    # First find the reductions that are split up, since they need a buffer too.
    split = {
        name
        for name, stages in plan.stages.items()
        if name in plan.stored or len(stages) > 1
        if stages and stages[0].func.dimensions() <= max(f.dimensions() for f in inputs)
        if any(scheduler.wants_partial_sums(stage) for stage in stages)
    }
    plan.stored |= split
    for name, stages in plan.stages.items():
        func = plan.funcs[name]
        for stage in stages:
            scheduler.prepare_inputs(stage)
        if name not in plan.stored:
            continue
        if len(stages) > 1 and name not in split and all(stage.gathers for stage in stages):
            if plan.funcs.keys() == {name for name, its in plan.stages.items() if its}:
                # Computed inside a wrapper, the running sum stays in a register.
                scheduler.map(func.in_().compute_root(), func.args(), func, reduces=True)
                continue
        func.compute_root()
        for stage in stages:
            if stage.update is None:
                scheduler.map(func, func.args(), func, scheduler.reduces_inline(stage))
            elif name in split and scheduler.wants_partial_sums(stage):
                scheduler.sum_in_parts(stage)
            else:
                scheduler.update(stage)


class _Scheduler:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def map(self, handle: Any, variables: Sequence[Any], func: Any, reduces: bool = False) -> None:
        """Spreads independent points over the machine."""
        raise NotImplementedError

    def update(self, stage: Stage) -> None:
        raise NotImplementedError

    def partial_sums(self, stage: Stage, rvars: Sequence[Any]) -> None:
        raise NotImplementedError

    def prepare_inputs(self, stage: Stage) -> None:
        pass

    def reduces_inline(self, stage: Stage) -> bool:
        inlined = {c.callee for c in stage.calls} - self.plan.stored - self.plan.inputs
        return any(
            inner.update is not None or self.reduces_inline(inner)
            for name in inlined - {stage.func.name()}
            for inner in self.plan.stages[name]
        )

    def wants_partial_sums(self, stage: Stage) -> bool:
        """A sum with more reduced than free dimensions has too few points to go round."""
        return stage.accumulates and len(_summed(stage)) > len(stage.place)

    def sum_in_parts(self, stage: Stage) -> None:
        with contextlib.suppress(hl.HalideError):  # Not associative: it stays whole.
            self.partial_sums(stage, _summed(stage))
        self.update(stage)


def _summed(stage: Stage) -> list[Any]:
    """The RVars that do not move the point written to."""
    moving = set(re.findall(r"[\w$.]+", " ".join(stage.place)))
    if "let" in moving or any(call.callee in moving for call in stage.calls):
        return []
    return [rvar for rvar in stage.rvars if rvar.name() not in moving]


def _fused(handle: Any, variables: Sequence[Any], into: Any) -> Any:
    fused = variables[0]
    for variable in variables[1:]:
        handle.fuse(fused, variable, into)
        fused = into
    return fused


def _variables(stage: Stage) -> list[Any]:
    return [hl.Var(name) for name in stage.pure]


class _CpuScheduler(_Scheduler):
    def __init__(self, plan: Plan, target: Any) -> None:
        super().__init__(plan)
        self.target = target
        self._transposed: set[tuple[str, str]] = set()

    def lanes(self, func: Any) -> int:
        widest = max(32, *(type_.bits() for type_ in func.types()))
        return int(self.target.natural_vector_size(hl.Float(widest)))

    def map(self, handle: Any, variables: Sequence[Any], func: Any, reduces: bool = False) -> None:
        if not variables:
            return
        x, *outer = variables
        task = hl.Var()
        if outer:
            task = _fused(handle, outer, task)
        else:
            handle.split(x, task, x, _ELEMENTS_PER_TASK, _GUARD)
        # Two vectors of running sums hide the latency of each addition.
        handle.vectorize(x, self.lanes(func) * (2 if reduces else 1), _GUARD)
        handle.parallel(task).never_partition([task])

    def update(self, stage: Stage) -> None:
        handle, outer = stage.handle, _variables(stage)
        if stage.pure and stage.pure[0] == stage.place[0]:
            # Inside the reduction, so that a scan down the rows still runs on vectors.
            lane = hl.Var()
            handle.split(outer[0], outer[0], lane, self.lanes(stage.func), _GUARD)
            handle.reorder(lane, *stage.rvars, *outer).vectorize(lane)
            outer = outer[1:] or outer
        if outer:
            handle.parallel(_fused(handle, outer, hl.Var()))

    def _strided_loads(self, stage: Stage) -> list[tuple[str, Call]]:
        """Those that run along a reduced dimension, while the vector runs across it."""
        if not (stage.reduced and stage.pure and stage.gathers):
            return []
        return [
            (reader, load)
            for reader, load in self.plan.loads(stage)
            if stage.pure[0] in load.mentioned - load.variables[0]
            if stage.reduced[0] in load.variables[0]
        ]

    def wants_partial_sums(self, stage: Stage) -> bool:
        read_once = (load.mentioned >= set(stage.pure) for _, load in self._strided_loads(stage))
        return super().wants_partial_sums(stage) or (stage.accumulates and any(read_once))

    def prepare_inputs(self, stage: Stage) -> None:
        """Transposes an operand that is reused, as in a matrix product, for dense vector loads."""
        if self.wants_partial_sums(stage):
            return
        for reader, load in self._strided_loads(stage):
            if (reader, load.callee) in self._transposed:
                continue
            self._transposed.add((reader, load.callee))
            copy = self.plan.funcs[load.callee].in_(self.plan.funcs[reader])
            order = sorted(
                zip(copy.args(), load.variables, strict=True),
                key=lambda pair: stage.pure[0] not in pair[1],
            )
            variables = [variable for variable, _ in order]
            copy.compute_root().reorder_storage(variables).reorder(variables)
            self.map(copy, variables, copy)

    def partial_sums(self, stage: Stage, rvars: Sequence[Any]) -> None:
        """One running sum per vector lane, and per thread if the points are too few."""
        handle, rest, lane_r, lane, part = stage.handle, hl.RVar(), hl.RVar(), hl.Var(), hl.Var()
        lanes, inner = self.lanes(stage.func), rvars[0]
        kept = [(lane_r, lane)]
        if len(rvars) > max(len(stage.place), 1):
            kept.append((rvars[-1], part))
        elif not stage.place:
            chunk, inner = hl.RVar(), hl.RVar()
            handle.split(rvars[0], chunk, inner, _ELEMENTS_PER_TASK, _GUARD)
            kept.append((chunk, part))
        handle.split(inner, rest, lane_r, lanes, _GUARD)
        partial = handle.rfactor(kept)
        others = [var for var in partial.args() if var.name() != lane.name()]
        partial.compute_root().reorder_storage([lane, *others]).reorder([lane, *others])
        partial.vectorize(lane).update().vectorize(lane)
        partial.update().parallel(part if len(kept) > 1 else _fused(partial.update(), others, part))


class _GpuScheduler(_Scheduler):
    def map(self, handle: Any, variables: Sequence[Any], func: Any, reduces: bool = False) -> None:
        if not variables:
            handle.gpu_single_thread()
            return
        # Only a grid's first dimension is long enough for every shape.
        index = _fused(handle, variables, hl.Var())
        handle.gpu_tile(index, hl.Var(), hl.Var(), _THREADS_PER_BLOCK, _GUARD)

    def update(self, stage: Stage) -> None:
        handle, pure, rvars = stage.handle, _variables(stage), stage.rvars
        scatters = len(_summed(stage)) < len(rvars)
        if scatters and stage.accumulates and _is_sum(stage):
            handle.atomic().reorder(*pure, *rvars)
            index = _fused(handle, rvars, hl.RVar())
            block, thread = hl.RVar(), hl.RVar()
            handle.split(index, block, thread, _THREADS_PER_BLOCK, _GUARD)
            handle.gpu_blocks(block).gpu_threads(thread)
        else:
            self.map(handle, pure, stage.func)

    def partial_sums(self, stage: Stage, rvars: Sequence[Any]) -> None:
        """Neighbouring threads sum neighbouring elements; no atomics, so the order is fixed."""
        rest, lane_r, lane, part = hl.RVar(), hl.RVar(), hl.Var(), hl.Var()
        wide = len(rvars) == 1
        stage.handle.split(rvars[0], rest, lane_r, _ELEMENTS_PER_TASK if wide else 32, _GUARD)
        partial = stage.handle.rfactor([(lane_r, lane), *([] if wide else [(rvars[-1], part)])])
        partial.compute_root()
        self.map(partial, partial.args(), partial)
        parts = [lane] if wide else [lane, part]
        partial.update().reorder(*parts, *_variables(stage)) if stage.pure else None
        self.map(partial.update(), [*parts, *_variables(stage)], partial)


def _is_sum(stage: Stage) -> bool:
    own = re.escape(f"{stage.func.name()}({', '.join(stage.place)})")
    return bool(re.match(rf"(\(let .* in )?\((\(\w+\))?{own} \+ ", stage.text))
