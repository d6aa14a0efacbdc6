"""Cuts stages into a GPU's blocks, whose threads share their producers and inputs."""

import collections
import itertools
import math
from typing import NamedTuple

from ..ir.costs import evaluations
from ..ir.estimates import Estimates
from ..ir.expr import Expr, bits, load, walk
from ..ir.folds import all_ranges, outermost_folds
from ..ir.footprints import Footprints
from ..ir.intervals import Analysis
from ..ir.program import Program, Stage, axes
from ..ir.stages import Stages, with_stages
from ..ir.strides import stride
from ..rewrites.setting import Setting
from ..rewrites.tables import always_reads
from .block_sums import RUNS
from .placement import GpuPlacement, GpuSchedule
from .windows import Block, Window

THREADS = 256
_SHARED_WORDS = 12 * 1024  # 48 KiB, which every GPU gives a block unasked.
_BLOCKS_AT_ONCE = 32
_FROM_SHARED, _FROM_L1, _SCATTERED = 1, 16, 50  # To read an element again.
_GLOBAL = 100  # Operations in the time of one element: 40 on an H100, and more on smaller GPUs.
_LAUNCH = 1e5
_SHORT_AXIS, _LONGEST_ROW = 32, 4096
_TILES = ((256, 1), (32, 1), (8, 1), (64, 1), (32, 8), (32, 16), (32, 24), (32, 32), (64, 32))
_SERIAL_STEPS = 16
_VECTOR, _FILLS_A_GPU = 4, 1 << 17
_UNSAFE_PAST_THE_BOX = ("promise", "require", "print")


class _Group(NamedTuple):
    cost: float  # Less what the guests would cost on their own.
    block: Block
    guests: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()


