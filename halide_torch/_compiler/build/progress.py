"""Runs a build's many jobs, and says how far it is."""

import sys
from collections.abc import Sequence
from typing import Any

from .cache import Entry
from .isolation import Job, run_isolated


def run_all(verb: str, jobs: Sequence[tuple[str, Job]], workers: int | None = None) -> list[Any]:
    """Each job has a label, and gives its result or its BuildError."""
    outcomes: list[Any] = [None] * len(jobs)
    terminal = sys.stderr.isatty()
    running = run_isolated([job for _, job in jobs], workers=workers)
    for done, (index, outcome) in enumerate(running, start=1):
        outcomes[index] = outcome
        line = f"[{done}/{len(jobs)}] {verb} {jobs[index][0]}"
        if terminal:
            print(f"\r{line}\033[K", end="\n" * (done == len(jobs)), file=sys.stderr, flush=True)
        elif isinstance(outcome, Entry) and outcome.built:
            print(line, file=sys.stderr, flush=True)
    return outcomes
