"""Variables, boundary conditions and loop nests that the imaging generators share."""

from collections.abc import Sequence
from typing import Protocol

import halide as hl

from halide_torch._compiler.codegen.loops import GUARD, fuse, fuse_points

x, y, c, n = hl.vars("x y c n")
xo, yo, xi, yi = hl.vars("xo yo xi yi")
task, block, thread = hl.vars("task block thread")

ROUND_UP = hl.TailStrategy.RoundUp
THREADS_PER_BLOCK = 256


def extents(buffer: hl.ImageParam) -> list[hl.Expr]:
    """The buffer's shape, innermost first."""
    return [buffer.dim(i).extent() for i in range(buffer.dimensions())]


def ceil_div(a: hl.Expr, b: hl.Expr | int) -> hl.Expr:
    return (a + b - 1) // b


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def zero_padded(image: hl.ImageParam) -> hl.Func:
    """The image, with zeros all around it.

    Unlike `constant_exterior`, this marks only x as likely to be inside. Halide then peels the
    ends off each row and leaves the other loops whole, which keeps the code small.
    """
    width, height, _, _ = extents(image)
    zero = hl.cast(image.type(), 0)
    nearest = image[hl.clamp(hl.likely(x), 0, width - 1), hl.clamp(y, 0, height - 1), c, n]
    in_row = hl.select((x >= 0) & (x < width), hl.likely(nearest), zero)
    padded = hl.Func(f"padded_{image.name()}")
    padded[x, y, c, n] = hl.select((y >= 0) & (y < height), in_row, zero)
    return padded


def parallel_over(stage: hl.Func | hl.Stage, *loops: hl.Var) -> None:
    """Makes one CPU `task` of each iteration of the loops."""
    fuse(stage, loops, task)
    stage.parallel(task).never_partition([task])


def prefetch_next_row(stage: hl.Func | hl.Stage, image: hl.ImageParam, loop: hl.Var) -> None:
    """Each iteration of the loop asks for what it will read of the image one row further down.

    The hardware's own prefetcher starts afresh on every page, which is about every row.
    """
    # Only with exact argument types does the binding take the image as such, and not as a Func.
    where = hl.VarOrRVar(loop), hl.VarOrRVar(y), hl.Expr(1)
    stage.prefetch(image, *where, hl.PrefetchBoundStrategy.NonFaulting)


def gpu_blocks_over(stage: hl.Func | hl.Stage, *loops: hl.Var) -> None:
    """Makes one `block` of each iteration, along the only axis of a launch that may pass 65,535."""
    fuse(stage, loops, block)
    stage.gpu_blocks(block).never_partition_all()


def gpu_threads_over(stage: hl.Func | hl.Stage, *loops: hl.Var) -> None:
    """Makes one `thread` of each iteration, in as many blocks as that takes."""
    fuse_points(stage, loops, thread)
    stage.gpu_tile(thread, block, thread, THREADS_PER_BLOCK, GUARD).never_partition_all()


def gpu_pixel_tiles(
    image: hl.Func | hl.Stage, per_thread: Sequence[hl.Var], outer: Sequence[hl.Var]
) -> None:
    """One thread (`xi`, `yi`) for each pixel. A warp is 32 pixels of a row, so loads coalesce."""
    image.tile(x, y, xo, yo, xi, yi, 32, THREADS_PER_BLOCK // 32, GUARD)
    image.reorder(*per_thread, xi, yi, xo, yo, *outer).gpu_threads(xi, yi)
    gpu_blocks_over(image, xo, yo, *outer)


class Stages(Protocol):
    """The Funcs behind one output. No two outputs share any, as each becomes its own kernel."""

    def schedule_cpu(self, lanes: int) -> None: ...

    def schedule_gpu(self) -> None: ...


def apply_schedules(generator: hl.Generator, dtype: hl.Type, outputs: Sequence[Stages]) -> None:
    for stages in outputs:
        if generator.target().has_gpu_feature():
            stages.schedule_gpu()
        else:
            stages.schedule_cpu(generator.natural_vector_size(dtype))
