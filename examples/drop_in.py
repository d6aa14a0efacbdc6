"""Swaps ht.ops into transformers' Mamba and RT-DETR, and compares a training step.

It needs the `originals` extra. The weights are random, and nothing is downloaded.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers.models.mamba import modeling_mamba
from transformers.models.rt_detr import modeling_rt_detr

import halide_torch as ht


def scan(*arguments: Any, use_mambapy: bool, use_associative_scan: bool, **named: Any) -> Any:
    return ht.ops.selective_scan(*arguments, **named)


def attend(_: Any, value: Tensor, shapes: Tensor, listed: Any, *rest: Any) -> Tensor:
    starts, locations, weights, _ = rest
    return ht.ops.ms_deform_attn(value, shapes, starts, locations, weights)


OUR_SCAN = mock.patch.object(modeling_mamba, "mamba_selective_scan", scan)
OUR_ATTENTION = mock.patch.object(modeling_rt_detr.MultiScaleDeformableAttention, "forward", attend)

Loss = Callable[[], Tensor]


def mamba(small: bool) -> tuple[torch.nn.Module, Loss]:
    width, length = (16, 12) if small else (256, 512)
    config = transformers.MambaConfig(
        vocab_size=256, hidden_size=width, num_hidden_layers=2, use_mambapy=True, use_cache=False
    )
    model, text = transformers.MambaForCausalLM(config), torch.randint(256, (2, length))
    return model, lambda: model(text, labels=text).loss


def rt_detr(small: bool) -> tuple[torch.nn.Module, Loss]:
    side, queries, width = (64, 10, 32) if small else (320, 300, 256)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[16, 32, 64],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        d_model=width,
        num_queries=queries,
        num_labels=5,
    )
    model, images = transformers.RTDetrForObjectDetection(config), torch.rand(2, 3, side, side)
    labels = [{"class_labels": torch.arange(3), "boxes": torch.rand(3, 4) / 2 + 0.2}] * 2
    return model, lambda: model(images, labels=labels).loss


class Step(NamedTuple):
    loss: Tensor
    gradient: Tensor
    seconds: float
    megabytes: float


def peak_megabytes() -> float:
    """Of this process, on Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def train(model: torch.nn.Module, loss_of: Loss) -> Step:
    """The first steps compile kernels, so the fastest counts."""
    seconds = []
    for _ in range(5):
        torch.manual_seed(0)
        model.zero_grad()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = peak_megabytes(), time.perf_counter()
        (loss := loss_of()).backward()
        seconds.append(time.perf_counter() - start)
    megabytes = peak_megabytes() - before
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return Step(loss.detach(), gradient, min(seconds), megabytes)


def compare(name: str, model: torch.nn.Module, loss_of: Loss, swap: Any) -> None:
    before = train(model, loss_of)
    with swap:
        after = train(model, loss_of)
    torch.testing.assert_close(after.loss, before.loss, rtol=1e-4, atol=0)
    error = (after.gradient - before.gradient).norm() / before.gradient.norm()
    assert error < 1e-3, error
    print(f"{name}: the same loss and gradients ({after.loss:.4f}; they differ by {error:.0e})")
    for label, step in (("before", before), ("after", after)):
        print(f"  {label:<6} {step.seconds * 1e3:7.1f} ms {step.megabytes:7.0f} MiB")
    print(f"  {before.seconds / after.seconds:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, for a quick check")
    small = parser.parse_args().small
    torch.manual_seed(0)
    compare("Mamba", *mamba(small), OUR_SCAN)
    compare("RT-DETR", *rt_detr(small), OUR_ATTENTION)
