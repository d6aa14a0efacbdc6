"""Whole transformers models, as they come and after `ht.accelerate`.

`python -m benchmarks.models [NAME ...]` runs the models whose names start so.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers

import halide_torch as ht

from .model_cases import MODELS, batch_for, generated_logits, training_step
from .race import print_table, race
from .scheduler import check_agreement

_WIDTH, _LENGTH, _SIDE, _NEW_TOKENS = 256, 1024, 320, 32


def row(name: str) -> list[str]:
    torch.manual_seed(0)
    theirs, batch = MODELS[name](_WIDTH), batch_for(name, _SIDE if name == "RT-DETR" else _LENGTH)
    ht.accelerate(ours := copy.deepcopy(theirs))
    check_agreement(training_step(ours, batch), training_step(theirs, batch))
    tasks: list[Callable[..., object]] = [partial(training_step, batch=batch)]
    if "input_ids" in batch:
        tasks.append(partial(generated_logits, prompt=batch["input_ids"][:, :8], count=_NEW_TOKENS))
    cells = []
    for task in tasks:
        before, after = race(
            {"before": partial(task, theirs), "after": partial(task, ours)}
        ).values()
        cells += [f"{before * 1e3:.0f}", f"{after * 1e3:.0f}", f"{before / after:.1f}"]
    return [name, *cells, *[""] * (6 - len(cells))]


def main(*names: str) -> None:
    transformers.logging.set_verbosity_error()
    header = ["Model", "step (ms)", "accelerated", "times faster"]
    header += [f"{_NEW_TOKENS} tokens (ms)", "accelerated", "times faster"]
    print_table("Whole models", header, (row(n) for n in MODELS if n.startswith(names or "")))


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
