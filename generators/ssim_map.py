"""The structural similarity of two images at every pixel (Wang et al., 2004).

In terms of the sum s = a + b and the difference d = a - b, with local means m and variances v,

           m_s^2 - m_d^2 + 2 C1     v_s - v_d + 2 C2
    SSIM = --------------------  *  ----------------  =  luminance * contrast.
           m_s^2 + m_d^2 + 2 C1     v_s + v_d + 2 C2

That takes two planes where the usual form blurs five. Each pass measures its samples from the one
in the middle, so a variance is never the difference of two large squares. The gradient computes the
moments again and saves nothing.
"""

import math
from collections.abc import Callable, Sequence

import halide as hl

import halide_torch as ht
from generators._imaging import (
    ROUND_UP,
    THREADS_PER_BLOCK,
    apply_schedules,
    block,
    c,
    ceil_div,
    extents,
    gpu_blocks_over,
    n,
    parallel_over,
    round_up,
    task,
    thread,
    x,
    xi,
    xo,
    y,
    yi,
    yo,
    zero_padded,
)
from halide_torch._compiler.codegen.loops import GUARD, fuse

phase, plane, power, strip = hl.vars("phase plane power strip")

RADIUS, SIGMA, K1, K2 = 5, 1.5, 0.01, 0.03

TILE_COLUMNS, TILE_ROWS = 1024, 128
ROWS_PER_STEP = 4
RING_ROWS = 16  # Holds a step's rows and the window's reach above and below them.
GPU_TILE_COLUMNS, GPU_TILE_ROWS = 32, {32: 32, 64: 8}  # By the dtype's bits, to fit 64 registers.


def constant(dtype: hl.Type, value: float) -> hl.Expr:
    return hl.cast(dtype, hl.f64(value))


def window_sum(dtype: hl.Type, sample: Callable[[int], hl.Expr], middle: bool = True) -> hl.Expr:
    """The Gaussian-weighted sum of `sample(-RADIUS)` to `sample(RADIUS)`."""
    bell = [math.exp(-(i**2) / (2 * SIGMA**2)) for i in range(RADIUS + 1)]
    window = [constant(dtype, height / (2 * sum(bell) - bell[0])) for height in bell]
    terms = [window[i] * (sample(-i) + sample(i)) for i in range(1, RADIUS + 1)]
    return sum(terms[1:], window[0] * sample(0) + terms[0] if middle else terms[0])


def window_moments(dtype: hl.Type, sample: Callable[[int], hl.Expr]) -> tuple[hl.Expr, hl.Expr]:
    """The weighted mean and variance."""

    def offset(i: int) -> hl.Expr:
        return sample(i) - sample(0)

    shift = window_sum(dtype, offset, middle=False)
    squares = window_sum(dtype, lambda i: offset(i) * offset(i), middle=False)
    return sample(0) + shift, squares - shift * shift


