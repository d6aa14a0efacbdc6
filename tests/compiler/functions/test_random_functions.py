import pytest

from .random_functions import STEPS, check_seed

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_on_the_cpu(seed):
    check_seed(seed)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [3, 6, 8])
def test_on_cuda(seed):
    check_seed(seed, "cuda")
