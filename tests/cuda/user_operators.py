"""Operators whose schedules exercise the handoff. Importing this needs Halide."""

import halide as hl

import halide_torch as ht


def spread(func: hl.Func) -> hl.Func:
    return func.gpu_tile(func.args()[0], hl.Var(), hl.Var(), 64, hl.TailStrategy.GuardWithIf)


@ht.operator("values[N] -> out[N]", backward=False, schedule="manual")
@hl.generator(name="cuda_test_sum_of_multiples")
class sum_of_multiples:
    """values * (1 + 2 + ... + rows), by way of an intermediate of that many rows."""

    values = hl.InputBuffer(None, 1)
    rows = hl.InputScalar(hl.Int(32))
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        x, y = hl.vars("x y")
        multiples, row = hl.Func("multiples"), hl.RDom([(0, self.rows)])
        multiples[x, y] = self.values[x] * (y + 1)
        self.out[x] = hl.sum(multiples[x, row.x])

        spread(multiples.compute_root()).gpu_blocks(y)
        spread(self.out)


@ht.operator("values[N] -> out[N]", backward=False, schedule="manual")
@hl.generator(name="cuda_test_neighbour_sum")
class neighbour_sum:
    """Each value plus the next, staged in shared memory behind a barrier."""

    values = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 1)

    def generate(self):
        x, block, thread = hl.vars("x block thread")
        staged = hl.Func("staged")
        staged[x] = hl.BoundaryConditions.repeat_edge(self.values)[x]
        self.out[x] = staged[x] + staged[x + 1]

        self.out.gpu_tile(x, block, thread, 64, hl.TailStrategy.GuardWithIf)
        staged.compute_at(self.out, block).gpu_threads(x)


@ht.operator("values[N], bins[N] -> sums[4], products[4]", backward=False, schedule="manual")
@hl.generator(name="cuda_test_scatter")
class scatter:
    """A sum is one atomic instruction; a product needs a compare-and-swap loop."""

    values = hl.InputBuffer(None, 1)
    bins = hl.InputBuffer(hl.Int(64), 1)
    sums = hl.OutputBuffer(None, 1)
    products = hl.OutputBuffer(None, 1)

    def generate(self):
        x, item = hl.Var("x"), hl.RDom([(0, self.values.dim(0).extent())])
        place = hl.clamp(hl.i32(self.bins[item.x] % 4), 0, 3)
        self.sums[x] = hl.cast(self.values.type(), 0)
        self.sums[place] += self.values[item.x]
        self.products[x] = hl.cast(self.values.type(), 1)
        self.products[place] *= self.values[item.x]

        for output in (self.sums, self.products):
            spread(output).update().atomic().gpu_tile(item.x, hl.RVar(), hl.RVar(), 32)


@ht.operator("values[N] -> out[7, N]", backward=False)
@hl.generator(name="cuda_test_library_functions")
class library_functions:
    values = hl.InputBuffer(None, 1)
    out = hl.OutputBuffer(None, 2)

    def generate(self):
        x, y = hl.vars("x y")
        value = self.values[x]
        functions = [hl.log, hl.sin, hl.cos, hl.tanh, hl.sqrt]
        results = [hl.exp(-value), hl.pow(value, 1 / (1 + value)), *(f(value) for f in functions)]
        self.out[x, y] = hl.mux(y, results)


@ht.operator("a[N, H, K], b[N, K, W] -> out[N, H, W]", backward=False)
@hl.generator(name="cuda_test_batched_product")
class batched_product:
    """Scheduled automatically."""

    a = hl.InputBuffer(None, 3)
    b = hl.InputBuffer(None, 3)
    out = hl.OutputBuffer(None, 3)

    def generate(self):
        x, y, n = hl.vars("x y n")
        k = hl.RDom([(0, self.a.dim(0).extent())])
        self.out[x, y, n] = hl.sum(self.a[k.x, y, n] * self.b[x, k.x, n])
