"""Derivatives of any order and mode, by every route, against the eager expression."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import halide_torch as ht

from .operations import (
    DTYPES,
    EVERY_ROUTE,
    FUNCTIONS,
    MODULES,
    Operation,
    each,
    eager_muladd,
    gradients,
)


class Subclass(ht.MulAddFunction):
    """Goes through the whole autograd.Function protocol, since it overrides part of it."""

    @staticmethod
    def backward(ctx, gradient):
        return ht.MulAddFunction.backward(ctx, gradient)


ROUTES = EVERY_ROUTE | {"subclass": Operation(Subclass.apply, eager_muladd, 3)}


@each(ROUTES)
def test_gradcheck(operation, device):
    shapes = [(2, 3), (3,), (2, 1)][: operation.arity]
    operands = [torch.randn(s, dtype=torch.float64).to(device).requires_grad_() for s in shapes]
    modes = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert gradcheck(operation.ours, operands, check_forward_ad=True, **modes)
    assert gradgradcheck(operation.ours, operands, check_fwd_over_rev=True, check_batched_grad=True)


@each(FUNCTIONS | MODULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_in_each_dtype(operation, dtype, device):
    operands = operation.operands(5, 37, dtype=dtype, device=device)
    assert_close(gradients(operation.ours, operands)[1:], gradients(operation.eager, operands)[1:])


@each(ROUTES)
def test_gradients_keep_their_inputs_dtypes_and_shapes(operation, device):
    kinds = [((4, 3), torch.float32), ((), torch.float64), ((3,), torch.bfloat16)]
    operands = [torch.randn(shape).to(device, dtype) for shape, dtype in kinds[: operation.arity]]
    expected = gradients(operation.eager, operands)
    assert_close(gradients(operation.ours, operands), expected, rtol=1e-5, atol=1e-5)


def composed(function, arity):
    """Nonlinear, with the variable in every operand."""
    return lambda x: function(*[x.sin(), x * x, x.cos()][:arity]).tanh()


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).sum()),
    "vjp": lambda f: lambda x: (lambda y, pull: pull(y.cos())[0])(*func.vjp(f, x)),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f: lambda x: func.vmap(f, 1)(torch.stack([x, 2 * x], 1)),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "functionalize": func.functionalize,
}


@each(
    {
        name: ROUTES[name]
        for name in (
            "add",
            "ops.mul",
            "muladd",
            "ops.muladd",
            "MulAdd_manual",
            "Add_derived",
            "MulAddFunction",
            "subclass",
        )
    }
)
@pytest.mark.parametrize("outer", TRANSFORMS)
def test_nested_transforms(operation, outer, device):
    x = torch.randn(2, dtype=torch.float64).to(device)
    for inner in TRANSFORMS:
        if inner == outer == "functionalize":
            continue  # Torch fails at this with its own operators too.
        if operation is ROUTES["subclass"] and "functionalize" in (inner, outer):
            continue  # Torch has no such rule for any autograd.Function.
        ours, eager = (
            TRANSFORMS[outer](TRANSFORMS[inner](composed(function, operation.arity)))
            for function in (operation.ours, operation.eager)
        )
        assert_close(ours(x), eager(x), msg=lambda text, inner=inner: f"{inner}: {text}")


@each(ROUTES)
def test_dual_tensors(operation, device):
    operands = operation.operands(2, 3, device=device)
    for index in range(operation.arity):
        with forward_ad.dual_level():
            tangent = torch.randn(3, dtype=torch.float64).to(device)
            duals = [*operands]
            duals[index] = forward_ad.make_dual(operands[index][0].clone(), tangent)
            ours, eager = (
                forward_ad.unpack_dual(f(*duals)) for f in (operation.ours, operation.eager)
            )
            assert_close(tuple(ours), tuple(eager))


def test_the_outputs_tangent_is_its_own():
    x, tangent = torch.randn(2, 3)
    before = tangent.clone()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone(), tangent.clone())
        ht.add(dual, x).mul_(2)
        assert_close(forward_ad.unpack_dual(dual).tangent, before)


@each(FUNCTIONS)
def test_vmap_is_one_call(operation, device):
    for shapes in ([(3, 4), (4,), ()], [(), (2, 4), (4,)], [(), (), ()]):
        for dims in itertools.product([None, 0, -1], repeat=operation.arity):
            if dims == (None,) * operation.arity:
                continue
            items = [torch.randn(5, *shape).to(device) for shape in shapes[: operation.arity]]
            operands = [
                x[0] if d is None else x.movedim(0, d) for x, d in zip(items, dims, strict=True)
            ]
            assert_close(
                func.vmap(operation.ours, dims)(*operands),
                func.vmap(operation.eager, dims)(*operands),
            )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        func.vmap(operation.ours)(*operation.operands(100, 3, device=device))
    assert 0 < sum("halide_torch" in event.name for event in profile.events()) < 10


def test_vmap_promotes_as_each_item_would():
    scales, x = torch.randn(4, dtype=torch.float64), torch.randn(3)
    assert_close(func.vmap(ht.mul, (0, None))(scales, x), torch.stack([s * x for s in scales]))


@pytest.mark.parametrize("transform", [func.functionalize, func.vmap])
def test_out_under_transforms(transform, device):
    def twice(a, b):
        first, second = torch.empty_like(a), torch.empty_like(a)
        ht.add(a, b, out=first)
        torch.ops.halide_torch.add_out(first, b, second)
        return second

    a, b = torch.randn(2, 4, 3).to(device)
    assert_close(transform(twice)(a, b), a + b + b)


def saved_by(function, *operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*operands)
    return [
        index
        for index, x in enumerate(operands)
        if any(t.data_ptr() == x.data_ptr() for t in saved)
    ]


@pytest.mark.parametrize("gradient", [None, "manual", "derived"])
def test_only_what_is_needed_is_saved(gradient):
    a, b, c = (torch.randn(3) for _ in range(3))
    muladd = ht.nn.MulAdd(gradient)
    assert saved_by(ht.nn.Add(gradient), a.clone().requires_grad_(), b) == []
    assert saved_by(muladd, a.clone().requires_grad_(), b, c) == [1]
    assert saved_by(muladd, a, b.clone().requires_grad_(), c) == [0]
    assert saved_by(muladd, a, b, c.clone().requires_grad_()) == []


def test_only_the_gradients_asked_for_are_computed():
    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    result = ht.muladd(a, b, b)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(result, a, b)
    names = [event.name for event in profile.events()]
    assert names.count("halide_torch::mul") == 1
    assert "aten::mul" not in names


def test_add_passes_its_gradient_through(device):
    a, b = (torch.randn(3).to(device).requires_grad_() for _ in range(2))
    upstream = torch.randn(3).to(device)
    for gradient in torch.autograd.grad(ht.add(a, b), (a, b), upstream):
        assert gradient.data_ptr() == upstream.data_ptr()


MULADDS = pytest.mark.parametrize("muladd", [ht.muladd, ht.MulAddFunction.apply, Subclass.apply])


@MULADDS
def test_numbers_get_no_gradient(muladd):
    x = torch.randn(3, requires_grad=True)
    muladd(x, 3, 0.5).sum().backward()
    assert_close(x.grad, torch.full((3,), 3.0))


@MULADDS
@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: b.add_(1),
        lambda b: ht.add(b, b, out=b),
        lambda b: b.resize_(7),
        lambda b: b.untyped_storage().resize_(0),
    ],
    ids=["in place", "out=", "resized", "freed"],
)
def test_a_spoiled_saved_tensor_raises(muladd, spoil):
    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    result = muladd(a, b, 1.0)
    spoil(b)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|resized or freed"):
        result.sum().backward()


@MULADDS
def test_saved_tensors_are_freed_without_the_collector(muladd):
    muladd(torch.randn(3, requires_grad=True), torch.randn(3), 1.0)
    gc.disable()
    try:
        b = torch.randn(3)
        result = muladd(torch.randn(3, requires_grad=True), b, 1.0)
        storage = weakref.ref(b.untyped_storage())
        del b
        assert storage() is not None
        del result
        assert storage() is None
    finally:
        gc.enable()


def test_an_exception_in_backward_reaches_the_caller():
    class Failing(ht.AddFunction):
        @staticmethod
        def backward(ctx, gradient):
            raise KeyError("from backward")

    with pytest.raises(KeyError, match="from backward"):
        Failing.apply(torch.randn(3, requires_grad=True), 1).sum().backward()


@MULADDS
def test_backward_from_several_threads(muladd, device):
    cases = [list(torch.randn(3, 500).to(device)) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda operands: gradients(muladd, operands), cases))
    assert_close(results, [gradients(eager_muladd, operands) for operands in cases])
