"""The CPU and CUDA schedules of pointwise operators, which csrc/pointwise.cpp drives."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import halide as hl

from ..binding import dtypes
from ..binding.interface import Interface
from ..ir.costs import work
from ..ir.expr import walk
from ..ir.program import Program
from .loops import GUARD, fuse

# The launcher merges dimensions and loops over any that remain. A GPU kernel takes more of them
# itself, since each launch costs microseconds.
CPU_RANK, GPU_RANK = 2, 4

_LONG_ROW = 256
_STRIP_BYTES = 128
_THREADS_PER_BLOCK, _WARP = 256, 32
_ELEMENTS_PER_THREAD = 8
_MANY_ROWS = 64
_SHORT_BODY = 20  # In additions.
_AVX2 = hl.TargetFeature.AVX2


def schedule_pointwise(
    results: Sequence[Any], program: Program, interface: Interface, aligned: Any, target: Any
) -> Any:
    """Returns the pipeline's output: one Func, so that several results share loads and work."""
    point = tuple(hl.Var(f"x{index}") for index in range(interface.rank))
    pairs = list(zip(results, interface.spec.outputs, strict=True))
    output = hl.Func("stored")
    output[point] = tuple(
        dtypes.store(f[point], a.dtype or interface.dtype, target) for f, a in pairs
    )
    interface.constrain(output.output_buffers()[0], interface.spec.outputs[0])
    for buffer in (*interface.buffers.values(), *output.output_buffers()):
        buffer.dim(0).set_stride(hl.Expr())

    read = {load.detail[0] for stage in program.every_stage() for load in stage.loads()}
    inputs = [buffer for name, buffer in interface.buffers.items() if name in read]
    if target.has_gpu_feature():
        _schedule_gpu(output, inputs, aligned)
    else:
        computed = dtypes.halide_type(dtypes.computed_in(interface.dtype))
        expressions = (e for stage in program.every_stage() for e in stage.expressions())
        short = sum(map(work, walk(expressions))) < _SHORT_BODY
        seldom_run = target.arch == hl.TargetArch.X86 and not target.has_feature(_AVX2)
        lanes = target.natural_vector_size(computed)
        _schedule_cpu(output, inputs, lanes, short, seldom_run)
    return output


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)


def _schedule_cpu(
    output: Any, inputs: Sequence[Any], lanes: int, short: bool, seldom_run: bool
) -> None:
    """Each special case is another copy of the body to compile. The launcher has the threads."""
    x, y = output.args()
    results = output.output_buffers()
    width = results[0].dim(0).extent()
    dense = _all([result.dim(0).stride() == 1 for result in results])

    # An input that runs down the columns is read in narrow strips, whose lines stay in the cache.
    if len(inputs) > 1:
        crosswise = [(b.dim(1).stride() == 1) & (b.dim(0).stride() > 1) for b in inputs]
        strip, length = (
            hl.Var("strip"),
            max(_STRIP_BYTES // max(inputs[0].type().bytes(), 4), lanes),
        )
        strips = output.specialize(
            dense & (width > length) & functools.reduce(operator.or_, crosswise)
        )
        strips.split(x, strip, x, length, GUARD).reorder(x, y, strip).vectorize(x, lanes, GUARD)

    output.specialize((width < 16) & (width % lanes != 0))  # Scalars beat a masked vector.

    def with_strides(pattern: Sequence[int]) -> Any:
        strides = [b.dim(0).stride() == stride for b, stride in zip(inputs, pattern, strict=True)]
        return _all([dense, *strides])

    # Two vectors at once overlap their latencies, but only a long row hides their tail.
    if not seldom_run:
        long_rows = with_strides([1] * len(inputs)) & (width >= _LONG_ROW)
        output.specialize(long_rows).vectorize(x, 2 * lanes, GUARD)
    output.vectorize(x, lanes, GUARD)

    # Known strides turn gathers into vector loads (1), hoisted broadcasts (0) and shuffles (2).
    # A scale and a bias per channel are two broadcasts; more cases would only add compile time.
    most_broadcast = min(2 if len(inputs) <= 3 else 1, max(len(inputs) - 1, 1))
    patterns = [
        [int(index not in broadcast) for index in range(len(inputs))]
        for count in range(most_broadcast + 1)
        for broadcast in itertools.combinations(range(len(inputs)), count)
    ]
    for pattern in patterns if seldom_run else (*patterns, [2] * len(inputs)):
        known = output.specialize(with_strides(pattern))
        if short and not seldom_run and len(inputs) <= 2:  # So short a loop is bound by its branch.
            known.unroll(x, 2, GUARD)


def _schedule_gpu(output: Any, inputs: Sequence[Any], aligned: Any) -> None:
    x, y, *outer = output.args()
    block, thread, lane, element = hl.vars("block thread lane element")
    results = output.output_buffers()
    buffers = (*inputs, *results)
    width, height = results[0].dim(0).extent(), results[0].dim(1).extent()
    # A vector's loads are all in flight at once. Halide's compiler aborts on float64 vectors.
    vectors = all(buffer.type().bits() in (16, 32) for buffer in buffers)

    # Contiguous data needs no index arithmetic, and a thread moves four elements in one access.
    dense = [buffer.dim(0).stride() == 1 for buffer in buffers]
    one_row = [results[0].dim(index).extent() == 1 for index in range(1, GPU_RANK)]
    flat = output.specialize(_all([aligned, *dense, *one_row]))
    if vectors:
        flat.split(x, x, element, 4, GUARD).vectorize(element)
        for buffer in buffers:
            buffer.set_host_alignment(16)  # Only a dense vector relies on it.
    flat.gpu_tile(x, block, thread, _THREADS_PER_BLOCK, GUARD)

    # Otherwise the divisions that find a thread's place cost more than its memory traffic, so it
    # takes several elements: a warp apart along a row if the rows are few, or else down a column.
    few_rows = output.specialize((width >= _WARP * _ELEMENTS_PER_THREAD) & (height < _MANY_ROWS))
    few_rows.split(x, x, lane, _WARP, GUARD).split(x, x, element, _ELEMENTS_PER_THREAD, GUARD)
    output.split(y, y, element, _ELEMENTS_PER_THREAD, GUARD)
    for stage, loops in ((few_rows, [lane, x, y, *outer]), (output, [x, y, *outer])):
        # Only a grid's first dimension is long enough for every shape.
        fuse(stage.reorder(element, *loops), loops, x)
        stage.gpu_tile(x, block, thread, _THREADS_PER_BLOCK, GUARD).never_partition_all()
        if vectors:
            stage.vectorize(element)
