"""Races the operators against eager and compiled torch on a GPU: `python -m benchmarks.cuda`.

Exits with 1 if a target is missed.
"""

import argparse
import importlib.util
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
_ROUNDS = 15
_COLUMNS = ["ours, µs", "best rival", "speedup", "in a graph: ours, µs", "best rival", "speedup"]

Contender = Callable[[], object]


def race(contenders: Sequence[Contender]) -> list[float]:
    """Median microseconds per call, by CUDA events. Taking turns spreads any drift."""

    def sample(contender: Contender) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        contender()  # Keeps the GPU busy while the first timed call is being queued.
        start.record()
        for _ in range(_CALLS_PER_SAMPLE):
            contender()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / _CALLS_PER_SAMPLE

    _warm_up, *samples = ([sample(each) for each in contenders] for _ in range(_ROUNDS + 1))
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def captured(contender: Contender) -> Contender:
    """The same kernels as a CUDA graph, which takes the host's time out of the race."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        contender()
    return graph.replay


def called_and_replayed(contenders: Sequence[Contender]) -> list[str]:
    """The cells for `_COLUMNS`. The first contender is ours."""
    cells = []
    for ours, *rivals in (race(contenders), race([captured(each) for each in contenders])):
        cells += [f"{ours:.0f}", f"{min(rivals):.0f}", f"{min(rivals) / ours:.1f}"]
    return cells


def eager_muladd(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


def race_pointwise(name: str, label: str, inputs: Sequence[Tensor]) -> tuple[float, list[str]]:
    """The speedup over eager, and a row of the table."""
    ours, eager = getattr(ht, name), torch.add if name == "add" else eager_muladd
    torch.testing.assert_close(ours(*inputs), eager(*inputs))
    our_time, eager_time = race([partial(ours, *inputs), partial(eager, *inputs)])
    moved = sum(tensor.nbytes for tensor in (*inputs, ours(*inputs)))
    times = f"{our_time:.1f}", f"{eager_time:.1f}", f"{eager_time / our_time:.2f}"
    return eager_time / our_time, [name, label, *times, f"{moved / our_time / 1000:.0f}"]


def report_pointwise(largest: int) -> dict[str, float]:
    """Returns the speedups at the largest size."""
    random = partial(torch.randn, device="cuda")
    speedups, rows = {}, []
    for name, operands in (("add", 2), ("muladd", 3)):
        for exponent in (10, largest - 4, largest):
            inputs = [random(1 << exponent) for _ in range(operands)]
            speedups[name], row = race_pointwise(name, f"2^{exponent}", inputs)
            rows.append(row)

    height, width = 1 << largest // 2, 1 << (largest + 1) // 2
    a, b = random(2, height, width)
    variants: dict[str, Callable[[], list[Tensor]]] = {
        "float16": lambda: [a.half(), b.half()],
        "bfloat16": lambda: [a.bfloat16(), b.bfloat16()],
        "float64": lambda: [a.double(), b.double()],
        "misaligned": lambda: [random(a.numel() + 1)[1:], b.flatten()],
        "row broadcast": lambda: [a, random(width)],
        "column broadcast": lambda: [a, random(height, 1)],
        "per channel": lambda: [a.view(16, 64, -1), random(64, 1)],
        "one transposed": lambda: [a, random(width, height).T],
    }
    for label, make in variants.items():
        rows.append(race_pointwise("add", f"2^{largest}, {label}", make())[1])
    header = ["operator", "elements", "ours, µs", "eager, µs", "speedup", "GB/s"]
    print_table("Pointwise, float32 unless named", header, rows)
    return speedups


def forward(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> object:
    with torch.no_grad():
        return function(*inputs)


def both_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> object:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return torch.autograd.grad(output, leaves, output.detach())


def report_imaging(batch: int, side: int) -> None:
    image = (batch, 3, side, side)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "bilateral_slice_apply": [(batch, 12, 8, 16, 16), (batch, side, side), image],
        "pixel_conv": [image, (batch, 25, side, side)],
        "ssim_map": [image, image],
    }
    rows = []
    for name, its_shapes in shapes.items():
        inputs = [torch.rand(shape, device="cuda") for shape in its_shapes]
        ours, eager = getattr(ht.imaging, name), getattr(imaging_references, name)
        # cuDNN's convolutions use TF32.
        torch.testing.assert_close(ours(*inputs), eager(*inputs), rtol=1e-2, atol=2e-2)
        functions = ours, eager, torch.compile(eager, fullgraph=True, dynamic=False)
        for label, run in (("forward", forward), ("with backward", both_passes)):
            calls = [partial(run, function, inputs) for function in functions]
            rows.append([name, label, *called_and_replayed(calls)])
    title = f"Imaging, float32, {batch} x 3 x {side} x {side}, against eager and torch.compile"
    print_table(title, ["operator", "pass", *_COLUMNS], rows)


def report_automatic_schedule() -> None:
    from benchmarks import custom  # Needs Halide.

    rows = [[name, *called_and_replayed([*each.values()])] for name, each in custom.races("cuda")]
    title = "No schedule written, forward and backward, against torch.compile"
    print_table(title, ["operator", *_COLUMNS], rows)


def report_modelled_cases() -> list[str]:
    """Returns those that a rival wins."""
    from benchmarks import gpu_cases  # Needs Halide.

    rows, lost = [], []
    for name, case in gpu_cases.CASES.items():
        torch.compiler.reset()
        arguments = gpu_cases.on_the_gpu(case)
        functions = [case.op, *([case.rival, torch.compile(case.rival)] if case.rival else [])]
        calls = [captured(warmed(partial(gpu_cases.both_passes, f, arguments))) for f in functions]
        ours, *rivals = race(calls)
        lost += [name] * (ours > min(rivals, default=ours))
        cells = [f"{time:.0f}" for time in (ours, *rivals)]
        rows.append([f"{name}, {case.shape}", *cells, *[""] * (3 - len(cells))])
    header = ["case", "ours, µs", "eager", "torch.compile"]
    print_table("The model's cases, forward and backward, in a CUDA graph", header, rows)
    return lost


def warmed(contender: Contender) -> Contender:
    contender()  # A first call compiles, which a graph cannot capture.
    return contender


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=26, help="log2 of the most elements")
    parser.add_argument("--batch", type=int, default=4, help="images in a call")
    parser.add_argument("--side", type=int, default=1024, help="height and width of the images")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    speedups = report_pointwise(options.largest)
    report_imaging(options.batch, options.side)
    lost = []
    if importlib.util.find_spec("halide"):
        report_automatic_schedule()
        lost = report_modelled_cases()

    targets = [("add", speedups["add"], ADD_TARGET), ("muladd", speedups["muladd"], MULADD_TARGET)]
    rows = [
        [name, f"{speedup:.2f}", f"{target:.2f}", "met" if speedup >= target else "missed"]
        for name, speedup, target in targets
    ]
    header = ["operator", "speedup", "target", "verdict"]
    print_table(f"Targets at 2^{options.largest} elements", header, rows)
    if lost:
        sys.exit(f"error: a rival is faster at {lost}")
    sys.exit(any(speedup < target for _, speedup, target in targets))


if __name__ == "__main__":
    main()
