"""Bare formulas, forward and backward, against the best of eager PyTorch and torch.compile.

`python -m benchmarks.scheduler [NAME ...]` runs the formulas whose names start so.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .formula_cases import CASES, Case
from .imaging_measure import Machine, measure_machine
from .race import print_table, race


def _tensors(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def stepper(case: Case, arguments: Sequence[Any]) -> Callable[[Any], list[Tensor]]:
    """Takes a function through forward and backward, and returns its results and gradients."""
    leaves = [a for a in arguments if isinstance(a, Tensor) and a.requires_grad]
    upstream = [torch.randn_like(result) for result in _tensors(case.op(*arguments))]

    def step(function: Any) -> list[Tensor]:
        results = _tensors(function(*arguments))
        return [*results, *torch.autograd.grad(results, leaves, upstream)]

    return step


def check_agreement(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """On the whole: a sample that rounds into the next cell has another gradient."""
    for value, expected in zip(ours, theirs, strict=True):
        assert (value - expected).abs().mean() <= 1e-3 * expected.abs().mean()


def _limits(
    case: Case, arguments: Sequence[Any], written: Sequence[Tensor], machine: Machine
) -> tuple[float, float]:
    """Each pass reads the inputs, unless it is linear in them, and backward reads `upstream`."""
    inputs = sum(a.nbytes for a in arguments if isinstance(a, Tensor))
    gradients = sum(a.nbytes for a in arguments if isinstance(a, Tensor) and a.requires_grad)
    writes = sum(tensor.nbytes for tensor in written)
    reads = inputs * (1 if case.passes == 2 else 2) + writes - gradients
    memory = reads / machine.bytes_read + writes / machine.bytes_written
    return memory, case.operations * case.passes / machine.operations


def row(name: str, case: Case, machine: Machine) -> list[str]:
    torch.compiler.reset()
    arguments = case.arguments()
    step = stepper(case, arguments)
    written = step(case.op)
    contenders = {"ours": partial(step, case.op)}
    for rival in case.rivals:
        check_agreement(written, step(rival))
        contenders[f"eager {rival.__name__}"] = partial(step, rival)
        if case.compiles:
            compiled = torch.compile(rival, dynamic=False)
            contenders[f"compiled {rival.__name__}"] = partial(step, compiled)
    times = race(contenders, seconds=3)
    ours, best = times.pop("ours"), min(times, key=times.__getitem__)
    memory, arithmetic = _limits(case, arguments, written, machine)
    limit = "memory" if memory > arithmetic else "arithmetic"
    return [
        f"{name}, {case.shape}",
        f"{ours * 1e3:.1f}",
        f"{times[best] * 1e3:.1f} ({best.split()[0]})",
        f"{times[best] / ours:.1f}",
        f"{ours / max(memory, arithmetic):.1f} ({limit})",
    ]


def main(*names: str) -> None:
    machine = measure_machine()
    chosen = {n: case for n, case in CASES.items() if case.rivals and n.startswith(names or "")}
    print_table(
        f"The formula alone. sum reads {machine.bytes_read / 1e9:.0f} GB/s, fill_ writes "
        f"{machine.bytes_written / 1e9:.0f} GB/s, mm does {machine.operations / 1e9:.0f} GFLOP/s",
        ["Formula", "ours (ms)", "best rival (ms)", "times faster", "times the limit"],
        (row(name, case, machine) for name, case in chosen.items()),
    )


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
