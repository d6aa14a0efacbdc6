"""opcheck, torch.compile, torch.export and AOTInductor."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import halide_torch as ht

from .operations import EVERY_ROUTE, each, eager_muladd, gradients, ops
from .processes import run


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def opcheck_cases(new):
    a, b, c = new(3, 4).t(), new(3), new(4, 1)
    out = new(4, 3).detach()
    for suffix in ("", "_manual", "_derived"):
        yield getattr(ops, f"add{suffix}").default, (a, b)
    yield ops.mul.default, (a, c)
    yield ops.muladd.default, (a, b, 0.5)
    for op in (ops.muladd.Tensor, ops.muladd_manual.default, ops.muladd_derived.default):
        yield op, (a, b, c)
    for kind in ("manual", "derived"):
        yield getattr(ops, f"add_{kind}_derivative").default, ([a, b, new(4, 3)], [0b11], 0)
        yield getattr(ops, f"muladd_{kind}_derivative").default, ([a, b, c, new(4, 3)], [0b101], 0)
    for op in (ops.add_derivative.default, ops.mul_derivative.default):
        yield op, ([a, b, new(4, 3)], [0b11], 0)
    yield ops.muladd_derivative.default, ([a, b, new(4, 3)], 0.5, [0b01], 0)
    yield ops.muladd_derivative.traced, ([a, b], torch.tensor(0.5, dtype=torch.float64), [], 0)
    yield ops.muladd_Tensor_derivative.default, ([a, b, c], [], 0)
    yield ops.add_out.default, (a, b, out)
    yield ops.mul_out.default, (a, b, out)
    yield ops.muladd_out.default, (a, b, 0.5, out)
    yield ops.muladd_out.Tensor, (a, b, c, out)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(requires_grad, device):
    for op, arguments in opcheck_cases(
        lambda *s: torch.randn(s).to(device).requires_grad_(requires_grad)
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_opcheck_covers_every_arithmetic_op():
    registered = torch._C._dispatch_get_all_op_names()
    arithmetic = {
        name for name in registered if name.startswith(("halide_torch::add", "halide_torch::mul"))
    }
    assert {op.name() for op, _ in opcheck_cases(torch.randn)} == arithmetic


@each(EVERY_ROUTE)
def test_dynamic_shapes_compile_once(operation, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *x: operation.ours(*x), backend=counter, fullgraph=True, dynamic=True
    )
    for shape in [(3, 5), (7, 4), (9, 33)]:
        operands = operation.operands(*shape, device=device)
        assert_close(gradients(compiled, operands), gradients(operation.eager, operands))
    assert counter.frame_count == 1


def model(add, mul, muladd):
    return lambda a, b, c: add(mul(muladd(a.sin(), b, c), 0.5), muladd(c, a, 2.0)).relu()


OURS = model(ht.add, ht.mul, ht.muladd)
EAGER = model(torch.add, torch.mul, eager_muladd)


@pytest.mark.parametrize(
    "function", [OURS, model(ht.AddFunction.apply, ht.mul, ht.nn.MulAdd("derived"))]
)
def test_inductor_with_strided_inputs(function, real_device):
    a, b, c = torch.randn(6, 4).t(), torch.randn(4, 12)[:, ::2], torch.randn(6)
    operands = [x.to(real_device) for x in (a, b, c)]
    assert_close(
        gradients(torch.compile(function, fullgraph=True), operands), gradients(EAGER, operands)
    )


def test_a_size_that_depends_on_data():
    def doubled_rows(x):
        rows = x[x[:, 0] > 0]
        return ht.add(rows, rows)

    x = torch.randn(9, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(doubled_rows, backend="aot_eager", fullgraph=True)
        assert_close(compiled(x), 2 * x[x[:, 0] > 0])


def test_out(real_device):
    def write(a, b, first, second):
        ht.muladd(a, b, 2.0, out=first)
        ops.add_out(first, b, second)
        ht.add(a, second, out=a)

    a, b, first, second = (torch.randn(5, device=real_device) for _ in range(4))
    expected = (a + a * b + 2 + b, a * b + 2, a * b + 2 + b)
    torch.compile(write, fullgraph=True)(a, b, first, second)
    assert_close((a, first, second), expected)


def dual_tangent(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("muladd", [ht.muladd, ops.muladd.Tensor, ht.MulAddFunction.apply])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        torch.func.vmap,
        torch.func.hessian,
        dual_tangent,
    ],
    ids=["grad", "jvp", "vmap", "hessian", "dual"],
)
def test_around_torch_func(transform, muladd, backend):
    x = torch.randn(3)
    compiled = torch.compile(
        transform(lambda x: muladd(x, x.sin(), x)), backend=backend, fullgraph=True
    )
    assert_close(compiled(x), transform(lambda x: x * x.sin() + x)(x))


def test_a_subclass_keeps_its_backward():
    class Doubled(ht.AddFunction):
        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient, None

    x = torch.randn(3, requires_grad=True)
    torch.compile(lambda x: Doubled.apply(x, 1.0), backend="aot_eager", fullgraph=True)(
        x
    ).sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))


class Model(torch.nn.Module):
    def forward(self, a, b, c):
        return OURS(a, b, c)


@pytest.mark.parametrize("strict", [False, True])
def test_export_loads_in_a_new_process(strict, tmp_path):
    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(
        Model(), tuple(torch.randn(3, 4, 5).clone()), dynamic_shapes=[rows] * 3, strict=strict
    )
    assert "halide_torch.muladd" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    operands = list(torch.randn(3, 9, 5))
    torch.save((operands, EAGER(*operands)), tmp_path / "case.pt")
    script = """
        import sys, torch, halide_torch
        operands, expected = torch.load(sys.argv[1] + "/case.pt")
        model = torch.export.load(sys.argv[1] + "/model.pt2").module()
        torch.testing.assert_close(model(*operands), expected)
    """
    run(script, tmp_path)


def test_aot_inductor(tmp_path):
    operands = tuple(torch.randn(4, 5) for _ in range(3))
    program = torch.export.export(Model(), operands)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2")
    )
    assert_close(torch._inductor.aoti_load_package(path)(*operands), EAGER(*operands))
