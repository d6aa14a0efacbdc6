"""What the stored wheels, programs and schedule file were made from. Its formulas must stay."""

import torch

import halide_torch as ht

from ..compiler.formulas import hl, operator

DTYPES = [torch.float32, torch.float64]


@operator("a[...], b[...] -> out[...]", dtypes=DTYPES)
def gate(g):
    g.out[hl._] = g.a[hl._] * ht.math.sigmoid(g.b[hl._])


def define_smooth(**options):
    signature, scalars = "image[H, W] -> out[H, W], rows[H]", {"amount": hl.InputScalar(None)}

    @operator(signature, scalars=scalars, dtypes=DTYPES, **options)
    def smooth(g):
        x, y = hl.vars("x y")
        padded, r = hl.BoundaryConditions.repeat_edge(g.image), hl.RDom([(0, g.image.width())]).x
        g.out[x, y] = g.amount * padded[x - 1, y] * padded[x + 1, y]
        g.rows[y] = hl.sum(g.image[r, y] * g.image[r, y])

    return smooth


smooth = define_smooth()