class Blur:
    """Gaussian blurs of several planes, as power 1; and their variances, if asked, as power 2.

    Column `phases * x + phase` is addressed as (x, phase). With the even and the odd columns
    apart, two neighbouring vectors of the horizontal pass share their loads, which are unaligned
    and would otherwise bound it.
    """

    def __init__(
        self, name: str, planes: Sequence[hl.Expr], phases: int, on_gpu: bool, variances: bool
    ) -> None:
        dtype, self.planes = planes[0].type(), len(planes)
        self.source, self.halfway = hl.Func(f"{name}_source"), hl.Func(f"{name}_halfway")
        self.blurred = hl.Func(name)

        def below(i: int) -> tuple[hl.Expr, ...]:
            return x, phase, y + i

        def beside(i: int) -> tuple[hl.Expr, ...]:
            return x + (phase + i) // phases, (phase + i) % phases, y

        # On a GPU the last pass goes down, so that a warp's results lie along a row.
        first, second = (beside, below) if on_gpu else (below, beside)

        def source(i: int) -> hl.Expr:
            return hl.Expr(self.source[*first(i), plane, c, n])

        def halfway(i: int, moment: int = 1) -> hl.Expr:
            return hl.Expr(self.halfway[*second(i), moment, plane, c, n])

        point = x, phase, y, power, plane, c, n
        self.source[x, phase, y, plane, c, n] = hl.mux(plane, planes)
        if not variances:
            self.halfway[point] = window_sum(dtype, source)
            self.blurred[point] = window_sum(dtype, halfway)
            return
        self.halfway[point] = hl.select(power == 1, *window_moments(dtype, source))
        # The variance is that of the lines' means, and the mean of the lines' variances.
        mean, between = window_moments(dtype, halfway)
        within = window_sum(dtype, lambda i: halfway(i, 2))
        self.blurred[point] = hl.select(power == 1, mean, between + within)

    def of(self, index: int, exponent: int = 1) -> hl.Expr:
        return hl.Expr(self.blurred[x, phase, y, exponent, index, c, n])

    def schedule_gpu(self, values: hl.Func, stored: hl.Func) -> None:
        """A block takes one tile of `stored` through every stage, in shared memory.

        In each pass a thread computes a run of neighbours, which share their loads. The runs are
        as short as gives every thread one.
        """
        columns, rows = GPU_TILE_COLUMNS, GPU_TILE_ROWS[values.types()[0].bits()]

        def share_out(stage: hl.Func, *loops: hl.Var) -> None:
            fuse(stage, loops, thread)
            stage.gpu_threads(thread).never_partition_all()

        # The guards are on a plain copy. Around the arithmetic they would make registers spill.
        run_down = rows * columns // THREADS_PER_BLOCK
        stored.compute_root().tile(x, y, xo, yo, x, y, columns, rows, GUARD)
        stored.split(y, y, yi, run_down, GUARD).reorder(yi, x).unroll(yi)
        share_out(stored, x, y)
        gpu_blocks_over(stored, xo, yo, c, n)
        values.compute_at(stored, block).bound_extent(x, columns).bound_extent(y, rows)
        values.split(y, y, yi, run_down, ROUND_UP).reorder(yi, x).unroll(yi)
        share_out(values, x, y)
        self.blurred.compute_at(values, thread).unroll(y).unroll(power).unroll(plane)

        # Across, a warp's threads are on different rows. An odd pitch puts them on different banks.
        rows += 2 * RADIUS
        run_across = ceil_div(columns, THREADS_PER_BLOCK // (rows * self.planes))
        columns = round_up(columns, run_across)
        self.halfway.compute_at(stored, block).bound_extent(x, columns).bound_extent(y, rows)
        self.halfway.bound_storage(x, columns | 1).split(x, x, xi, run_across, ROUND_UP)
        self.halfway.reorder(xi, power, phase, y, x, plane).unroll(xi).unroll(power)
        share_out(self.halfway, y, x, plane)
        self.source.in_(self.halfway).compute_at(self.halfway, thread).unroll(x)

        columns += 2 * RADIUS
        run_down = ceil_div(rows, THREADS_PER_BLOCK // columns)
        self.source.compute_at(stored, block).bound_extent(x, columns)
        self.source.bound_extent(y, round_up(rows, run_down)).bound_storage(x, columns | 1)
        self.source.split(y, y, yi, run_down, ROUND_UP).reorder(plane, yi, phase, x, y)
        share_out(self.source.unroll(plane).unroll(yi), x, y)


class Similarity:
    """What the map and its gradient have in common: the terms of the formula, and the schedules."""

    def __init__(
        self, a: hl.ImageParam, b: hl.ImageParam, data_range: hl.Param, target: hl.Target
    ) -> None:
        self.dtype = a.type()
        self.on_gpu = target.has_gpu_feature()
        self.phases = 1 if self.on_gpu else 2
        self.s, self.d = self.read(a) + self.read(b), self.read(a) - self.read(b)
        moments = Blur("moments", [self.s, self.d], self.phases, self.on_gpu, variances=True)
        self.blurs = [moments]
        # For each blur, what is made of it and where that is stored. The CPU fuses them all.
        self.launches: list[tuple[hl.Func, hl.Func]] = []

        self.mean_s, self.mean_d = moments.of(0), moments.of(1)
        square_s, square_d = self.mean_s * self.mean_s, self.mean_d * self.mean_d
        variance_s, variance_d = moments.of(0, 2), moments.of(1, 2)
        c1, c2 = (constant(self.dtype, 2 * k**2) * data_range * data_range for k in (K1, K2))
        # Each is a numerator and a denominator.
        self.luminance = square_s + c1 - square_d, square_s + c1 + square_d
        self.contrast = variance_s + c2 - variance_d, variance_s + c2 + variance_d

    def read(self, image: hl.ImageParam) -> hl.Expr:
        return hl.Expr(zero_padded(image)[self.phases * x + phase, y, c, n])

    def write(self, out: hl.Func, value: hl.Expr) -> None:
        self.out, self.interleaved, by_phase = out, hl.Func("interleaved"), hl.Func("by_phase")
        by_phase[x, phase, y, c, n] = value
        self.interleaved[x, y, c, n] = by_phase[x // self.phases, x % self.phases, y, c, n]
        out[x, y, c, n] = self.interleaved[x, y, c, n]
        self.launches.append((self.interleaved, out))

    def define_map(self, out: hl.Func) -> None:
        (l_above, l_below), (c_above, c_below) = self.luminance, self.contrast
        self.write(out, (l_above * c_above) / (l_below * c_below))

    def define_gradient(self, d_a: hl.Func, d_out: hl.ImageParam) -> None:
        (l_above, l_below), (c_above, c_below) = self.luminance, self.contrast
        per_l, per_c = 1 / l_below, 1 / c_below
        luminance, contrast = l_above * per_l, c_above * per_c
        through_l = self.read(d_out) * contrast * per_l
        through_c = self.read(d_out) * luminance * per_c

        # The gradients of the variances and the squared means.
        d_variance_s, d_variance_d = through_c * (1 - contrast), through_c * (-1 - contrast)
        d_square_s = through_l * (1 - luminance) - d_variance_s
        d_square_d = through_l * (-1 - luminance) - d_variance_d

        # A symmetric, zero-padded blur is its own transpose.
        d_means = self.mean_s * d_square_s + self.mean_d * d_square_d
        terms = [d_means, d_variance_s, d_variance_d]
        if self.on_gpu:
            terms = self.through_memory(terms, d_out)
        spread = Blur("spread", terms, self.phases, self.on_gpu, variances=False)
        self.blurs.append(spread)
        self.write(d_a, 2 * (spread.of(0) + self.s * spread.of(1) + self.d * spread.of(2)))

    def through_memory(self, terms: list[hl.Expr], image: hl.ImageParam) -> list[hl.Expr]:
        """The same terms, handed from one launch to the next. They are zero outside the image."""
        by_phase, values, stored = hl.funcs("terms_by_phase term_values terms")
        by_phase[x, phase, y, c, n] = tuple(terms)
        values[x, y, c, n] = by_phase[x, 0, y, c, n]
        stored[x, y, c, n] = values[x, y, c, n]
        self.launches.append((values, stored))
        width, height, _, _ = extents(image)
        nearest = stored[hl.clamp(x, 0, width - 1), hl.clamp(y, 0, height - 1), c, n]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return [hl.select(inside, nearest[index], 0) for index in range(len(terms))]

    def schedule_cpu(self, lanes: int) -> None:
        # A task walks down its tile a few rows a step. Each blur's source slides through a ring
        # of rows in cache, so nothing the size of an image is stored between input and output.
        out, phases = self.out, self.phases
        out.tile(x, y, xo, strip, x, y, TILE_COLUMNS, TILE_ROWS, GUARD)
        out.split(y, yo, yi, ROWS_PER_STEP, GUARD).vectorize(x, phases * lanes, GUARD)
        out.never_partition([yo, yi])
        parallel_over(out, xo, strip, c, n)
        self.interleaved.compute_at(out, x).split(x, x, xi, phases, ROUND_UP).unroll(xi)
        self.interleaved.vectorize(x, lanes, ROUND_UP).bound_extent(x, phases * lanes)

        # A constant row length turns address arithmetic into immediate offsets. Each blur widens
        # the tile by the window's reach on both sides, in whole vectors.
        row_length = TILE_COLUMNS // phases + len(self.blurs) * round_up(RADIUS + 1, lanes)
        readers = [*(blur.source for blur in self.blurs[1:]), out]
        for blur, reader in zip(self.blurs, readers, strict=True):
            blur.source.store_at(out, task).compute_at(out, yo).fold_storage(y, RING_ROWS)
            blur.source.reorder(plane, phase, x, y).unroll(plane).unroll(phase)
            blur.source.vectorize(x, lanes, ROUND_UP).never_partition([y])
            # A step's rows, and both powers, come from one set of loads.
            blur.halfway.compute_at(out, yo).hoist_storage(out, task)
            blur.halfway.tile(x, y, xo, yo, xi, yi, lanes, ROWS_PER_STEP, ROUND_UP)
            blur.halfway.reorder(xi, yi, power, xo, phase, plane, yo)
            blur.halfway.vectorize(xi).unroll(yi).unroll(power)
            # The horizontal pass hands its results to the formula in registers.
            blur.blurred.compute_at(reader, x).bound_extent(x, lanes).bound(phase, 0, phases)
            blur.blurred.vectorize(x).unroll(phase).unroll(power).unroll(plane)
            for stage in (blur.source, blur.halfway):
                stage.bound(phase, 0, phases).bound_storage(x, row_length)
        self.blurs[-1].halfway.bound_extent(y, ROWS_PER_STEP)

    def schedule_gpu(self) -> None:
        # A launch for each blur: in one, a tile's two halos would be most of its work.
        for blur, (values, stored) in zip(self.blurs, self.launches, strict=True):
            blur.schedule_gpu(values, stored)


@hl.generator(name="ssim_map_backward")
class SSIMMapBackward:
    a = hl.InputBuffer(None, 4)
    b = hl.InputBuffer(None, 4)
    data_range = hl.InputScalar(None)
    d_out = hl.InputBuffer(None, 4)
    d_a = hl.OutputBuffer(None, 4)
    d_b = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        # SSIM is symmetric, so b's gradient is a's with the images swapped.
        self.for_a = Similarity(self.a, self.b, self.data_range, self.target())
        self.for_b = Similarity(self.b, self.a, self.data_range, self.target())
        self.for_a.define_gradient(self.d_a, self.d_out)
        self.for_b.define_gradient(self.d_b, self.d_out)

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.a.type(), [self.for_a, self.for_b])


@ht.operator("a[N, C, H, W], b[N, C, H, W] -> out[N, C, H, W]", backward=SSIMMapBackward)
@hl.generator(name="ssim_map")
class ssim_map:
    """SSIM at every pixel, over an 11 x 11 Gaussian window of the zero-padded images."""

    a = hl.InputBuffer(None, 4)
    b = hl.InputBuffer(None, 4)
    data_range = hl.InputScalar(None)
    out = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        self.similarity = Similarity(self.a, self.b, self.data_range, self.target())
        self.similarity.define_map(self.out)

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.a.type(), [self.similarity])
