"""vmap gives the Program another dimension, so a batch is one kernel call."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

import halide_torch as ht
from benchmarks import imaging_references
from halide_torch._runtime.execute import execution

from ..compiler.formulas import hl, operator
from .operators import assert_same, leaves, over, rms_norm, rms_norm_reference, x

pytestmark = pytest.mark.compiler


@operator("a[N], taps[K] -> out[N]")
def filtered(g):
    r = over(g.taps)
    g.out[x] = hl.sum(hl.BoundaryConditions.repeat_image(g.a)[x + r] * g.taps[r])


def filtered_reference(a, taps):
    return sum(a.roll(-k) * taps[k] for k in range(len(taps)))


@pytest.fixture
def no_loop(monkeypatch):
    monkeypatch.delattr(execution, "item_by_item")


@pytest.mark.usefixtures("no_loop")
@pytest.mark.parametrize(
    ("dims", "shapes"),
    [((0, 0), [(3, 5), (3, 2)]), ((1, None), [(5, 3), 2]), ((None, 0), [5, (3, 2)])],
)
def test_a_batch_is_one_call(dims, shapes, device):
    assert_same(vmap(filtered, dims), vmap(filtered_reference, dims), *leaves(device, *shapes))


@pytest.mark.usefixtures("no_loop")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(vmap(f, (0, None)), (None, 0)),
        lambda f: vmap(grad(lambda a, taps: f(a, taps).square().sum(), (0, 1))),
        lambda f: lambda a, taps: jacrev(f, (0, 1))(a[0], taps[0]),
        lambda f: lambda a, taps: jacfwd(f, (0, 1))(a[0], taps[0]),
    ],
    ids=["nested", "per-sample gradients", "jacrev", "jacfwd"],
)
def test_transforms_compose(transform):
    a, taps = torch.randn(3, 5), torch.randn(3, 2)
    assert_close(transform(filtered)(a, taps), transform(filtered_reference)(a, taps))


@pytest.mark.usefixtures("no_loop")
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (1, 0)])
def test_over_an_operator_that_has_a_batch_of_its_own(dims):
    h, gain = leaves("cpu", (3, 3, 4), 4 if dims[1] is None else (3, 4))
    assert_same(vmap(rms_norm, dims), vmap(rms_norm_reference, dims), h, gain)


def test_a_hand_written_schedule_is_a_loop():
    tensors = leaves("cpu", (2, 1, 2, 4, 4), (1, 9, 4, 4))
    functions = (ht.imaging.pixel_conv, imaging_references.pixel_conv)
    assert_same(*(vmap(function, (0, None)) for function in functions), *tensors)
