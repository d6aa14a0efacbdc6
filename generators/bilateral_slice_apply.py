"""HDRNet's layer (Gharbi et al., 2017): slice a grid of affine colour maps, and apply them.

Each pixel samples the grid trilinearly, at its own position and at the depth its guide names.
That gives a 3 x 4 matrix, whose entry (i, j) is grid channel k = 4 * i + j, and

    out(i) = sum over j of matrix(i, j) * colour(j),    colour = (red, green, blue, 1).

Pixels side by side read different cells, so the CPU schedules vectorize over a cell's twelve
coefficients for the lookup, and over pixels for everything else.
"""

import functools
import operator
from collections.abc import Iterable

import halide as hl

import halide_torch as ht
from generators._imaging import (
    ROUND_UP,
    apply_schedules,
    c,
    ceil_div,
    extents,
    gpu_pixel_tiles,
    gpu_threads_over,
    n,
    parallel_over,
    round_up,
    task,
    thread,
    x,
    xi,
    xo,
    y,
    yo,
)
from halide_torch._compiler.codegen.loops import GUARD

i, j, k = hl.vars("i j k")
gx, gy, gz = hl.vars("gx gy gz")
band, part, side, chunk = hl.vars("band part side chunk")

COEFFICIENTS = 12
STRIP_ROWS = 16
CHUNK_PIXELS = 64
ROWS_PER_PART = 32
MOST_CELLS = 2**24  # Along one axis: float32 counts exactly this far.


def total(terms: Iterable[hl.Expr]) -> hl.Expr:
    return functools.reduce(operator.add, terms)


def mix(a: hl.Expr, b: hl.Expr, fraction: hl.Expr) -> hl.Expr:
    return a + fraction * (b - a)


