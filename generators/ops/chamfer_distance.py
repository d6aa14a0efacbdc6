"""Each point's least squared distance to the other set."""

import halide as hl

import halide_torch as ht


@ht.operator("x[N, P, K], y[N, Q, K] -> from_x[N, P], from_y[N, Q]")
@hl.generator(name="chamfer_distance")
class Chamfer:
    x = hl.InputBuffer(None, 3)
    y = hl.InputBuffer(None, 3)
    from_x = hl.OutputBuffer(None, 2)
    from_y = hl.OutputBuffer(None, 2)

    def generate(self) -> None:
        p, q, n = hl.vars("p q n")
        squared = hl.Func("squared")
        k, any_p, any_q = (
            hl.RDom([(0, dim.extent())]).x for dim in (self.x.dim(0), self.x.dim(1), self.y.dim(1))
        )

        gap = self.x[k, p, n] - self.y[k, q, n]
        squared[p, q, n] = hl.sum(gap * gap)
        # Unlike hl.minimum, this keeps a NaN.
        self.from_x[p, n] = -ht.math.amax(-squared[p, any_q, n])
        self.from_y[q, n] = -ht.math.amax(-squared[any_p, q, n])
