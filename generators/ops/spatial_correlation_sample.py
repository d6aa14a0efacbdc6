"""The products of each window of one image with a patch of nearby windows of another."""

import halide as hl

import halide_torch as ht

HEIGHT, WIDTH = (
    f"({size} + 2 * padding_{v} - dilation_{v} * (kernel_{v} - 1) - 1) // stride_{v} + 1"
    for size, v in ("Hy", "Wx")
)


def integer() -> hl.InputScalar:
    return hl.InputScalar(hl.Int(32))


@ht.operator(
    f"input1[N, C, H, W], input2[N, C, H, W] -> out[N, patch_y, patch_x, {HEIGHT}, {WIDTH}]"
)
@hl.generator(name="spatial_correlation_sample")
class Correlation:
    input1 = hl.InputBuffer(None, 4)
    input2 = hl.InputBuffer(None, 4)
    kernel_y, kernel_x = integer(), integer()
    patch_y, patch_x = integer(), integer()
    stride_y, stride_x = integer(), integer()
    padding_y, padding_x = integer(), integer()
    dilation_y, dilation_x = integer(), integer()
    dilation_patch_y, dilation_patch_x = integer(), integer()
    out = hl.OutputBuffer(None, 5)

    def generate(self) -> None:
        x, y, i, j, n = hl.vars("x y i j n")
        first, second = (
            hl.BoundaryConditions.constant_exterior(image, ht.math.constant(0, image))
            for image in (self.input1, self.input2)
        )
        r = hl.RDom([(0, self.kernel_x), (0, self.kernel_y), (0, self.input1.dim(2).extent())])

        column = x * self.stride_x + r.x * self.dilation_x - self.padding_x
        row = y * self.stride_y + r.y * self.dilation_y - self.padding_y
        right = (i - (self.patch_x - 1) // 2) * self.dilation_patch_x
        down = (j - (self.patch_y - 1) // 2) * self.dilation_patch_y
        product = first[column, row, r.z, n] * second[column + right, row + down, r.z, n]
        self.out[x, y, i, j, n] = hl.sum(product)