class Axis:
    """Where samples fall along one axis of the grid, whose cells are centred on whole numbers."""

    def __init__(self, name: str, over: list[hl.Var], position: hl.Expr, cells: hl.Expr) -> None:
        self.cells, self.table = cells, hl.Func(name)
        first, last = hl.cast(position.type(), 0), hl.cast(position.type(), cells - 1)
        self.unclamped = (position > first) & (position < last)
        # A NaN fails every comparison: it takes cell 0, and lives on in the fraction.
        clamped = hl.select(position < first, first, position > last, last, position)
        cell = hl.i32(hl.select(clamped > first, clamped, first))
        self.table[over] = cell, clamped - hl.cast(position.type(), cell)

    def locate(self, *sample: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """The cell at or before the sample, and the fraction of the way to the next."""
        entry = self.table[sample]
        return hl.unsafe_promise_clamped(entry[0], 0, self.cells - 1), hl.Expr(entry[1])

    def weight(self, cell: hl.Expr, *sample: hl.Expr) -> hl.Expr:
        """The cell's share of the sample."""
        before, fraction = self.locate(*sample)
        return hl.select(cell == before, 1 - fraction, cell == before + 1, fraction, 0)


class ImageAxis(Axis):
    """An axis along which the pixels and the cells cover the same length.

    The cells' centres cut it into `cells + 1` bands. Band b lies between cells b - 1 and b.
    """

    def __init__(
        self, name: str, pixel: hl.Var, dtype: hl.Type, pixels: hl.Expr, cells: hl.Expr
    ) -> None:
        scale = hl.cast(dtype, cells) / hl.cast(dtype, pixels)
        super().__init__(name, [pixel], (hl.cast(dtype, pixel) + 0.5) * scale - 0.5, cells)
        self.pixels, self.band_length = pixels, ceil_div(pixels, cells)

    def band_start(self, index: hl.Expr) -> hl.Expr:
        pixels, cells = hl.i64(self.pixels), hl.i64(self.cells)
        start = ceil_div((2 * hl.i64(index) - 1) * pixels - cells, 2 * cells)
        return hl.i32(hl.clamp(start, 0, pixels))


def grid_axes(grid: hl.ImageParam, guide: hl.ImageParam) -> tuple[ImageAxis, ImageAxis, Axis]:
    grid_width, grid_height, depth, _, _ = extents(grid)
    width, height, _ = extents(guide)
    return (
        ImageAxis("across", x, grid.type(), width, grid_width),
        ImageAxis("down", y, grid.type(), height, grid_height),
        Axis("deep", [x, y, n], guide[x, y, n] * hl.cast(grid.type(), depth) - 0.5, depth),
    )


class Slice:
    """Each pixel's matrix, or its derivative along the guide, and an output made from it."""

    def __init__(
        self, out: hl.Func, grid: hl.ImageParam, guide: hl.ImageParam, *, slope: bool = False
    ) -> None:
        self.out = out
        self.across, down, self.deep = grid_axes(grid, guide)
        (left, fx), (top, fy) = self.across.locate(x), down.locate(y)
        near, fz = self.deep.locate(x, y, n)
        self.packed, self.row, self.sample, self.matrix = hl.funcs("packed row sample matrix")

        # The last cell along each axis repeats, so that every cell has a next one.
        last = [extent - 1 for extent in extents(grid)]
        nearest = [
            hl.min(index, limit) for index, limit in zip((gx, gy, gz, k), last, strict=False)
        ]
        self.packed[k, gz, gx, gy, n] = grid[*nearest, n]
        self.row[k, gz, gx, y, n] = mix(
            self.packed[k, gz, gx, top, n], self.packed[k, gz, gx, top + 1, n], fy
        )
        front, back = (
            mix(self.row[k, z, left, y, n], self.row[k, z, left + 1, y, n], fx)
            for z in (near, near + 1)
        )
        self.sample[k, x, y, n] = back - front if slope else mix(front, back, fz)
        self.matrix[j, x, i, y, n] = self.sample[4 * i + j, x, y, n]

    def entry(self, row: hl.Expr | int, column: hl.Expr | int) -> hl.Expr:
        return hl.Expr(self.matrix[column, x, row, y, n])

    def apply(self, row: hl.Expr | int, image: hl.ImageParam) -> hl.Expr:
        gains = (self.entry(row, column) * image[x, y, column, n] for column in range(3))
        return total(gains) + self.entry(row, 3)

    def channel_loops(self) -> list[hl.Var]:
        return [c] if self.out.dimensions() == 4 else []

    def schedule_cpu(self, lanes: int) -> None:
        out = self.out
        out.split(y, yo, y, STRIP_ROWS, GUARD).split(x, chunk, x, CHUNK_PIXELS, GUARD)
        out.split(x, xo, xi, lanes, GUARD).vectorize(xi)
        out.reorder(xi, *self.channel_loops(), xo, chunk, y, yo).never_partition([chunk, y])
        for channel in self.channel_loops():
            out.unroll(channel)
        parallel_over(out, yo, n)

        # The grid is repacked with a cell's coefficients side by side, and interpolated down once
        # per row. That leaves a pixel four vector loads from a table that fits the L1 cache.
        self.packed.compute_root()
        parallel_over(self.packed, gy, n)
        self.row.compute_at(out, y).hoist_storage(out, task)
        self.across.table.compute_root().vectorize(x, lanes, ROUND_UP)
        self.deep.table.compute_at(out, y).hoist_storage(out, task).vectorize(x, lanes, GUARD)
        self.sample.compute_at(self.matrix, x)
        for stage in (self.packed, self.row, self.sample):
            stage.bound(k, 0, round_up(COEFFICIENTS, lanes)).vectorize(k).never_partition_all()

        # Storing the matrices by rows does most of the transposition back to vectors of pixels.
        self.matrix.compute_at(out, chunk).bound_storage(x, CHUNK_PIXELS)
        self.matrix.bound(j, 0, 4).bound(i, 0, 3).reorder(j, i, x).vectorize(j).unroll(i)

    def schedule_gpu(self) -> None:
        # The threads of a warp differ mostly in depth. With depth innermost in the repacked grid,
        # their loads of one coefficient fall into the same cache line.
        self.packed.compute_root().reorder_storage(gz, gx, k).reorder(gz, gx, k)
        gpu_threads_over(self.packed, gz, gx, k, gy, n)
        gpu_pixel_tiles(self.out, self.channel_loops(), [n])
        self.deep.table.compute_at(self.out, xi)


class GuideGradient(Slice):
    """d_out times the change in the output from one plane of the grid to the next."""

    def __init__(
        self,
        d_guide: hl.Func,
        grid: hl.ImageParam,
        guide: hl.ImageParam,
        image: hl.ImageParam,
        d_out: hl.ImageParam,
    ) -> None:
        super().__init__(d_guide, grid, guide, slope=True)
        self.d_depth, self.channels = hl.Func("d_depth"), hl.RDom([(0, 3)])
        row = self.channels.x
        self.d_depth[x, y, n] = hl.cast(grid.type(), 0)
        self.d_depth[x, y, n] += d_out[x, y, row, n] * self.apply(row, image)
        depth = hl.cast(grid.type(), self.deep.cells)
        d_guide[x, y, n] = hl.select(self.deep.unclamped, self.d_depth[x, y, n] * depth, 0)

    def schedule_cpu(self, lanes: int) -> None:
        super().schedule_cpu(lanes)
        self.d_depth.compute_at(self.out, xo).vectorize(x, lanes, ROUND_UP)
        self.d_depth.update().vectorize(x, lanes, GUARD).unroll(self.channels.x)


class GridGradient:
    """The transpose of slicing: each pixel adds d_out x colour to the eight cells around it.

    The sum goes across each row, then down each part of a band of rows, then over the parts. The
    sizes alone fix that order, so there are no atomics, and the result repeats bit for bit.
    """

    def __init__(
        self,
        d_grid: hl.Func,
        grid: hl.ImageParam,
        guide: hl.ImageParam,
        image: hl.ImageParam,
        d_out: hl.ImageParam,
        target: hl.Target,
    ) -> None:
        self.d_grid = d_grid
        self.across, down, self.deep = grid_axes(grid, guide)
        self.colour, self.outer, self.rows, self.parts = hl.funcs("colour outer rows parts")
        zero = hl.cast(grid.type(), 0)

        self.colour[j, x, y, n] = hl.select(j < 3, image[x, y, hl.min(j, 2), n], 1)
        self.outer[k, x, y, n] = d_out[x, y, hl.min(k // 4, 2), n] * self.colour[k % 4, x, y, n]

        self.rows[k, gz, gx, y, n] = zero
        self.pixels = self.gather_rows() if target.has_gpu_feature() else self.scatter_rows()

        # Side 0 of a band is the row of cells above it, and side 1 the row below.
        part_count = ceil_div(down.band_length, ROWS_PER_PART)
        part_length = ceil_div(down.band_length, part_count)
        self.part_rows = r = hl.RDom([(0, part_length)])
        row = down.band_start(band) + part * part_length + r.x
        r.where(row < down.band_start(band + 1))
        row = hl.clamp(row, 0, down.pixels - 1)
        self.parts[k, gz, gx, side, part, band, n] = zero
        self.parts[k, gz, gx, side, part, band, n] += (
            down.weight(band - 1 + side, row) * self.rows[k, gz, gx, row, n]
        )

        r = hl.RDom([(0, part_count)])
        above, below = (
            self.parts[k, gz, gx, 1, r.x, gy, n],
            self.parts[k, gz, gx, 0, r.x, gy + 1, n],
        )
        d_grid[gx, gy, gz, k, n] = hl.sum(above + below)

    def scatter_rows(self) -> hl.RDom:
        """Each pixel adds to its four cells: the least work, but one pixel after another."""
        r = hl.RDom([(0, 2), (0, 2), (0, self.across.pixels)])
        (left, fx), (near, fz) = self.across.locate(r.z), self.deep.locate(r.z, y, n)
        share = hl.select(r.x == 0, 1 - fz, fz) * hl.select(r.y == 0, 1 - fx, fx)
        self.rows[k, near + r.x, left + r.y, y, n] += share * self.outer[k, r.z, y, n]
        return r

    def gather_rows(self) -> hl.RDom:
        """Each cell searches the bands on both sides of it: more work, but all cells at once."""
        r = hl.RDom([(0, 2 * self.across.band_length)])
        column = self.across.band_start(gx) + r.x
        r.where(column < self.across.band_start(gx + 2))
        column = hl.clamp(column, 0, self.across.pixels - 1)
        near, _ = self.deep.locate(column, y, n)
        r.where((gz == near) | (gz == near + 1))
        share = self.deep.weight(gz, column, y, n) * self.across.weight(gx, column)
        self.rows[k, gz, gx, y, n] += share * self.outer[k, column, y, n]
        return r

    def schedule_cpu(self, lanes: int) -> None:
        # A task sums one part of a band, into cells of its own.
        stored_parts = self.parts.in_().compute_root()
        stored_parts.bound(k, 0, round_up(COEFFICIENTS, lanes)).vectorize(k)
        parallel_over(stored_parts, part, band, n)
        self.parts.compute_at(stored_parts, task).vectorize(k)
        self.parts.update().reorder(k, side, gz, gx, self.part_rows.x).vectorize(k).unroll(side)

        # A row's cells stay in the L1 cache, and a pixel updates each with whole vectors.
        r, run, pixel = self.pixels, hl.RVar("run"), hl.RVar("pixel")
        self.rows.compute_at(self.parts, self.part_rows.x).hoist_storage(stored_parts, task)
        self.rows.vectorize(k)
        scatter = self.rows.update().split(r.z, run, pixel, CHUNK_PIXELS, GUARD)
        scatter.reorder(k, r.x, r.y, pixel, run).vectorize(k).unroll(r.x).unroll(r.y)
        self.across.table.compute_root().vectorize(x, lanes, ROUND_UP)
        self.deep.table.compute_at(self.parts, self.part_rows.x).hoist_storage(stored_parts, task)
        self.deep.table.vectorize(x, lanes, GUARD)
        self.colour.compute_at(self.rows, run).bound_storage(x, CHUNK_PIXELS)
        self.colour.unroll(j).vectorize(x, lanes, GUARD)
        self.outer.compute_at(self.rows, pixel).vectorize(k, 4).unroll(k)

        self.d_grid.reorder(k, gz, gx, gy)
        parallel_over(self.d_grid, gy, n)

    def schedule_gpu(self) -> None:
        # A thread owns one cell of one row, with its twelve sums in registers. Threads that
        # differ only in depth read the same pixels, which the hardware broadcasts.
        stored_rows = self.rows.in_().compute_root().reorder_storage(gz, gx, k).unroll(k)
        gpu_threads_over(stored_rows, gz, gx, y, n)
        self.rows.compute_at(stored_rows, thread).unroll(k)
        self.rows.update().reorder(k, self.pixels.x).unroll(k).never_partition_all()

        stored_parts = self.parts.in_().compute_root().reorder_storage(gz, gx, k)
        stored_parts.reorder(side, gz, gx, k).unroll(side)
        gpu_threads_over(stored_parts, gz, gx, k, part, band, n)
        self.parts.compute_at(stored_parts, thread).unroll(side)
        self.parts.update().reorder(side, self.part_rows.x).unroll(side).never_partition_all()
        gpu_threads_over(self.d_grid, gx, gy, gz, k, n)


@hl.generator(name="bilateral_slice_apply_backward")
class BilateralSliceApplyBackward:
    grid = hl.InputBuffer(None, 5)
    guide = hl.InputBuffer(None, 3)
    image = hl.InputBuffer(None, 4)
    d_out = hl.InputBuffer(None, 4)
    d_grid = hl.OutputBuffer(None, 5)
    d_guide = hl.OutputBuffer(None, 3)
    d_image = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        grid, guide, image, d_out = self.grid, self.guide, self.image, self.d_out

        matrix = Slice(self.d_image, grid, guide)
        self.d_image[x, y, c, n] = total(
            d_out[x, y, row, n] * matrix.entry(row, c) for row in range(3)
        )
        self.stages = [
            GridGradient(self.d_grid, grid, guide, image, d_out, self.target()),
            GuideGradient(self.d_guide, grid, guide, image, d_out),
            matrix,
        ]

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.grid.type(), self.stages)


@ht.operator(
    "grid[N, 12, D, GH, GW], guide[N, H, W], image[N, 3, H, W] -> out[N, 3, H, W]",
    backward=BilateralSliceApplyBackward,
)
@hl.generator(name="bilateral_slice_apply")
class bilateral_slice_apply:
    """Applies to each pixel the affine colour map that its position and guide pick from a grid."""

    grid = hl.InputBuffer(None, 5)
    guide = hl.InputBuffer(None, 3)
    image = hl.InputBuffer(None, 4)
    out = hl.OutputBuffer(None, 4)

    def generate(self: hl.Generator) -> None:
        for name, cells in zip(("GW", "GH", "D"), extents(self.grid), strict=False):
            message = f"dimension {name} of grid must be at most {MOST_CELLS}"
            self.add_requirement(cells <= MOST_CELLS, message)
        self.matrix = Slice(self.out, self.grid, self.guide)
        self.out[x, y, c, n] = self.matrix.apply(c, self.image)

    def schedule(self: hl.Generator) -> None:
        apply_schedules(self, self.grid.type(), [self.matrix])
