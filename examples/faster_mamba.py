"""Speeds up a training step of transformers' Mamba-2 with one line.

It needs transformers. The weights are random, and nothing is downloaded.
"""

import time

import torch
import transformers

import halide_torch as ht

torch.manual_seed(0)
config = transformers.Mamba2Config(
    vocab_size=256, hidden_size=256, num_hidden_layers=2, num_heads=8, n_groups=1
)
model, text = transformers.Mamba2ForCausalLM(config), torch.randint(256, (2, 1024))


def step() -> tuple[float, float]:
    """The loss, and the seconds that it and its gradients took."""
    start = time.perf_counter()
    loss = model(text, labels=text, use_cache=False).loss
    loss.backward()
    return loss.item(), time.perf_counter() - start


expected, before = min(step() for _ in range(3))
print("replaced", ", ".join(ht.accelerate(model)))
loss, after = min(step() for _ in range(3))  # The first may compile kernels.
assert abs(loss - expected) < 1e-4 * expected
print(f"the same loss, {loss:.4f}")
print(
    f"{before * 1e3:.0f} ms before and {after * 1e3:.0f} after: {before / after:.1f} times as fast"
)
