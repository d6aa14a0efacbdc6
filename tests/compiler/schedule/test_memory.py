"""A buffer is never much larger than the tensors."""

import pytest

import halide_torch as ht

from ...zoo import over, x, y
from ..formulas import hl, operator, program_of

pytestmark = pytest.mark.compiler


@operator("points[N, K] -> out[N]")
def density(g):
    squared, k = hl.Func(), over(g.points)
    squared[x, y] = hl.sum((g.points[k, x] - g.points[k, y]) ** 2)
    g.out[x] = hl.sum(ht.math.exp(-squared[x, over(g.points, 1)]))


@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "cuda"])
@pytest.mark.parametrize("size_class", [(), (("N", 4**8), ("K", 4))], ids=["any", "large"])
def test_no_table_of_all_pairs_is_stored(size_class, gpu):
    from halide_torch._compiler.autodiff.derivatives import estimates_for
    from halide_torch._compiler.ir.estimates import Estimates
    from halide_torch._compiler.schedule.automatic import automatic_schedule
    from halide_torch._compiler.schedule.plan import Machine

    program = program_of(density, (1,))
    schedule = automatic_schedule(
        program, estimates_for(program, size_class), Machine(gpu, 8), True
    )
    actual = Estimates({"N": 40_000, "K": 3})
    whole = [s for n, s in schedule.program.stages.items() if schedule.placements[n].host is None]
    assert sum(actual.points(stage.box) for stage in whole) < 40_000**2 / 8
