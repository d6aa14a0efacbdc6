"""Models the time of the automatic CUDA kernels on an H200, with no GPU.

`python -m benchmarks.gpu_model [-v] [NAME ...]` runs the cases whose names start so. The simulator
runs six blocks of each launch and counts what their warps do. docs/performance.md has the method.
"""

import math
import os
import subprocess
import sys
from typing import Any

import torch

from tests import simulator
from tests.simulator import control
from tests.simulator.assembler import assembled

from .gpu_cases import CASES, GpuCase, both_passes, on_the_gpu
from .race import print_table

PROCESSORS, MEGAHERTZ, LAUNCH = 132, 1800, 1.5  # Times are in microseconds.
MEMORY_BYTES, L2_BYTES, OPERATIONS = 4.3e6, 6e6, 60e6  # In one microsecond.
_ISSUED, _ATOMIC_SECTORS = 4, 64  # In a cycle: by one processor, and by the whole L2 cache.
_WAIT, _DEPENDENT, _ATOMIC_AT_ONE_PLACE = 400, 2, 2  # Cycles.
_THREADS, _BLOCKS, _REGISTERS, _SHARED_BYTES = 2048, 32, 1 << 16, 228 * 1024  # In one processor.


def times_of(launch: control.Launch) -> dict[str, float]:
    """The launch takes the longest of these."""
    counts, usage = control.Counts(*launch.counts), assembled(launch.ptx, "sm_90")[launch.kernel]
    blocks, threads = math.prod(launch.grid), math.ceil(math.prod(launch.block) / 32) * 32
    registers = math.ceil(usage.registers / 8) * 8 * threads
    limits = (
        _THREADS // threads,
        _REGISTERS // registers,
        _SHARED_BYTES // (launch.shared_bytes + 1024),
    )
    waves, busy = math.ceil(blocks / PROCESSORS / min(*limits, _BLOCKS)), min(blocks, PROCESSORS)
    cycles = {
        "L1": counts.wavefronts / busy,
        "issue": counts.slots / _ISSUED / busy,
        "atomics": counts.atomic_sectors / _ATOMIC_SECTORS,
        "collisions": counts.atomics_at_one_place * _ATOMIC_AT_ONE_PLACE,
        "latency": waves * (counts.slots_in_a_warp * _DEPENDENT + counts.waits_in_a_warp * _WAIT),
    }
    moving = {"memory": counts.memory_bytes / MEMORY_BYTES, "L2": counts.l2_bytes / L2_BYTES}
    return moving | {name: count / MEGAHERTZ for name, count in cycles.items()}


def row(name: str, case: GpuCase, verbose: bool) -> list[str]:
    def size(tensors: Any) -> int:
        return sum(each.nbytes for each in tensors if torch.is_tensor(each))

    arguments = on_the_gpu(case)
    with control.record(sampled=True) as recording:
        results, gradients = both_passes(case.op, arguments)
        torch.cuda.synchronize()
    launches = [(launch, times_of(launch)) for launch in recording.launches]
    total = sum(LAUNCH + max(times.values()) for _, times in launches)
    tensors = size([*arguments, *results])
    limit = max((2 * tensors + size(gradients)) / MEMORY_BYTES, case.operations / OPERATIONS)
    slowest = max((times for _, times in launches), key=lambda times: max(times.values()))
    usages = [assembled(launch.ptx, "sm_90")[launch.kernel] for launch, _ in launches]
    for (launch, times), usage in zip(launches, usages, strict=True) if verbose else ():
        print(launch.kernel[-28:], launch.grid[0], usage, {k: round(v) for k, v in times.items()})
    return [
        *(
            f"{name}, {case.shape}",
            f"{total:.0f}",
            f"{total / limit:.1f}",
            f"{case.target:g}".replace("nan", ""),
        ),
        max(slowest, key=slowest.__getitem__),
        f"{max(recording.peak_bytes - size([*results, *gradients]), 0) / tensors:.1f}",
        str(sum(usage.spilled_bytes for usage in usages)),
    ]


def main(*arguments: str) -> None:
    if not simulator.is_active():
        # With no cache, each allocation is one tensor.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = [
            sys.executable,
            "-m",
            "tests.simulator",
            "-m",
            "benchmarks.gpu_model",
            *arguments,
        ]
        if not torch.version.cuda:
            sys.exit("error: the model needs a CUDA build of torch")
        subprocess.run(command, env=environment, check=True)
        return
    simulator.install_torch_kernels()
    names = tuple(argument for argument in arguments if argument != "-v")
    header = ["Case", "µs", "times the limit", "target", "bound by", "memory", "spilled bytes"]
    rows = (
        row(n, case, "-v" in arguments) for n, case in CASES.items() if n.startswith(names or "")
    )
    print_table("Modelled time on an H200, forward and backward", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
