"""`ht.ops`, forward and backward, against the originals, eager and compiled.

`python -m benchmarks.ops [NAME ...]` runs the functions whose names start so.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import halide_torch as ht

from . import formula_rivals, originals
from .imaging_measure import EAGER_FREE, in_fresh_process, peak_bytes
from .ops_cases import CALLS, Call
from .race import print_table, race

Function = Callable[..., Any]

# The first of each is the original, or its nearest form in torch.
RIVALS: dict[str, Sequence[Function]] = {
    "causal_conv1d": [originals.causal_conv1d],
    "gated_delta_rule": [originals.gated_delta_rule],
    "mamba2_scan": [originals.mamba2_scan],
    "deform_conv2d": [originals.deform_conv2d],
    "na2d": [formula_rivals.neighbourhood_attention],
    "knn": [formula_rivals.nearest_neighbours],
    "farthest_points": [formula_rivals.farthest_points],
    "selective_scan": [originals.selective_scan],
    "upfirdn2d": [originals.upfirdn2d],
    "chamfer_distance": [formula_rivals.chamfer_by_products, formula_rivals.chamfer_distance],
    "bilateral_blur": [originals.bilateral_blur],
    "spatial_correlation_sample": [lambda a, b, patch_size: formula_rivals.correlation(a, b)],
    "ms_deform_attn": [originals.ms_deform_attn],
    "linear_recurrence": [
        originals.linear_recurrence,
        lambda a, b, dim: formula_rivals.linear_recurrence(a, b),
    ],
}
# torch.compile takes too long over their steps.
_LOOPS = [("linear_recurrence", 1), ("gated_delta_rule", 0), ("farthest_points", 0)]


def stepper(call: Call, scale: int = 1) -> Callable[[Function], object]:
    arguments = call.arguments(scale)
    leaves = [a for a in arguments if isinstance(a, Tensor) and a.requires_grad]

    def results(function: Function) -> list[Tensor]:
        out = function(*arguments, **call.options)
        every = out if isinstance(out, tuple) else [out]
        return [each for each in every if each is not None and each.requires_grad]

    upstream = [torch.randn_like(out) for out in results(getattr(ht.ops, call.function))]
    if not leaves:
        return results
    return lambda function: torch.autograd.grad(results(function), leaves, upstream)


def times(call: Call) -> dict[str, float]:
    torch.compiler.reset()
    step, rivals = stepper(call), RIVALS[call.function]
    contenders = {"ours": partial(step, getattr(ht.ops, call.function))}
    for number, rival in enumerate(rivals):
        contenders[f"eager {number}"] = partial(step, rival)
        if (call.function, number) not in _LOOPS:
            contenders[f"compiled {number}"] = partial(step, torch.compile(rival, dynamic=False))
    found = race(contenders, seconds=2)
    return {
        kind: min((time for name, time in found.items() if name.startswith(kind)), default=math.inf)
        for kind in ("ours", "eager", "compiled")
    }


def peaks(names: Sequence[str]) -> list[list[str]]:
    rows = []
    for name in names:
        call = CALLS[name]
        step, function = stepper(call), getattr(ht.ops, call.function)
        ours, theirs = (peak_bytes(partial(step, f)) for f in (function, RIVALS[call.function][0]))
        large = peak_bytes(partial(stepper(call, scale=10), function))
        sizes = [f"{amount / 2**20:.1f}" for amount in (ours, theirs, large)]
        rows.append([name, *sizes[:2], f"{ours / theirs:.2f}", sizes[2]])
    return rows


def draw(speedups: dict[str, float], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    names = sorted(speedups, key=speedups.__getitem__)
    axes.bar_label(axes.barh(names, [speedups[name] for name in names]), fmt="%.1fx", padding=3)
    axes.set_xlabel(
        "Times as fast as the original, eager or compiled (with backward, 2 CPU threads)"
    )
    axes.xaxis.label.set_fontsize(8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=120)


def main(*prefixes: str, chart: Path | None = None) -> None:
    names = [name for name in CALLS if name.startswith(prefixes or "")]
    speedups: dict[str, float] = {}

    def row(name: str) -> list[str]:
        found = times(CALLS[name])
        speedups[name] = min(found["eager"], found["compiled"]) / found["ours"]
        cells = (f"{seconds * 1e3:.1f}" if seconds < math.inf else "" for seconds in found.values())
        return [f"{name}, {CALLS[name].shape}", *cells, f"{speedups[name]:.1f}"]

    header = ["Function", "ours (ms)", "eager (ms)", "compiled (ms)", "times faster"]
    print_table("ht.ops, forward and backward", header, map(row, names))
    if chart:
        draw(speedups, chart)
    header = ["Function", "ours (MiB)", "eager (MiB)", "ratio", "ours at ten times the size"]
    print_table("Peak memory", header, in_fresh_process(EAGER_FREE, peaks, names))


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
