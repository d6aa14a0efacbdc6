"""Kernel-prediction filtering: every pixel has a k x k filter of its own.

The weights are k * k times the size of one channel, so each kernel here is bound by the memory
traffic of reading or writing them once.
"""

import halide as hl

import halide_torch as ht
from generators._imaging import (
    ROUND_UP,
    apply_schedules,
    c,
    ceil_div,
    extents,
    gpu_pixel_tiles,
    n,
    parallel_over,
    prefetch_next_row,
    task,
    x,
    xi,
    xo,
    y,
    yo,
    zero_padded,
)
from halide_torch._compiler.codegen.loops import GUARD

tap, group, member = hl.vars("tap group member")

COMMON_SIZES = (3, 5, 7)
STRIP_ROWS = 32
TAPS_PER_PASS = 5
CHANNELS_PER_THREAD = 3


def filter_size(weights: hl.ImageParam) -> hl.Expr:
    """The common sizes are spelt out, so that a specialization on the taps folds to a constant."""
    taps = weights.dim(2).extent()
    size = hl.max(hl.i32(hl.sqrt(hl.f32(taps) + 0.5)), 1)
    for common in COMMON_SIZES:
        size = hl.select(taps == common**2, common, size)
    return size


def has_size(weights: hl.ImageParam, size: int) -> hl.Expr:
    return weights.dim(2).extent() == size**2


class Filter:
    """out(p) = sum over taps t of weights(p, t) * image(p + offset(t)), or its transpose.

    The transpose, out(p) = sum over t of weights(p - offset(t), t) * image(p - offset(t)), is the
    image's gradient. Written as a gather it needs no atomics, and shares the filter's schedules.
    """

    def __init__(
        self, out: hl.Func, image: hl.ImageParam, weights: hl.ImageParam, *, transpose: bool
    ) -> None:
        self.out, self.padded, self.total = out, hl.Func("padded"), hl.Func("total")
        self.weights = weights
        self.width, _, channels, _ = extents(image)
        # The last channel repeats, for schedules that compute whole groups of channels.
        self.padded[x, y, c, n] = zero_padded(image)[x, y, hl.min(c, channels - 1), n]
        size = filter_size(weights)
        self.taps = r = hl.RDom([(0, size), (0, size)])
        t, dx, dy = r.y * size + r.x, r.x - size // 2, r.y - size // 2

        if transpose:
            term = zero_padded(weights)[x - dx, y - dy, t, n] * self.padded[x - dx, y - dy, c, n]
        else:
            term = weights[x, y, t, n] * self.padded[x + dx, y + dy, c, n]
        self.total[x, y, c, n] = hl.cast(image.type(), 0)
        self.total[x, y, c, n] += term
        out[x, y, c, n] = self.total[x, y, c, n]

    def schedule_cpu(self, lanes: int) -> None:
        # A strip's padded image and totals stay in cache while the weights stream past once.
        self.out.split(y, yo, y, STRIP_ROWS, GUARD).reorder(x, y, c, yo)
        self.out.vectorize(x, lanes, GUARD)
        parallel_over(self.out, yo, n)
        self.padded.compute_at(self.out, task).vectorize(x, lanes, ROUND_UP).never_partition([y])
        self.total.compute_at(self.out, task).vectorize(x, lanes, ROUND_UP)
        # With rows a power of two apart, all channels' totals would fall into one cache set.
        self.total.bound_storage(x, (ceil_div(self.width, lanes) + 1) * lanes)

        # One pass over the strip applies a run of taps from one filter row. Their weights sit in
        # registers for all channels, and are few enough streams to keep memory busy.
        def in_runs_of(length: int, passes: hl.Stage) -> None:
            r, run, unrolled = self.taps, hl.RVar("run"), hl.RVar("unrolled")
            passes.split(r.x, run, unrolled, length, GUARD).unroll(unrolled)
            passes.split(x, xo, xi, lanes, GUARD).vectorize(xi)
            passes.reorder(xi, unrolled, c, xo, y, run, r.y).never_partition([c, y, run, r.y])
            prefetch_next_row(passes, self.weights, xo)

        for size in COMMON_SIZES:
            in_runs_of(size, self.total.update().specialize(has_size(self.weights, size)))
        in_runs_of(4, self.total.update())

    def schedule_gpu(self) -> None:
        # A thread keeps a few channels' totals in registers, so a colour image's weights are read
        # once. Neighbouring threads share the image's pixels through the cache.
        self.out.split(c, group, member, CHANNELS_PER_THREAD, GUARD).unroll(member)
        gpu_pixel_tiles(self.out, [member], [group, n])
        self.total.compute_at(self.out, xi).bound_extent(c, CHANNELS_PER_THREAD).unroll(c)
        self.total.update().reorder(c, self.taps.x, self.taps.y).unroll(c).never_partition_all()


