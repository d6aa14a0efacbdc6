"""Upsamples by inserting zeros, pads, convolves, and downsamples."""

import halide as hl

import halide_torch as ht

HEIGHT, WIDTH = (
    f"({size} * up_{v} + before_{v} + after_{v} - K{size}) // down_{v} + 1"
    for size, v in ("Hy", "Wx")
)


@ht.operator(f"input[N, C, H, W], kernel[KH, KW] -> out[N, C, {HEIGHT}, {WIDTH}]")
@hl.generator(name="upfirdn2d_per_axis")
class UpFirDn:
    _overload = "per_axis"
    input = hl.InputBuffer(None, 4)
    kernel = hl.InputBuffer(None, 2)
    up_x, up_y, down_x, down_y = (hl.InputScalar(hl.Int(32)) for _ in range(4))
    before_x, after_x, before_y, after_y = (hl.InputScalar(hl.Int(32)) for _ in range(4))
    out = hl.OutputBuffer(None, 4)

    def generate(self) -> None:
        x, y, c, n = hl.vars("x y c n")
        zero, spaced = ht.math.constant(0, self.input), hl.Func("spaced")
        source = hl.BoundaryConditions.constant_exterior(self.input, zero)
        width, height = self.kernel.width(), self.kernel.height()
        r = hl.RDom([(0, width), (0, height)])

        on_grid = (x % self.up_x == 0) & (y % self.up_y == 0)
        pixel = source[x // self.up_x, y // self.up_y, c, n]
        spaced[x, y, c, n] = hl.select(on_grid, pixel, zero)
        column, row = x * self.down_x + r.x - self.before_x, y * self.down_y + r.y - self.before_y
        tap = self.kernel[width - 1 - r.x, height - 1 - r.y]
        self.out[x, y, c, n] = hl.sum(spaced[column, row, c, n] * tap)
