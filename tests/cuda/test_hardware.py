"""What only a GPU can show: true concurrency, Inductor's graphs, and sizes too slow to simulate."""

import pytest
import torch

import halide_torch as ht
from tests.cuda.cases import IMAGING, Case, every_case, over

pytestmark = pytest.mark.hardware

PLANE = 301, 517  # Many blocks, and none of those at the edges full.


@every_case
def test_100_repeats_give_the_same_bits(case: Case) -> None:
    case = case.resized(*PLANE)
    inputs = case.inputs("cuda")
    first = case.run(inputs)
    for _ in range(100):
        assert all(map(torch.equal, case.run(inputs), first))


@over(IMAGING)
def test_large_images(case: Case) -> None:
    case = case.resized(*PLANE)
    case.check(case.inputs("cuda", torch.float64))


@pytest.mark.parametrize("size", [1000, 5000, 10000])
@pytest.mark.parametrize("after_linear", [False, True], ids=["alone", "after_linear"])
def test_compiled_with_cuda_graphs(size: int, after_linear: bool) -> None:
    layer = torch.nn.Linear(size, size, device="cuda") if after_linear else torch.nn.Identity()

    def model(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return ht.muladd(layer(a), b, 1.0)

    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(5):  # It warms up, records, and then replays.
            a, b = torch.randn(size, device="cuda"), torch.randn(size, device="cuda")
            torch.testing.assert_close(compiled(a, b), layer(a) * b + 1.0, rtol=1e-4, atol=1e-4)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_a_graph_of_torchs_kernels_and_ours() -> None:
    a, b = torch.randn(2, 1 << 20, device="cuda")
    graph = torch.cuda.CUDAGraph()
    ht.muladd(a.sin(), b, a).cos()
    with torch.cuda.graph(graph):
        out = ht.muladd(a.sin(), b, a).cos()
    for _ in range(3):
        a.normal_()
        b.normal_()
        graph.replay()
        torch.testing.assert_close(out, (a.sin() * b + a).cos())


def test_more_than_2_to_the_31_elements() -> None:
    count = (1 << 31) + 5
    if torch.cuda.mem_get_info()[0] < 8 * count:
        pytest.skip("needs 16 GiB of free GPU memory")
    a = torch.randn(count, dtype=torch.float16, device="cuda")
    assert torch.equal(ht.add(a, a), a + a)
