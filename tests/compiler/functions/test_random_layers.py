import pytest

from .random_layers import check_seed

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("seed", [1, 2, 3, 5, 8, 9, 10])
def test_on_the_cpu(seed):
    check_seed(seed)
