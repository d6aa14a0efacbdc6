"""Calls can be captured in a CUDA graph, and replayed on fresh inputs."""

import pytest
import torch

import halide_torch as ht
from tests.cuda.cases import IMAGING, MULADD, POINTWISE, Case, over

pytestmark = pytest.mark.cuda


def refill(tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.detach().copy_(source.detach())


@over([*POINTWISE, *IMAGING])
def test_forward(case: Case) -> None:
    inputs = [tensor.detach() for tensor in case.inputs("cuda")]
    case.function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = case.function(*inputs)
    for seed in (1, 2):
        refill(inputs, case.inputs("cuda", seed=seed))
        graph.replay()
        assert torch.equal(output, case.function(*inputs))


@over([MULADD, *IMAGING])
def test_backward(case: Case) -> None:
    upstream = torch.randn_like(case.function(*case.inputs("cuda")))

    def gradients(inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(case.function(*inputs), inputs, upstream)

    gradients(case.inputs("cuda"))
    inputs, graph = case.inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradients(inputs)
    fresh = case.inputs("cuda", seed=1)
    refill(inputs, fresh)
    graph.replay()
    torch.testing.assert_close(captured, gradients(fresh))


def test_capturing_runs_nothing() -> None:
    total, step = torch.zeros(100, device="cuda"), torch.randn(100, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ht.add(total, step, out=total)
    assert not total.any()
    graph.replay()
    graph.replay()
    assert torch.equal(total, 2 * step)
