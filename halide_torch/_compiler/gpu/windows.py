"""The part of each buffer that one GPU block needs, and stages that hold just that part.

Shared memory must have a constant size. So a guest is restated with axes for the places in its
window and for the block, which leaves nothing for Halide to infer.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir.estimates import Estimates
from ..ir.expr import BOUNDARIES, Expr, load, replace, size, walk
from ..ir.folds import all_ranges
from ..ir.intervals import Analysis, Span, first
from ..ir.program import Box, Stage, Values, axes
from ..ir.simplify import simplify, substitute
from ..ir.stages import Stages
from ..rewrites.sums import quotient_up


class Window(NamedTuple):
    starts: Values  # In terms of the block's place.
    shape: tuple[int, ...]
    source: Values  # Where each point comes from, in terms of the axes: itself, or past a border.

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def box(self) -> Box:
        pairs = zip(self.starts, self.shape, strict=True)
        return tuple(Span(start, simplify(start + count - 1)) for start, count in pairs)


def _peeled(index: Expr, axis: Expr) -> tuple[Expr, Expr]:
    """The index without its boundary condition, and that condition applied to the axis."""
    if index.op in BOUNDARIES and not any(limit.variables for limit in index.args[1:]):
        return index.args[0], index.with_args((axis, *index.args[1:]))
    return index, axis


class Block:
    """One tile of an owner."""

    def __init__(self, name: str, owner: Stage, tile: Sequence[int], estimates: Estimates) -> None:
        self.name, self.tile, self._owner, self._estimates = name, tuple(tile), owner, estimates
        self._place = tuple(size(f"block{d}") for d in range(len(tile)))
        self._counts = tuple(quotient_up(s.extent, n) for s, n in zip(owner.box, tile, strict=True))
        whole = (estimates.most(span) <= n for span, n in zip(owner.box, tile, strict=True))
        starts = (
            simplify(span.low + place * (0 if alone else n))
            for span, place, n, alone in zip(owner.box, self._place, tile, whole, strict=True)
        )
        self.windows = {name: Window(tuple(starts), self.tile, owner.axes)}
        self._reads: dict[str, list[tuple[Expr, Analysis]]] = {}
        self.admit(name, owner, self.windows[name])

    def admit(self, name: str, stage: Stage, window: Window) -> None:
        self.windows[name] = window
        analysis = Analysis(all_ranges(stage) | dict(zip(stage.axes, window.box, strict=True)))
        for read in stage.loads():
            self._reads.setdefault(read.detail[0], []).append((read, analysis))

    def window_of(self, name: str, with_border: bool) -> Window | None:
        """Of what the stages so far read, unless it has no constant size.

        A copy may take over their boundary condition, if they agree on one.
        """
        reads, starts, shape, source = self._reads[name], [], [], []
        for d, axis in enumerate(axes(len(reads[0][0].args))):
            peeled = [
                _peeled(e.args[d], axis) if with_border else (e.args[d], axis) for e, _ in reads
            ]
            borders = {border for _, border in peeled} - {axis}
            if len(borders) > 1 or any(index.data for index, _ in peeled):
                return None
            border, spans = borders.pop() if borders else axis, []
            for (index, own), (_, analysis) in zip(peeled, reads, strict=True):
                if own is not border:
                    return None
                spans.append(analysis.span(index))
            span = Analysis({}).union(*spans)
            if not 0 < (most := self._estimates.most(span)) < math.inf:
                return None
            starts.append(span.low)
            shape.append(int(most))
            source.append(border)
        return Window(tuple(starts), tuple(shape), tuple(source))

    def restated(self, stages: Stages, copies: dict[str, Stage]) -> Stages:
        """The guests and then the owner. `copies` hold the buffers that they are keyed by."""
        guests = [name for name in stages if name in self.windows and name != self.name]
        result = {}
        for source, copy in copies.items():
            result[self._local(source)] = self._in_window(copy, self.windows[source], None)
        for name in (name for name in guests if name not in copies):
            result[name] = self._in_window(stages[name], self.windows[name], copies)
        owner = self._owner
        offsets = [axis - span.low for axis, span in zip(owner.axes, owner.box, strict=True)]
        place = [offset // n for offset, n in zip(offsets, self.tile, strict=True)]
        inside = [
            start + offset % n
            for start, offset, n in zip(
                self.windows[self.name].starts, offsets, self.tile, strict=True
            )
        ]
        result[self.name] = self._reading_windows(owner, inside, owner.axes, place, copies)
        return result

    def _local(self, source: str) -> str:
        return f"{self.name}.{source}"

    def _in_window(self, stage: Stage, window: Window, copies: Iterable[str] | None) -> Stage:
        """Past its box it holds values that nothing uses, from reads that stay in bounds."""
        new = axes(len(stage.box) + len(self.tile))
        within, place = new[: len(stage.box)], new[len(stage.box) :]
        point = [start + offset for start, offset in zip(window.starts, within, strict=True)]
        nearest = [span.nearest(index) for span, index in zip(stage.box, point, strict=True)]
        stage = self._reading_windows(stage, point, nearest, place, copies)
        box = (*map(first, window.shape), *map(first, self._counts))
        return Stage(box, stage.values, label=stage.label)

    def _reading_windows(
        self,
        stage: Stage,
        point: Sequence[Expr],
        nearest: Sequence[Expr],
        place: Sequence[Expr],
        copies: Iterable[str] | None,
    ) -> Stage:
        """In shared memory it reads for `point`, and elsewhere for `nearest`."""
        at_place = dict(zip(self._place, place, strict=True))
        local, far = (dict(zip(stage.axes, each, strict=True)) for each in (point, nearest))
        reads: dict[Expr, Expr] = {}
        for e in walk(stage.values):
            name = e.detail[0] if e.op == "load" else None
            if copies is not None and name in self.windows:
                window, index = self.windows[name], []
                for i, start, source in zip(e.args, window.starts, window.source, strict=True):
                    plain = i.args[0] if source.op != "var" else i
                    index.append(substitute(simplify(replace(plain, local) - start), at_place))
                holder = self._local(name) if name in copies else name
                reads[e] = load(holder, (*index, *place), e.type, e.detail[1])
            elif name:
                reads[e] = e.with_args(_moved(i, reads, far, at_place) for i in e.args)
        return stage.map(lambda value: _moved(value, reads, far, at_place))


def _moved(
    e: Expr, reads: dict[Expr, Expr], axes_: dict[Expr, Expr], at_place: dict[Expr, Expr]
) -> Expr:
    return replace(replace(e, {**reads, **axes_}), at_place)
