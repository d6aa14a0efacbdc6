"""Turns a kernel's phases into what one thread does."""

import functools
import itertools
from collections.abc import Sequence

from ..ir.estimates import Estimates
from ..ir.expr import INDEX, TRUE, Expr, apply, cast, const, every, node
from ..ir.intervals import Span, first
from ..ir.program import Values
from ..ir.routines import Loop
from ..ir.simplify import simplify, substitute
from ..rewrites.sums import quotient_up
from .emission import Emitter, unsigned
from .folding import Folder, only_where
from .kernels import BLOCK_NUMBER, THREAD_NUMBER, Kernel, Phase
from .statements import Barrier, Comment, Launch


def lowered(kernel: Kernel, emitter: Emitter, estimates: Estimates, wide: bool) -> Launch:
    """`wide` expects any sizes."""
    emitter.body = []
    body = emitter.body
    lowering, threads = _Lowering(emitter, estimates, kernel.threads), kernel.threads
    if kernel.blocks is not None:
        counts = tuple(kernel.blocks.values())
        emitter.define(dict(zip(kernel.blocks, _digits(BLOCK_NUMBER, counts), strict=True)))
        emitter.define(kernel.leaves)
        lowering.in_a_block(kernel.body)
        return Launch(body, threads, counts, 1, is_wide=False)
    (phase,) = kernel.phases
    counts, teams = _tiles(phase), threads // phase.team
    wide = wide or estimates.points(map(first, counts)) >= 2**31
    type_ = "uint64" if wide else "uint32"
    number = cast(type_, BLOCK_NUMBER) * teams + cast(type_, _team_of(phase, threads))
    total = simplify(
        functools.reduce(Expr.__mul__, (cast(type_, c) for c in counts), const(1, type_))
    )
    is_whole = teams == 1 or (total.op == "const" and total.detail % teams == 0)
    with emitter.only_if(TRUE if is_whole else number < total):
        lowering.tile(phase, simplify(number))
    return Launch(body, threads, counts, teams, wide)


def _digits(number: Expr, counts: Sequence[Expr]) -> Values:
    """The first changes fastest."""
    digits = []
    for position, count in enumerate(counts):
        base, is_last = (
            simplify(cast(number.type, count)),
            all(c is const(1) for c in counts[position + 1 :]),
        )
        digits.append(
            cast(
                INDEX,
                number
                if is_last and count is not const(1)
                else unsigned("remainder", number, base),
            )
        )
        number = unsigned("quotient", number, base)
    return tuple(digits)


def _tiles(phase: Phase) -> Values:
    return tuple(quotient_up(span.extent, phase.tile.get(v, 1)) for v, span in phase.grid.items())


def _team_of(phase: Phase, threads: int) -> Expr:
    return (
        const(0)
        if phase.team == threads
        else unsigned("quotient", THREAD_NUMBER, const(phase.team))
    )


class _Lowering:
    def __init__(self, emitter: Emitter, estimates: Estimates, threads: int) -> None:
        self._emitter, self._estimates, self._threads = emitter, estimates, threads

    def in_a_block(self, body: Sequence[Phase | Loop[Phase]], repeats: bool = False) -> None:
        emitter = self._emitter
        for position, step in enumerate(body):
            if isinstance(step, Loop):
                with emitter.loop(first(step.count), first(step.count)) as counter:
                    emitter.define({step.counter: counter, **step.leaves})
                    self.in_a_block(step.body, repeats=True)  # type: ignore[arg-type]
                continue
            counts = (apply("max", count, 0) for count in _tiles(step))
            numbers = first(functools.reduce(Expr.__mul__, counts, const(1)))
            ours = Span(_team_of(step, self._threads), numbers.high)
            emitter.body.append(Comment(step.label))
            with emitter.loop(ours, numbers, self._threads // step.team) as number:
                self.tile(step, number)
            if repeats or position + 1 < len(body):
                emitter.body.append(Barrier())

    def tile(self, phase: Phase, number: Expr) -> None:
        """The tile with that number."""
        emitter, counts, choices = self._emitter, _tiles(phase), []
        for (variable, span), digit, count in zip(
            phase.grid.items(), _digits(number, counts), counts, strict=True
        ):
            length, digit = phase.tile.get(variable, 1), emitter.let("x", digit, first(count))
            points = [simplify(span.low + digit * length + k) for k in range(length)]
            sure = length if self._estimates.divides(length, span) else 1
            choices.append(
                [(p, TRUE if k < sure else p <= span.high) for k, p in enumerate(points)]
            )
        writes, whole = [], node("all", "handle", phase.writes)
        for choice in itertools.product(*reversed(choices)):
            point = dict(
                zip(reversed(list(phase.grid)), (place for place, _ in choice), strict=True)
            )
            writes.append(
                only_where(substitute(whole, point), simplify(every(valid for _, valid in choice)))
            )
        lane = emitter.let(
            "lane", unsigned("remainder", THREAD_NUMBER, const(phase.team)), first(phase.team)
        )
        Folder(emitter, self._estimates, phase, lane).perform(writes)
