"""Measures schedules for an operator's passes, and keeps the fastest."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from .._compiler.build import first_use
from .._compiler.build.isolation import available_cores
from .._compiler.build.kernels import KernelRequest
from .._compiler.errors import Refusal
from .._compiler.schedule.search import Answers, Search
from .._spec.operators import DerivativePath, order_of
from .trials import Timing, Trial, Trials

_FASTER = 0.97  # A smaller gain may be noise.
_TO_CONFIRM = 1.0  # Seconds.


@dataclass
class _Pass:
    number: int
    request: KernelRequest
    search: Search
    default: Path
    best: Path
    seconds: float = 0  # The default's.
    gain: float = 1
    spent: float = 0


class Tuner:
    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds, self._start = name, seconds, time.monotonic()

    def _left(self) -> float:
        return self._seconds - (time.monotonic() - self._start)

    def tune(self, calls: Sequence[tuple[KernelRequest, Trial]]) -> dict[DerivativePath, Answers]:
        layout = "{desc} {bar} {n:.0f}/{total:.0f} s{postfix}"
        with (
            Trials([call for _, call in calls]) as self._trials,
            tqdm(desc=f"tuning {self._name}", total=self._seconds, bar_format=layout) as self._bar,
        ):
            self._passes = [p for i, (r, _) in enumerate(calls) if (p := self._default(i, r))]
            going = list(self._passes)
            while going and self._left() > _TO_CONFIRM:
                # Each pass gets its share of the time, as it takes its share of a step.
                chosen = min(going, key=lambda p: p.spent / max(p.seconds / p.gain, 1e-9))
                if not self._improve(chosen):
                    going.remove(chosen)
                self._show()
            for each in self._passes:
                if each.best != each.default:
                    each.gain = self._gain(each, each.default, each.best, self._seconds)
            self._show(finished=True)
        return {p.request.kernel.path: p.search.best if p.gain > 1 else {} for p in self._passes}

    def _default(self, number: int, request: KernelRequest) -> _Pass | None:
        """It is built whatever the time, since the operator needs it anyway."""
        try:
            library, questions = first_use.build_candidate(replace(request, answers={}))
        except Refusal:
            if not order_of(request.kernel.path):
                raise
            return None
        return _Pass(number, request, Search(questions), library, library)

    def _improve(self, chosen: _Pass) -> bool:
        """Returns whether there was anything to try."""
        start = time.monotonic()
        proposals = [p for _ in range(available_cores()) if (p := chosen.search.propose())]
        requests = [replace(chosen.request, answers=answers) for answers in proposals]
        built = first_use.build_candidates(requests, self._left() - _TO_CONFIRM)
        for answers, candidate in zip(proposals, built, strict=True):
            if candidate and self._left() > _TO_CONFIRM:
                library, questions = candidate
                gain = self._gain(chosen, chosen.best, library, self._left() - _TO_CONFIRM)
                if gain > 1 and self._gain(chosen, chosen.best, library, self._left()) > 1:
                    chosen.search.adopt(answers, questions)
                    chosen.best, chosen.gain = library, chosen.gain * gain
        chosen.spent += time.monotonic() - start
        return bool(proposals)

    def _gain(self, chosen: _Pass, holder: Path, challenger: Path, seconds: float) -> float:
        """1 unless the challenger is right and faster."""
        timing = self._trials.race(chosen.number, holder, challenger, seconds)
        if not isinstance(timing, Timing):
            return 1
        chosen.seconds = chosen.seconds or timing.seconds
        return 1 / timing.ratio if timing.ratio < _FASTER else 1

    def _show(self, finished: bool = False) -> None:
        gains = (
            f"{'backward' if order_of(p.request.kernel.path) else 'forward'} {p.gain:.2f}x"
            for p in self._passes
        )
        self._bar.n = min(self._seconds - self._left(), self._seconds)
        self._bar.total = self._bar.n if finished else self._seconds
        self._bar.set_postfix_str(", ".join(gains))
