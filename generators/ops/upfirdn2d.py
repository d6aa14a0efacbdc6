"""Upsamples by inserting zeros, pads, convolves, and downsamples."""

import halide as hl

import halide_torch as ht

HEIGHT, WIDTH = (f"({size} * up + before + after - K{size}) // down + 1" for size in "HW")


@ht.operator(f"input[N, C, H, W], kernel[KH, KW] -> out[N, C, {HEIGHT}, {WIDTH}]")
@hl.generator(name="upfirdn2d")
class UpFirDn:
    input = hl.InputBuffer(None, 4)
    kernel = hl.InputBuffer(None, 2)
    up = hl.InputScalar(hl.Int(32))
    down = hl.InputScalar(hl.Int(32))
    before = hl.InputScalar(hl.Int(32))
    after = hl.InputScalar(hl.Int(32))
    out = hl.OutputBuffer(None, 4)

    def generate(self) -> None:
        x, y, c, n = hl.vars("x y c n")
        zero, spaced = ht.math.constant(0, self.input), hl.Func("spaced")
        source = hl.BoundaryConditions.constant_exterior(self.input, zero)
        width, height = self.kernel.width(), self.kernel.height()
        r = hl.RDom([(0, width), (0, height)])

        on_grid = (x % self.up == 0) & (y % self.up == 0)
        spaced[x, y, c, n] = hl.select(on_grid, source[x // self.up, y // self.up, c, n], zero)
        column, row = x * self.down + r.x - self.before, y * self.down + r.y - self.before
        tap = self.kernel[width - 1 - r.x, height - 1 - r.y]
        self.out[x, y, c, n] = hl.sum(spaced[column, row, c, n] * tap)
