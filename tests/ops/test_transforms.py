"""They are ordinary operators."""

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ..modes import deterministic
from ..processes import run
from .calls import USUAL, assert_agrees, blur, moved, outputs, resampling

pytestmark = pytest.mark.compiler
usual = pytest.mark.parametrize("call", USUAL, ids=lambda call: call.name)


def of_first(call, function, dtype=torch.float32):
    torch.manual_seed(0)
    first, *rest = moved(call.arguments(), dtype=dtype)
    return lambda given: outputs(function(given, *rest, **call.options))[0], first


@usual
def test_forward_mode_and_second_derivatives(call):
    def results(function):
        f, first = of_first(call, function, torch.float64)
        leaf = first.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(f(leaf).square().sum(), leaf, create_graph=True)
        second = torch.autograd.grad(gradient.square().sum(), leaf)
        return second, torch.func.jvp(f, (first,), (first.cos(),))

    assert_close(results(call.ours), results(call.reference))


@usual
def test_vmap(call):
    f, first = of_first(call, call.ours)
    assert_close(
        torch.vmap(f)(torch.stack([first, first / 2])), torch.stack([f(first), f(first / 2)])
    )


@usual
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(call, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(call.ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_agrees(call, compiled, call.reference, dtype=torch.float32)


@usual
def test_autocast_and_meta_tensors(call):
    f, first = of_first(call, call.ours)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(f(first.bfloat16()).float(), f(first), rtol=0.03, atol=0.03)
    out = outputs(call.ours(*moved(call.arguments(), "meta"), **call.options))[0]
    assert (out.device.type, out.shape) == ("meta", f(first).shape)


def test_an_exported_program_loads_after_the_import_alone(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, image, taps):
            return ht.ops.upfirdn2d(image, taps, up=3, pad=(5, -1))

    arguments = tuple(moved(resampling().arguments(), dtype=torch.float32))
    torch.export.save(torch.export.export(Model(), arguments), tmp_path / "model.pt2")
    torch.save((arguments, Model()(*arguments)), tmp_path / "case.pt")
    script = """
        import sys, torch, halide_torch
        arguments, expected = torch.load(sys.argv[1] + "/case.pt")
        model = torch.export.load(sys.argv[1] + "/model.pt2").module()
        torch.testing.assert_close(model(*arguments), expected)
    """
    run(script, tmp_path)


def test_without_the_compiler_the_error_says_what_to_install():
    script = """
        import sys
        sys.modules["halide"] = None
        import torch, halide_torch as ht
        try:
            ht.ops.chamfer_distance(*torch.rand(2, 1, 4, 3, dtype=torch.float64))
        except NotImplementedError as error:
            print(error)
    """
    assert "halide-torch[compiler]" in run(script)


# The simulator runs torch's own kernels on the host, and these copy tensors into another order.
COPYING = ("gated_delta_rule", "mamba2_scan", "deform_conv2d", "knn")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [pytest.param(c, id=c.name, marks=[pytest.mark.hardware] * (c.name in COPYING)) for c in USUAL],
)
def test_a_cuda_graph_replays_it(call):
    if call.name == "bilateral_blur":  # With tensors, nothing but our own kernel runs.
        call = blur([2], [2, 2])
    arguments, graph = moved(call.arguments(), "cuda", torch.float32), torch.cuda.CUDAGraph()
    call.ours(*arguments, **call.options)
    with torch.cuda.graph(graph):
        captured = call.ours(*arguments, **call.options)
    arguments[0].mul_(0.5)
    graph.replay()
    assert_close(captured, call.ours(*arguments, **call.options))


@pytest.mark.cuda
@usual
def test_deterministic_mode_gives_the_same_values(call):
    with deterministic():
        assert_agrees(call, call.ours, call.reference, "cuda", torch.float32)
