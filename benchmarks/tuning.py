"""What a minute of ht.tune gains, and what the hand-written imaging operators gain beyond that.

`python -m benchmarks.tuning [NAME ...]` runs the formulas whose names start so.
"""

import os
import sys
import tempfile
from functools import partial
from unittest import mock

import torch

import halide_torch as ht
from halide_torch._runtime.user_operators import define

from .formula_cases import CASES, Case
from .race import print_table, race
from .scheduler import stepper


def row(name: str, case: Case) -> list[str]:
    """Tunes a second copy of the operator, so that the two can take turns."""
    arguments, tuned = case.arguments(), define(case.op._declaration)
    step = stepper(case, arguments)
    step(case.op)
    ht.tune(tuned, *arguments)
    functions = {"default": case.op, "tuned": tuned, "by hand": case.by_hand}
    times = race({key: partial(step, f) for key, f in functions.items() if f}, seconds=3)
    by_hand = f"{times['tuned'] / times['by hand']:.1f}" if case.by_hand else ""
    gain = times["default"] / times["tuned"]
    return [
        name,
        f"{times['default'] * 1e3:.1f}",
        f"{times['tuned'] * 1e3:.1f}",
        f"{gain:.2f}",
        by_hand,
    ]


def main(*names: str) -> None:
    chosen = {n: case for n, case in CASES.items() if case.rivals and n.startswith(names or "")}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HALIDE_TORCH_CACHE=cache),
    ):
        print_table(
            "Tuning for 60 s, forward and backward",
            [
                "Formula",
                "default (ms)",
                "tuned (ms)",
                "times faster",
                "by hand, times faster still",
            ],
            (row(name, case) for name, case in chosen.items()),
        )


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
