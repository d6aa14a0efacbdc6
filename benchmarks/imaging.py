"""Races the imaging operators against the best of eager PyTorch and torch.compile, on the CPU."""

import math
import platform
from collections.abc import Sequence

from . import imaging_measure as measure
from .imaging_cases import CASES
from .imaging_measure import FULL_HD, SQUARE, TEN_TIMES, Machine, Result, in_fresh_process
from .race import print_table

_FLOAT_BYTES = 4


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def _mib(size: float) -> str:
    return f"{size / 2**20:.0f} MiB"


def _passes(result: Result) -> str:
    return "with backward" if result.backward else "forward"


def print_times(title: str, results: Sequence[Result]) -> None:
    rows = [
        [
            result.case,
            _passes(result),
            _ms(result.ours),
            *(f"{_ms(best.amount)} ({best.name})" for best in (result.eager, result.compiled)),
            f"{result.best / result.ours:.1f}x",
        ]
        for result in results
    ]
    print_table(title, ["Operator", "Pass", "Ours", "Eager", "torch.compile", "Speed-up"], rows)


def print_limits(results: Sequence[Result], machine: Machine) -> None:
    cases, pixels, rows = {case.name: case for case in CASES}, math.prod(SQUARE), []
    for result in results:
        case = cases[result.case]
        work = case.forward + case.backward if result.backward else case.forward
        per_byte = work.reads / machine.bytes_read + work.writes / machine.bytes_written
        limits = pixels * _FLOAT_BYTES * per_byte, pixels * work.operations / machine.operations
        times = map(_ms, (result.ours, *limits))
        rows.append([case.name, _passes(result), *times, f"{result.ours / max(limits):.1f}x"])
    print_table(
        f"Distance from the limit: sum reads {machine.bytes_read / 1e9:.0f} GB/s, fill_ writes "
        f"{machine.bytes_written / 1e9:.0f} GB/s, mm does {machine.operations / 1e9:.0f} GFLOP/s",
        ["Operator", "Pass", "Ours", "Memory limit", "Arithmetic limit", "Over the larger"],
        rows,
    )


def print_memory(results: Sequence[Result]) -> None:
    rows = [
        [
            result.case,
            *map(_mib, (result.ours, result.eager.amount, result.compiled.amount)),
            f"{result.ours / result.best:.2f}",
        ]
        for result in results
    ]
    print_table(
        "Peak memory with backward: results and gradients included, inputs not",
        ["Operator", "Ours", "Eager", "torch.compile", "Ours over the smaller"],
        rows,
    )


def print_scaling(
    times: Sequence[tuple[float, float]], peaks: Sequence[tuple[float, float]]
) -> None:
    rows = [
        [case.name, _ms(large), f"{large / small:.1f}x"]
        for case, (small, large) in zip(CASES, times, strict=True)
    ]
    for row, (small, large) in zip(rows, peaks, strict=False):
        row += [_mib(large), f"{large / small:.1f}x"]
    print_table(
        f"Ten times the pixels, {TEN_TIMES[0]}x{TEN_TIMES[1]}, with backward",
        ["Operator", "Time", "Growth", "Peak memory", "Growth"][: len(rows[0])],
        rows,
    )


def main() -> None:
    results = in_fresh_process({}, measure.race_baselines, SQUARE)
    print_times("Imaging, 1x3x1024x1024 float32", results)
    print_limits(results, in_fresh_process({}, measure.measure_machine))
    print_times("1x3x1080x1920", in_fresh_process({}, measure.race_baselines, FULL_HD))

    peaks = []
    if platform.system() == "Linux":
        huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"}
        print_times(
            "1x3x1024x1024, with torch on huge pages too (THP_MEM_ALLOC_ENABLE=1)",
            in_fresh_process(huge_pages, measure.race_baselines, SQUARE),
        )
        memory = in_fresh_process(measure.EAGER_FREE, measure.measure_memory)
        print_memory([result for result, _ in memory])
        peaks = [(result.ours, float(large)) for result, large in memory]
    print_scaling(in_fresh_process({}, measure.race_sizes), peaks)
