"""The mean of each pixel's window, weighted by distance in space and in colour."""

import halide as hl

import halide_torch as ht

BORDERS = {
    "reflect": hl.BoundaryConditions.mirror_interior,
    "replicate": hl.BoundaryConditions.repeat_edge,
    "circular": hl.BoundaryConditions.repeat_image,
    "constant": lambda f: hl.BoundaryConditions.constant_exterior(f, ht.math.constant(0, f)),
}


@ht.operator(
    "input[N, C, H, W], sigma_color[N], sigma_space[N, 2] -> out[N, C, H, W]",
    variants=[{"border": border, "norm": norm} for border in BORDERS for norm in ("l1", "l2")],
)
@hl.generator(name="bilateral_blur")
class BilateralBlur:
    border = hl.GeneratorParam("reflect")
    norm = hl.GeneratorParam("l1")
    input = hl.InputBuffer(None, 4)
    sigma_color = hl.InputBuffer(None, 1)
    sigma_space = hl.InputBuffer(None, 2)
    radius_y = hl.InputScalar(hl.Int(32))
    radius_x = hl.InputScalar(hl.Int(32))
    out = hl.OutputBuffer(None, 4)

    def generate(self) -> None:
        x, y, c, i, j, n = hl.vars("x y c i j n")
        weight, total = hl.funcs("weight total")
        source = BORDERS[self.border](self.input)
        channel = hl.RDom([(0, self.input.dim(2).extent())]).x
        r = hl.RDom([(-radius, 2 * radius + 1) for radius in (self.radius_x, self.radius_y)])

        gap = source[x + i, y + j, channel, n] - self.input[x, y, channel, n]
        if self.norm == "l1":
            length = hl.sum(hl.abs(gap))
            colour = length * length
        else:
            colour = hl.sum(gap * gap)
        across, down = i / self.sigma_space[1, n], j / self.sigma_space[0, n]
        sharpness = -0.5 / (self.sigma_color[n] * self.sigma_color[n])
        weight[x, y, i, j, n] = ht.math.exp(
            sharpness * colour - (across * across + down * down) / 2
        )

        total[x, y, n] = hl.sum(weight[x, y, r.x, r.y, n])
        weighted = hl.sum(weight[x, y, r.x, r.y, n] * source[x + r.x, y + r.y, c, n])
        self.out[x, y, c, n] = weighted / total[x, y, n]