class Blocker:
    def __init__(self, program: Program, setting: Setting) -> None:
        self._program, self._setting, self._sizes = program, setting, setting.estimates
        self._prints = Footprints(program, setting.estimates)
        self._stages = self._prints.stages
        self._reads = {
            name: [
                (e, n / self._points(name))
                for e, n in evaluations(stage, self._sizes)
                if e.op == "load"
            ]
            for name, stage in self._stages.items()
        }

    def place(self) -> tuple[GpuSchedule, float]:
        stages: Stages = {}
        placements: dict[str, GpuPlacement] = {}
        cost = 0.0
        for name, stage in reversed(self._stages.items()):
            if name in placements:
                continue
            # Halide loses track of which block is which if it must divide by a size to find out.
            known = all(map(self._sizes.known, stage.box[:-1]))
            groups = self._groups(name) if known and self._tiles(stage) else {}
            width = _width(stage, self._program, self._sizes)
            groups = {text: group for text, group in groups.items() if group.guests or width == 1}
            costs = {"none": 0.0} | {text: group.cost for text, group in groups.items()}
            whole = self._alone(name) - min(costs.values())
            chosen = self._setting.choices.pick(
                f"{name} blocks", {t: c + whole for t, c in costs.items()}
            )
            cost += costs[chosen]
            if group := groups.get(chosen):
                members = self._restated(group)
                placements |= dict.fromkeys(members, GpuPlacement(owner=name))
                placements[name] = GpuPlacement(tile=group.block.tile)
            else:
                members, atomic = {name: stage}, _is_shared_out(stage, self._setting)
                placements[name] = GpuPlacement(width=width, unrolled=False, atomic=atomic)
            stages = members | stages
        schedule = GpuSchedule(with_stages(self._program, stages), placements)
        return schedule, cost + sum(map(self._alone, self._stages))

    def _points(self, name: str) -> float:
        return self._sizes.points(self._prints.boxes[name])

    def _tiles(self, stage: Stage) -> bool:
        """Whether it can be computed on whole tiles, which reach past its box."""
        safe = not any(e.op in _UNSAFE_PAST_THE_BOX for e in walk(stage.expressions()))
        return (
            stage.is_map and bool(stage.box) and safe and always_reads(stage, self._setting.derived)
        )

    def _groups(self, owner: str) -> dict[str, _Group]:
        stage, sizes = self._stages[owner], self._sizes
        most = [max(sizes.most(span), 1) for span in stage.box]
        short = {d: int(most[d]) for d in range(len(most)) if most[d] <= _SHORT_AXIS}
        short = dict(
            itertools.takewhile(
                lambda item: math.prod(most[: item[0] + 1]) <= THREADS, short.items()
            )
        )
        long = [d for d in range(len(most)) if d not in short][:2]
        rows = [(int(most[d]), n) for d in long[:1] if most[d] <= _LONGEST_ROW for n in (1, 8)]
        groups = {}
        for pair in (*_TILES, *rows):
            chosen = short | {d: int(min(n, most[d])) for d, n in zip(long, pair, strict=False)}
            tile = [chosen.get(d, 1) for d in range(len(most))]
            text = "x".join(map(str, reversed(tile)))
            if text not in groups and (group := self._group(owner, tile)):
                groups[text] = group
        return groups

    def _group(self, owner: str, tile: list[int]) -> _Group | None:
        """Takes in producers one by one, and stops where that costs least."""
        block, guests = Block(owner, self._stages[owner], tile, self._sizes), list[str]()
        spans = zip(self._stages[owner].box, tile, strict=True)
        blocks = math.prod(math.ceil(self._sizes.extent(span) / n) for span, n in spans)
        options = [self._priced(block, (), blocks)]
        for name, stage in reversed(self._stages.items()):
            inside = self._prints.readers[name] and self._prints.readers[name] <= {owner, *guests}
            inside = inside and not name.endswith(RUNS)
            if (
                inside
                and self._tiles(stage)
                and (window := block.window_of(name, with_border=False))
            ):
                each = self._prints.work[name] + 2 * _FROM_SHARED
                pays = blocks * window.points * each <= 2 * self._alone(name)
                if pays and self._held(block.windows | {name: window}) <= _SHARED_WORDS:
                    guests.append(name)
                    block.admit(name, stage, window)
                    options.append(self._priced(block, tuple(guests), blocks))
        best = min(options, key=lambda group: group.cost)
        return best if best.guests or best.copies else None

    def _held(self, windows: dict[str, Window]) -> float:
        """By all but the owner, which comes first. Halide misplaces buffers of unlike widths."""
        held = dict([*windows.items()][1:])
        if len({bits(type_) for name in held for type_ in self._types(name)}) > 1:
            return math.inf
        sizes = [window.points * self._prints.words[name] for name, window in held.items()]
        # Halide reuses a dead buffer's place, but only a chain leaves no doubt about its order.
        chain = all(
            self._prints.readers[name] & windows.keys() == {reader} and len(self._types(name)) == 1
            for reader, name in itertools.pairwise(windows)
        )
        return min(sum(sizes), 3 * max(sizes)) if chain else sum(sizes)

    def _types(self, name: str) -> list[str]:
        stage = self._stages.get(name)
        return [v.type for v in stage.values] if stage else [self._program.inputs[name].type]

    def _priced(self, block: Block, guests: tuple[str, ...], blocks: float) -> _Group:
        """Also chooses the buffers to copy into shared memory."""
        members, each = (block.name, *guests), 0.0
        uses: dict[str, float] = collections.defaultdict(float)
        again: dict[str, float] = collections.defaultdict(float)
        for name in members:
            points = block.windows[name].points
            each += (
                math.ceil(points / THREADS) * THREADS * (self._prints.work[name] + 2 * _FROM_SHARED)
            )
            for read, count in self._reads[name]:
                uses[read.detail[0]] += points * count
                again[read.detail[0]] += points * count * self._again(name, read)
        each += math.prod(block.tile) * self._prints.words[block.name] * _GLOBAL
        copies: list[str] = []
        windows = {name: block.windows[name] for name in members}
        for source in sorted(uses.keys() - {*members}, key=lambda name: (-again[name], name)):
            window = block.window_of(source, with_border=True)
            distinct = min(uses[source], window.points if window else self._points(source))
            each += distinct * self._prints.words[source] * _GLOBAL
            copying = (
                window.points * (_FROM_L1 + 4 * _FROM_SHARED) + uses[source] * _FROM_SHARED
                if window
                else math.inf
            )
            gains = copying < again[source] and self._may_copy(source)
            if window and gains and self._held(windows | {source: window}) <= _SHARED_WORDS:
                copies.append(source)
                windows[source] = window
            each += copying if source in copies else again[source]
        chosen = Block(block.name, self._stages[block.name], block.tile, self._sizes)
        chosen.windows = windows
        cost = each * max(blocks, (blocks + _BLOCKS_AT_ONCE) / 2) + _LAUNCH
        return _Group(cost - sum(map(self._alone, members)), chosen, guests, tuple(copies))

    def _may_copy(self, name: str) -> bool:
        return all(span.bounded for span in self._program.box_of(name))

    def _again(self, name: str, read: Expr) -> float:
        """A warp's reads are cheap if they lie side by side."""
        stage = self._stages[name]
        across = [
            axis
            for axis, span in zip(stage.axes, stage.box, strict=True)
            if self._sizes.extent(span) > 4
        ]
        steps = [stride(index, across[0]) for index in read.args] if across else []
        rows = [
            d
            for d, span in enumerate(self._program.box_of(read.detail[0]))
            if self._sizes.extent(span) > 4
        ]
        return (
            _FROM_L1
            if all(step == 0 for step in steps[rows[0] + 1 if rows else len(steps) :])
            else _SCATTERED
        )

    def _alone(self, name: str) -> float:
        prints, points = self._prints, self._points(name)
        threads = max(points, (points + THREADS * _BLOCKS_AT_ONCE) / 2)
        cost = _LAUNCH + threads * (prints.work[name] + prints.words[name] * _GLOBAL)
        cost += threads * sum(count * self._again(name, read) for read, count in self._reads[name])
        for source, count in prints.reads[name].items():
            cost += min(count * points, self._points(source)) * prints.words[source] * _GLOBAL
        return cost

    def _restated(self, group: _Group) -> Stages:
        block, copies = group.block, {}
        members = [self._stages[name] for name in (block.name, *group.guests)]
        for source in group.copies:
            window, spans = block.windows[source], []
            for stage in members:
                analysis = Analysis(all_ranges(stage), 1)
                for read in (e for e in stage.loads() if e.detail[0] == source):
                    pairs = zip(read.args, window.source, strict=True)
                    spans.append(
                        [analysis.span(i if s.op == "var" else i.args[0]) for i, s in pairs]
                    )
            # What is read, and not the source's own box, so that a read past its end is reported.
            box = tuple(Analysis({}, 1).union(*column) for column in zip(*spans, strict=True))
            types = enumerate(self._types(source))
            values = tuple(load(source, window.source, type_, i) for i, type_ in types)
            copies[source] = Stage(box, values, label=f"a copy for {members[0].label}")
        return block.restated(self._stages, copies)


