"""From a Program to its kernels."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..ir.costs import CACHED_ELEMENTS, THROUGH_CACHE, THROUGH_MEMORY, total_work
from ..ir.expr import Expr, apply, bits, const, load
from ..ir.intervals import first
from ..ir.program import Input, Program, Stage, Values, sources_of
from ..ir.regions import tidied
from ..ir.routines import Allocate, Loop, Routine, Run, steps_of
from ..ir.scans import one_step, scans_of, with_updates
from ..ir.simplify import simplify, substitute
from ..ir.stages import Stages, output_name
from ..ir.widths import Widths
from ..rewrites.loops import large_scans, routine_of
from ..rewrites.running_sums import with_running_sums_widened
from ..rewrites.setting import Setting
from ..rewrites.storage import dwarfs_the_tensors, is_a_contraction, stored_stages
from .costs import Workload
from .exactness import with_widths, without_masks
from .fusion import Fuser, Unit, chosen_shapes
from .groups import Group, update_phases
from .kernels import BLOCK, SHARED_BYTES, WARP, Buffer, GpuSchedule, Kernel, Key, Phase
from .scans import FEWEST_STEPS, with_prefixes
from .scatters import is_atomic, with_scatters_arranged
from .sums import with_sums_in_parts
from .windows import in_a_block, in_blocks

_Step = Kernel | Allocate | Loop[Kernel]
_WORTH_A_LAUNCH = 1 << 17  # Operations in a step, which one block would take longer for.


def gpu_schedule(
    program: Program,
    places: Values,
    buffers: Mapping[Key, Buffer],
    setting: Setting,
    widths: Widths,
) -> tuple[GpuSchedule, Setting]:
    """`buffers` are the tensors. The Setting knows the sizes that the schedule's loops define."""
    sizes = setting.estimates
    long = {s.scan for s in program.states.values() if sizes.most(s.steps) >= FEWEST_STEPS}
    # A product of matrices reads each state many times, so those are stored.
    products = [stage for stage in program.stages.values() if is_a_contraction(stage, sizes)]
    long -= {program.states[name].scan for name in sources_of(products) if name in program.states}
    program = with_updates(program, long)
    costs: dict[str, float] = {}
    if program.states and _suits_prefixes(program, setting):
        program, costs = with_prefixes(program, setting)
    # Cutting the Program would rename the stages that `costs` are for.
    routine, setting = (
        ([Run.of(program, places)], setting) if costs else routine_of(program, places, setting)
    )
    scheduler = _Scheduler(buffers, setting, widths, costs)
    return GpuSchedule(list(scheduler.on_the_host(routine)), scheduler.buffers), setting


def _suits_prefixes(program: Program, setting: Setting) -> bool:
    """A scan that reads another needs that one's every state."""
    scans, large = scans_of(program), large_scans(program, setting.estimates)
    read = {
        program.states[n].scan
        for scan, parts in scans.items()
        for n in program.upstream(parts)
        if n in program.states and n not in parts
    }
    return all(one_step(program, scan) for scan in scans) and not read & large


