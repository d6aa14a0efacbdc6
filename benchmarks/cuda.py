"""Times the operators against eager torch on a GPU: `python -m benchmarks.cuda`.

Exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import halide_torch as ht
from benchmarks import imaging_references
from benchmarks.race import print_table

ADD_TARGET, MULADD_TARGET = 0.95, 1.5  # Times eager's speed, at the largest size.
_CALLS_PER_SAMPLE = 10


def race(contenders: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Median microseconds per call, by CUDA events. Taking turns spreads any drift."""

    def sample(contender: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_CALLS_PER_SAMPLE):
            contender()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / _CALLS_PER_SAMPLE

    _warm_up, *samples = ([sample(each) for each in contenders] for _ in range(rounds + 1))
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def eager_muladd(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


def report_pointwise(
    name: str, eager: Callable[..., Tensor], operands: int, largest: int, rounds: int
) -> float:
    """Returns the speedup at the largest size."""
    ours, rows = getattr(ht, name), []
    for exponent in range(largest % 4 + 8, largest + 1, 4):
        inputs = [torch.randn(1 << exponent, device="cuda") for _ in range(operands)]
        torch.testing.assert_close(ours(*inputs), eager(*inputs))
        our_time, eager_time = race([partial(ours, *inputs), partial(eager, *inputs)], rounds)
        gigabytes_per_second = (operands + 1) * inputs[0].nbytes / our_time / 1000
        figures = (our_time, eager_time, eager_time / our_time, gigabytes_per_second)
        rows.append([f"2^{exponent}", *(f"{figure:.2f}" for figure in figures)])
    print_table(f"{name}, float32", ["elements", "ours, µs", "eager, µs", "speedup", "GB/s"], rows)
    return eager_time / our_time


def forward(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> object:
    with torch.no_grad():
        return function(*inputs)


def both_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> object:
    output = function(*inputs)
    return torch.autograd.grad(output, inputs, output.detach())


def report_imaging(side: int, rounds: int) -> None:
    image = (1, 3, side, side)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "bilateral_slice_apply": [(1, 12, 8, 16, 16), (1, side, side), image],
        "pixel_conv": [image, (1, 25, side, side)],
        "ssim_map": [image, image],
    }
    rows = []
    for name, its_shapes in shapes.items():
        inputs = [torch.rand(shape, device="cuda", requires_grad=True) for shape in its_shapes]
        ours, eager = getattr(ht.imaging, name), getattr(imaging_references, name)
        # cuDNN's convolutions use TF32.
        torch.testing.assert_close(ours(*inputs), eager(*inputs), rtol=1e-2, atol=2e-2)
        for label, run in (("forward", forward), ("forward and backward", both_passes)):
            our_time, eager_time = race([partial(run, f, inputs) for f in (ours, eager)], rounds)
            figures = (our_time, eager_time, eager_time / our_time)
            rows.append([name, label, *(f"{figure:.2f}" for figure in figures)])
    header = ["operator", "pass", "ours, µs", "eager, µs", "speedup"]
    print_table(f"Imaging, float32, {side} x {side}", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=26, help="log2 of the most elements")
    parser.add_argument("--side", type=int, default=1024, help="height and width of the images")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    add = report_pointwise("add", torch.add, 2, options.largest, options.rounds)
    muladd = report_pointwise("muladd", eager_muladd, 3, options.largest, options.rounds)
    report_imaging(options.side, options.rounds)

    targets = [("add", add, ADD_TARGET), ("muladd", muladd, MULADD_TARGET)]
    rows = [
        [name, f"{speedup:.2f}", f"{target:.2f}", "met" if speedup >= target else "missed"]
        for name, speedup, target in targets
    ]
    header = ["operator", "speedup", "target", "verdict"]
    print_table(f"Targets at 2^{options.largest} elements", header, rows)
    sys.exit(any(speedup < target for _, speedup, target in targets))


if __name__ == "__main__":
    main()
