"""The CPU and CUDA schedules of pointwise operators, which csrc/pointwise.cpp drives."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import halide as hl

from . import dtypes
from .algorithm import Algorithm
from .stages import funcs_of

# The launcher merges dimensions and loops over any that remain. A GPU kernel takes more of them
# itself, since each launch costs microseconds.
CPU_RANK, GPU_RANK = 2, 4

_ELEMENTS_PER_TASK = 32768
_THREADS_PER_BLOCK = 256
_GUARD = hl.TailStrategy.GuardWithIf  # Overlapping tails would apply an in-place call twice.


def schedule_pointwise(algorithm: Algorithm, aligned: Any, target: Any) -> list[Any]:
    """Returns the outputs in their storage type, scheduled."""
    point = tuple(hl.Var(f"x{index}") for index in range(algorithm.rank))
    outputs = []
    for value, argument in zip(algorithm.outputs, algorithm.spec.outputs, strict=True):
        output = hl.Func(f"{argument.name}_stored")
        output[point] = dtypes.store(value[point], argument.dtype or algorithm.dtype)
        buffer = output.output_buffer()
        buffer.dim(0).set_stride(hl.Expr())
        algorithm.constrain(buffer, argument)
        used = {func.name() for func in funcs_of([output])}
        read = [b for b in algorithm.buffers if hl.Func(b).name() in used]
        if target.has_gpu_feature():
            _schedule_gpu(output, read, aligned)
        else:
            _schedule_cpu(output, read, target.natural_vector_size(value.type()))
        outputs.append(output)
    for buffer in algorithm.buffers:
        buffer.dim(0).set_stride(hl.Expr())
    return outputs


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)


def _schedule_cpu(output: Any, inputs: Sequence[Any], lanes: int) -> None:
    x, y = output.args()
    x_task, y_task, task = hl.vars("x_task y_task task")
    stored = output.output_buffer()

    # A task is a piece of one long row, or many short rows. A small tensor is a single task,
    # which the launcher runs without waking a thread.
    width, height = stored.dim(0).extent(), stored.dim(1).extent()
    rows = hl.clamp(_ELEMENTS_PER_TASK // width, 1, height)
    output.split(x, x_task, x, _ELEMENTS_PER_TASK, _GUARD).split(y, y_task, y, rows, _GUARD)
    output.reorder(x, y, x_task, y_task).fuse(x_task, y_task, task).parallel(task)
    output.vectorize(x, lanes, _GUARD)

    # Known strides turn gathers into vector loads (1) and hoisted broadcasts (0). A scale and a
    # bias per channel are two broadcasts; more cases would only add compile time.
    most_broadcast = 2 if len(inputs) <= 3 else 1
    for count in range(min(most_broadcast + 1, max(len(inputs), 2))):
        for broadcast in itertools.combinations(range(len(inputs)), count):
            strides = [b.dim(0).stride() == int(i not in broadcast) for i, b in enumerate(inputs)]
            output.specialize(_all([stored.dim(0).stride() == 1, *strides]))


def _schedule_gpu(output: Any, inputs: Sequence[Any], aligned: Any) -> None:
    x, *outer = output.args()
    block, thread, lane = hl.vars("block thread lane")
    stored = output.output_buffer()

    # Contiguous data needs no index arithmetic, and each thread can move 128 bits of float32.
    # Halide takes the alignment for granted, and its compiler aborts on float64 vectors.
    flat = output.specialize(
        _all(
            [
                aligned,
                *(buffer.dim(0).stride() == 1 for buffer in (*inputs, stored)),
                *(stored.dim(index).extent() == 1 for index in range(1, GPU_RANK)),
            ]
        )
    )
    if output.type() == hl.Float(32) and all(b.type() == hl.Float(32) for b in inputs):
        flat.split(x, x, lane, 4, _GUARD).vectorize(lane)
    elif output.type().bits() < 32:
        flat.split(x, x, lane, 4, _GUARD).unroll(lane)
    for stage in (flat, output):
        # Only a grid's first dimension is long enough for every shape.
        for var in outer:
            stage.fuse(x, var, x)
        stage.gpu_tile(x, block, thread, _THREADS_PER_BLOCK, _GUARD)