class _Scheduler:
    def __init__(
        self,
        buffers: Mapping[Key, Buffer],
        setting: Setting,
        widths: Widths,
        costs: Mapping[str, float],
    ) -> None:
        self.buffers, self._setting, self._widths, self._costs = (
            dict(buffers),
            setting,
            widths,
            costs,
        )
        self._parts = itertools.count()

    def on_the_host(self, routine: Routine) -> Iterator[_Step]:
        for step in routine:
            if isinstance(step, Allocate):
                self.buffers[step.name, 0] = Buffer(step.name, step.buffer.type, step.buffer.box)
                yield step
            elif isinstance(step, Run):
                yield from self._launches(step)
            elif step.parallel or self._is_light(step):
                yield from self._resident(step)
            else:
                yield replace(step, body=list(self.on_the_host(step.body)))  # type: ignore[arg-type, misc]

    def _is_light(self, loop: Loop[Run]) -> bool:
        stages = (stage for run in steps_of(loop.body) for stage in run.program.every_stage())
        return sum(total_work(stage, self._setting.estimates) for stage in stages) < _WORTH_A_LAUNCH

    def _stages(
        self, run: Run, setting: Setting, part: int, alone: bool
    ) -> tuple[Stages, dict[str, Expr | None]]:
        """Those that get a buffer, under names that no other part has; and where outputs go."""
        program, sizes = (
            with_running_sums_widened(run.program, setting.estimates),
            setting.estimates,
        )
        scans = [s for s in program.stages.values() if s.update and not s.is_pointwise]
        scans = [s for s in scans if s.update and not s.update.combine]

        def buffer_cost(name: str) -> float:
            stage = program.stages.get(name)
            if name in self._costs or stage is None:
                return self._costs.get(name, THROUGH_CACHE)
            # A product that feeds a stored scan takes no more room than the scan does.
            room = max((sizes.points(s.box) for s in scans if name in sources_of([s])), default=0)
            fits = sizes.points(stage.box) <= room and is_a_contraction(stage, sizes)
            if not fits and dwarfs_the_tensors(stage, program, sizes):
                return math.inf
            return (
                2 * THROUGH_MEMORY
                if sizes.points(stage.box) > CACHED_ELEMENTS
                else 4 * THROUGH_CACHE
            )

        stages = {
            name: tidied(stage)
            for name, stage in stored_stages(program, buffer_cost, setting).items()
        }
        stages = with_scatters_arranged(stages, setting)
        stages = with_sums_in_parts(stages, setting) if alone else stages
        stages = {
            name: without_masks(with_widths(stage, self._widths)) for name, stage in stages.items()
        }

        def renamed(e: Expr) -> Expr:
            is_ours = e.op == "load" and e.detail[0] in stages
            return load(f"{e.detail[0]}/{part}", e.args, e.type, e.detail[1]) if is_ours else e

        result = {f"{name}/{part}": stage.transform(renamed) for name, stage in stages.items()}
        for name, stage in result.items():
            for i, value in enumerate(stage.values):
                self.buffers[name, i] = Buffer(f"{name}.{i}", value.type, stage.box)
        outputs: dict[str, Expr | None] = {}
        for position, place in enumerate(run.places):
            name = f"{output_name(position)}/{part}"
            if (
                alone
                and (source := self._copied(result[name], place, result))
                and source[0] not in outputs
            ):
                self.buffers[source], outputs[source[0]] = self.buffers[place.detail], None
                del result[name]
            else:
                outputs[name] = place
        return result, outputs

    def _copied(self, output: Stage, place: Expr, stages: Stages) -> Key | None:
        """The stage that it only copies, which can then be written in its place."""
        (value,), target = output.values, self.buffers[place.detail]
        source = stages.get(value.detail[0]) if value.op == "load" else None
        is_whole = place.args == output.axes == value.args and target.type == value.type
        return (
            value.detail if source and is_whole and source.box == output.box == target.box else None
        )

    def _launches(self, run: Run) -> Iterator[_Step]:
        part = next(self._parts)
        with self._setting.choices.part(f"part {part}") as choices:
            setting = replace(self._setting, choices=choices)
            stages, outputs = self._stages(run, setting, part, alone=True)
            units = Fuser(stages, outputs, self.buffers, setting).units()
            kernels: list[Kernel] = []
            taken: list[Unit] = []
            for unit in reversed(units):
                if unit in taken:
                    continue
                if blocked := in_blocks(unit, units, frozenset(outputs), self.buffers, setting):
                    self.buffers |= blocked.buffers
                    taken += blocked.guests
                    kernels.insert(0, blocked.kernel)
                else:
                    kernels[:0] = [
                        Kernel([phase]) for phase in chosen_shapes(unit, self.buffers, setting)
                    ]
        allocated: set[Key] = set()
        for kernel in kernels:
            for key in sorted(kernel.keys() - allocated):
                if (
                    key[0] in stages
                    and self.buffers[key].name == f"{key[0]}.{key[1]}"
                    and self.buffers[key].role == "scratch"
                ):
                    allocated.add(key)
                    yield _allocation(self.buffers[key])
            yield kernel

    def _resident(self, loop: Loop[Run]) -> Iterator[_Step]:
        """One kernel, with a block for each turn of a parallel loop, or else one block."""
        own: list[Key] = []
        body = list(self._in_a_block(loop.body if loop.parallel else [loop], own))
        kernel = Kernel(
            body,
            {loop.counter: loop.count} if loop.parallel else {},
            loop.leaves if loop.parallel else {},
        )
        room, sizes = float(SHARED_BYTES), self._setting.estimates
        most = {key: [max(sizes.most(span), 1) for span in self.buffers[key].box] for key in own}
        for key in sorted(kernel.keys() & {*own}, key=lambda key: (math.prod(most[key]), key)):
            buffer = self.buffers[key]
            size = math.prod(most[key]) * max(bits(buffer.type) // 8, 1) + 16
            if size <= room:
                room -= size
                self.buffers[key] = buffer._replace(
                    role="shared", capacity=const(math.prod(most[key]))
                )
                continue
            capacity = const(1)
            for span in buffer.box:
                capacity *= apply("max", substitute(span.extent, self._setting.extremes), 1)
            self.buffers[key] = buffer._replace(capacity=simplify(capacity))
            yield Allocate(
                buffer.name,
                Input(
                    buffer.type, (first(simplify(capacity)), *[first(loop.count)] * loop.parallel)
                ),
            )
        yield kernel

    def _in_a_block(self, routine: Routine, own: list[Key]) -> Iterator[Phase | Loop[Phase]]:
        for step in routine:
            if isinstance(step, Allocate):
                self.buffers[step.name, 0] = Buffer(step.name, step.buffer.type, step.buffer.box)
                own.append((step.name, 0))
            elif isinstance(step, Loop):
                yield replace(step, body=list(self._in_a_block(step.body, own)))  # type: ignore[arg-type, misc]
            else:
                yield from self._phases(step, own)

    def _phases(self, run: Run, own: list[Key]) -> Iterator[Phase]:
        sizes = self._setting.estimates
        part = next(self._parts)
        with self._setting.choices.part(f"part {part}") as choices:
            stages, outputs = self._stages(
                run, replace(self._setting, choices=choices), part, alone=False
            )
        for name, stage in stages.items():
            own += [(name, i) for i in range(len(stage.values))]
            phases = (
                update_phases(name, stage, is_atomic(stage, sizes))
                if stage.update
                else [Group.of(name, stage).phase([name], outputs)]
            )
            for phase in phases:
                yield in_a_block(
                    Workload(phase, self.buffers, sizes), sizes, (1, 4, 8, WARP, BLOCK)
                )[0]


def _allocation(buffer: Buffer) -> Allocate:
    return Allocate(
        buffer.name, Input(buffer.type, tuple(first(span.extent) for span in buffer.box))
    )