class WeightGradient:
    """d_weights(p, t) = sum over channels of d_out(p) * image(p + offset(t))."""

    def __init__(
        self, out: hl.Func, image: hl.ImageParam, weights: hl.ImageParam, d_out: hl.ImageParam
    ) -> None:
        self.out, self.padded, self.total = out, zero_padded(image), hl.Func("correlation")
        self.weights = weights
        self.channels = r = hl.RDom([(0, image.dim(2).extent())])
        size = filter_size(weights)
        dx, dy = tap % size - size // 2, hl.min(tap // size, size - 1) - size // 2

        self.total[x, y, tap, n] = hl.cast(image.type(), 0)
        self.total[x, y, tap, n] += d_out[x, y, r.x, n] * self.padded[x + dx, y + dy, r.x, n]
        out[x, y, tap, n] = self.total[x, y, tap, n]

    def schedule_cpu(self, lanes: int) -> None:
        # One pass over a cached strip fills several taps' planes, sharing each load of d_out.
        # The sums stay in registers, so the gradient is written once and never read.
        self.out.split(y, yo, y, STRIP_ROWS, GUARD).split(x, xo, xi, lanes, GUARD).vectorize(xi)
        self.out.split(tap, group, member, TAPS_PER_PASS, GUARD).unroll(member)
        self.out.reorder(xi, member, xo, y, group, yo).never_partition([y])
        parallel_over(self.out, yo, n)
        self.padded.compute_at(self.out, task).vectorize(x, lanes, ROUND_UP).never_partition([y])
        self.total.compute_at(self.out, xo).bound_extent(tap, TAPS_PER_PASS)
        self.total.vectorize(x, lanes, ROUND_UP).unroll(tap)
        self.total.update().reorder(x, tap, self.channels.x).vectorize(x, lanes, GUARD).unroll(tap)

    def schedule_gpu(self) -> None:
        # A thread goes through all of its pixel's taps, with a group of sums in registers for each
        # load of d_out. Where a group is a row of the filter, the offsets need no division.
        known = [(self.out.specialize(has_size(self.weights, size)), size) for size in COMMON_SIZES]
        for stage, taps in (*known, (self.out, TAPS_PER_PASS)):
            stage.split(tap, group, member, taps, GUARD).unroll(member)
            gpu_pixel_tiles(stage, [member, group], [n])
        self.total.compute_at(self.out, group).bound_storage(tap, max(COMMON_SIZES)).unroll(tap)
        self.total.update().reorder(tap, self.channels.x).unroll(tap).never_partition_all()


@hl.generator(name="pixel_conv_backward")
class PixelConvBackward:
    image = hl.InputBuffer(None, 4)
    weights = hl.InputBuffer(None, 4)
    d_out = hl.InputBuffer(None, 4)
    d_image = hl.OutputBuffer(None, 4)
    d_weights = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        self.stages = [
            Filter(self.d_image, self.d_out, self.weights, transpose=True),
            WeightGradient(self.d_weights, self.image, self.weights, self.d_out),
        ]

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.image.type(), self.stages)


@ht.operator(
    "image[N, C, H, W], weights[N, K, H, W] -> out[N, C, H, W]", backward=PixelConvBackward
)
@hl.generator(name="pixel_conv")
class pixel_conv:
    """Filters each pixel with its own k x k weights, K = k * k, over a zero-padded image."""

    image = hl.InputBuffer(None, 4)
    weights = hl.InputBuffer(None, 4)
    out = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        size, taps = filter_size(self.weights), extents(self.weights)[2]
        self.add_requirement(
            (size * size == taps) & (size % 2 == 1),
            "dimension K of weights must be the square of an odd number",
        )
        self.filter = Filter(self.out, self.image, self.weights, transpose=False)

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.image.type(), [self.filter])