def _width(stage: Stage, program: Program, sizes: Estimates) -> int:
    """A thread takes four points where every tensor that moves along the row stays aligned."""
    if not (stage.is_map and stage.box) or outermost_folds(stage.values):
        return 1
    row, (x,) = stage.box[0], axes(1)
    reads = [e for e in stage.loads() if x in e.variables]
    along = all(e.args[0] is x and not any(x in i.variables for i in e.args[1:]) for e in reads)
    same_rows = all(program.box_of(e.detail[0])[0] == row for e in reads)
    single = all(bits(e.type) == 32 for e in (*reads, *stage.values))
    many = sizes.points(stage.box) >= _FILLS_A_GPU
    fits = sizes.divides(_VECTOR, row) and row.low.op == "const" and not row.low.detail
    return _VECTOR if reads and along and same_rows and single and many and fits else 1


def _is_shared_out(stage: Stage, setting: Setting) -> bool:
    """Whether a scatter's steps should go to many threads. Halide has no narrow atomics."""
    update, estimates = stage.update, setting.estimates
    if not update or not update.combine or bits(stage.values[0].type) < 32:
        return False
    if any(e.op == "fold" for e in walk((*update.place, *update.values, update.where))):
        return False
    if math.prod(map(estimates.most, update.loops)) <= _SERIAL_STEPS:
        return False
    # Pure axes give it threads already, so what is likely a short margin may stay in order.
    margin = update.pure and not any(index.data for index in update.place)
    return not (margin and estimates.points(update.loops) <= _SERIAL_STEPS)
