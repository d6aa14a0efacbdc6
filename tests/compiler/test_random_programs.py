"""A quick share of the random programs. A refusal fails them, as a wrong value does."""

import pytest

from . import random_indices
from .random_programs import check, check_seed

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("seed", [*range(8), 69, 72, 1011])
def test_on_the_cpu(seed):
    check_seed(seed)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [*range(11, 15), 2019])
def test_on_cuda(seed):
    check_seed(seed, "cuda")


@pytest.mark.parametrize(
    "name",
    [
        *("warped", "strided_mirror_image", "argmin", "online_softmax", "product_through_zeros"),
        *("scan_in_two_dimensions", "complex_product", "irregular_scan", "scatter_maximum"),
    ],
)
def test_each_way_to_differentiate(name):
    check([(name, 0, 1, 2, False)])


@pytest.mark.parametrize("seed", range(5))
def test_random_indices(seed, device):
    random_indices.check_seed(seed, device)


@pytest.mark.cuda
def test_a_scatter_to_places_from_a_fold():
    check([("argmin", 0, 1, 1, False)], "cuda", [(3, 5)])


def test_a_condition_from_data_at_the_end_of_a_row(device):
    check([("segmented_scan", 0, 1, 1, True)], device, [(3, 19)])
