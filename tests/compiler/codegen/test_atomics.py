"""Atomic updates lose nothing, though Halide's own compare-and-swap loop does."""

import re

import pytest
import torch

import halide_torch as ht

from ...zoo import hl, over, unary, x

pytestmark = pytest.mark.compiler

UPDATES = {
    "add": (0, lambda total, term: total + term),
    "subtract": (0, lambda total, term: total - term),
    "add_product": (0, lambda total, term: total + term * term * term),
    "multiply": (1, lambda total, term: total * term),
}
every_update = pytest.mark.parametrize("update", UPDATES)
full_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def atomic_reduction(update, element_type=None):
    """Reduces the even and the odd elements, with every thread on the same two totals."""
    initial, step = UPDATES[update]

    @ht.operator("terms[N] -> totals[2]", backward=False, schedule="manual")
    @hl.generator(name="atomic_reduction")
    class operator:
        terms = hl.InputBuffer(element_type, 1)
        totals = hl.OutputBuffer(element_type, 1)

        def generate(self):
            r, outer, inner = over(self.terms), hl.RVar(), hl.RVar()
            self.totals[x] = hl.cast(self.terms.type(), initial)
            self.totals[r % 2] = step(self.totals[r % 2], self.terms[r])
            stage = self.totals.update().atomic(override_associativity_test=True)
            stage.split(r, outer, inner, 128, hl.TailStrategy.GuardWithIf)
            if self.target().has_gpu_feature():
                self.totals.gpu_single_thread()
                stage.gpu_blocks(outer).gpu_threads(inner)
            else:
                stage.parallel(outer)

    return operator


def check_signs(operator, update, count, dtype, device):
    """Terms of 1 and -1 are exact in any order, and often take a total back to an old value."""
    pairs = torch.randint(2, (count // 2, 2)) * 2 - 1
    expected = pairs.prod(0) if update == "multiply" else pairs.sum(0)
    totals = operator(pairs.flatten().to(dtype).to(device))
    assert totals.tolist() == (-expected if update == "subtract" else expected).tolist()


@pytest.mark.cuda
@every_update
@full_precision
def test_values_on_cuda(update, dtype):
    check_signs(atomic_reduction(update), update, 302, dtype, "cuda")


@pytest.mark.hardware
@every_update
@full_precision
def test_contention_on_a_gpu(update, dtype):
    operator = atomic_reduction(update)
    for _ in range(20):
        check_signs(operator, update, 20_000, dtype, "cuda")


@every_update
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_ptx_never_loads_a_total_a_second_time(update, dtype, tmp_path):
    from halide_torch._compiler.build.cache import Cache
    from halide_torch._compiler.build.kernels import KernelRequest, build_kernel
    from halide_torch._spec.operators import KernelId

    kernel = KernelId("atomic_reduction", (), dtype, "cuda")
    request = KernelRequest(atomic_reduction(update)._declaration, kernel)
    archive = build_kernel(request, Cache(tmp_path)).file(".a").read_bytes()
    operations = set(re.findall(rb"atom\.global\.(\w+)", archive))
    assert operations == {b"cas" if update == "multiply" else b"add"}
    assert not re.search(rb"ld\.global\.b\d\d", archive)  # The terms come by ld.global.nc.


@pytest.mark.parametrize("update", ["add", "multiply"])
def test_a_loop_is_refused_on_the_cpu(update):
    with pytest.raises(RuntimeError, match=r"atomic_reduction.*loses updates.*rfactor"):
        atomic_reduction(update)(torch.ones(4))


def test_atomic_may_vectorize_a_reduction_on_the_cpu():
    def row_sums(a, out):
        r = over(a)
        out[x] = hl.cast(a.type(), 0)
        out[x] += a[r, x]
        out.update().atomic().vectorize(r, 8, hl.TailStrategy.GuardWithIf).parallel(x)

    op = unary(row_sums, "a[H, W] -> out[H]", backward=False, schedule="manual")
    assert op(torch.ones(5, 37)).tolist() == [37] * 5


def test_adding_integers_works_on_the_cpu():
    check_signs(atomic_reduction("add", hl.Int(32)), "add", 1_000_000, torch.int32, "cpu")
