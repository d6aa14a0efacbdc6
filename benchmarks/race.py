"""Times contenders against one another."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

_SAMPLE_SECONDS = 0.005
_FEWEST_ROUNDS = 5


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 1.0) -> dict[str, float]:
    """Median seconds per call. They take turns, so that drift on the machine hits all alike."""

    def sample(contender: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, contender in contenders.items():
        sample(contender, 2)  # Compiles and warms up.
        calls[name] = max(1, round(_SAMPLE_SECONDS / sample(contender, 1)))
    samples: list[dict[str, float]] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        samples.append({name: sample(run, calls[name]) for name, run in contenders.items()})
    return {name: statistics.median(each[name] for each in samples) for name in contenders}


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n")
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
