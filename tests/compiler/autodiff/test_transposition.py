"""Which reads turn into gathers. Their values are the random programs' business."""

import pytest

from ...zoo import unary, x
from ..formulas import hl, program_of

pytestmark = pytest.mark.compiler

READS = {
    "shifted": lambda a, r: a[x + r],
    "strided": lambda a, r: a[2 * x + r],
    "dilated": lambda a, r: a[x + 3 * r],
    "reversed": lambda a, r: a[a.width() - 1 - x - r],
    "divided": lambda a, r: a[x // 2 + r],
    "modular": lambda a, r: a[x % 4 + r],
    "edge": lambda a, r: hl.BoundaryConditions.repeat_edge(a)[x + r - 1],
    "zeros": lambda a, r: hl.BoundaryConditions.constant_exterior(a, 0)[x + r - 1],
}


def scatters(read):
    def body(a, out):
        out[x] = hl.sum(read(a, hl.RDom([(0, 3)]).x))

    return not all(stage.is_pointwise for stage in program_of(unary(body), (1,)).stages.values())


@pytest.mark.parametrize("name", READS)
def test_an_invertible_read_needs_no_scatter(name):
    assert not scatters(READS[name])


def test_a_read_at_a_place_from_data_scatters():
    assert scatters(lambda a, r: a[hl.clamp(hl.i32(a[x]) + r, 0, a.width() - 1)])


def test_a_pyramids_gradient_grows_with_its_depth():
    def stage_count(levels):
        def pyramid(a, out):
            down = [hl.BoundaryConditions.repeat_edge(a)]
            for _ in range(levels):
                down.append(hl.Func())
                down[-1][x] = down[-2][2 * x - 1] + 2 * down[-2][2 * x] + down[-2][2 * x + 1]
            up = down.pop()
            for level in reversed(down):
                up, coarse = hl.Func(), up
                up[x] = level[x] * (coarse[x // 2] + coarse[(x + 1) // 2])
            out[x] = up[x]

        return len(program_of(unary(pyramid), (1,)).stages)

    assert stage_count(12) <= 2.5 * stage_count(6)
