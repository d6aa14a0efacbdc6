"""Operators from @ht.operator get what the built-in ones have."""

import copy
import functools
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import halide_torch as ht

from . import zoo
from .modes import deterministic
from .processes import run
from .zoo import as_leaves, each_case, hl, over, results, unary, x, y

pytestmark = pytest.mark.compiler


@each_case()
def test_values_and_gradients_at_every_size(case, device):
    for size in [(1, 1), (2, 3), (5, 1), (7, 37), (33, 130)]:
        arguments = case.make(*size, dtype=torch.float32, device=device)
        assert_close(
            results(case.op, arguments), results(case.reference, arguments), atol=5e-4, rtol=1e-4
        )


@each_case()
@pytest.mark.hardware
def test_values_and_gradients_with_many_threads_in_flight(case):
    arguments = case.make(601, 1033, device="cuda")
    assert_close(results(case.op, arguments), results(case.reference, arguments))


@each_case()
def test_any_layout(case, device):
    def rearranged(a):
        return torch.stack([a, a], -1).transpose(0, -2).contiguous().transpose(0, -2)[..., 1]

    arguments = case.make(dtype=torch.float32, device=device)
    strided = [rearranged(a) if torch.is_tensor(a) else a for a in arguments]
    assert_close(results(case.op, strided), results(case.op, arguments))


@each_case()
def test_gradcheck_in_both_modes_and_second_order(case):
    arguments = as_leaves(case.make())
    modes = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(case.op, arguments, fast_mode=True, **modes)
    assert torch.autograd.gradgradcheck(case.op, arguments, fast_mode=True)


@each_case("stencil", "reduction", "gather", "scatter", "several outputs", "pointwise")
@pytest.mark.cuda
def test_gradcheck_on_cuda(case):
    arguments = as_leaves(case.make(device="cuda"))
    assert torch.autograd.gradcheck(case.op, arguments, fast_mode=True, nondet_tol=1e-9)


@each_case()
def test_vmap(case, device):
    first, *rest = case.make(dtype=torch.float32, device=device)
    batch = torch.stack([first, first.flip(-1), 2 * first], 1)
    batched = [torch.func.vmap(lambda a, f=f: f(a, *rest), 1) for f in (case.op, case.reference)]
    assert_close(*(results(f, [batch]) for f in batched), atol=1e-4, rtol=1e-4)


@each_case("stencil", "gather", "several outputs", "shape arithmetic", "pointwise")
def test_opcheck_and_compile(case, device):
    torch.compiler.reset()
    arguments = case.make(dtype=torch.float32, device=device)
    torch.library.opcheck(case.op.op, tuple(as_leaves(arguments)))
    for function in (case.op, case.op.function.apply):
        compiled = torch.compile(lambda *a, f=function: f(*a), backend="aot_eager", fullgraph=True)
        assert_close(results(compiled, arguments), results(case.op, arguments))


def test_inductor_with_dynamic_shapes():
    compiled = torch.compile(
        lambda a: zoo.sharpen(a.sin(), amount=0.5).cos(), fullgraph=True, dynamic=True
    )
    for image in (torch.randn(2, 3, 4), torch.randn(3, 5, 7)):
        assert_close(
            results(compiled, [image]),
            results(lambda a: zoo.sharpen_reference(a.sin(), 0.5).cos(), [image]),
        )


class Mixed(torch.nn.Module):
    """A general, a pointwise and an imaging operator."""

    def forward(self, image):
        gated, _ = zoo.gated(zoo.sharpen(image, 0.5), image, 2.0)
        return ht.imaging.ssim_map(gated[None], image[None])


@pytest.mark.parametrize("strict", [False, True])
def test_export_loads_in_a_new_process(strict, tmp_path):
    rows = {"image": {1: torch.export.Dim("rows", min=2)}}
    program = torch.export.export(
        Mixed(), (torch.rand(2, 4, 5),), dynamic_shapes=rows, strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    script = """
        import sys, torch
        from tests.test_operator import Mixed
        image = torch.rand(2, 9, 5)
        torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(image), Mixed()(image))
    """
    run(script, tmp_path / "model.pt2")


def test_the_name_that_exported_programs_hold_never_changes():
    script = """
        import torch
        from tests.zoo import sharpen
        image = torch.rand(2, 5, 6)
        assert torch.equal(torch.ops.halide_torch_bc8517d0.sharpen(image, 0.5), sharpen(image, 0.5))
        print(sharpen.op)
    """
    assert run(script).split()[-1] == "halide_torch_formula_001fc93ad6b2bd9c.sharpen.default"


def test_training_tools(device):
    model, image = Mixed(), torch.rand(2, 4, 5).to(device)
    expected = results(model, [image])
    checkpointed = functools.partial(checkpoint, model, use_reentrant=False)
    assert_close(results(checkpointed, [image]), expected)
    for context in (
        torch.autograd.graph.save_on_cpu(),
        torch.autocast(device, torch.bfloat16),
    ):
        with context:
            assert_close(results(model, [image]), expected)
    with torch.autograd.set_detect_anomaly(True):
        assert_close(results(model, [image]), expected)
    with torch.inference_mode():
        assert_close(model(image), expected[0])


def test_the_profiler_shows_forward_and_backward():
    with torch.profiler.profile() as profile:
        results(Mixed(), [torch.rand(2, 4, 5)])
    names = {event.name.partition("::")[2] for event in profile.events()}
    assert {
        f"{op}{part}" for op in ("sharpen", "gated", "ssim_map") for part in ("", "_derivative")
    } <= names


def test_hessian():
    a, b = torch.randn(2, 2, 3, dtype=torch.float64)
    hessian = torch.func.hessian(zoo.squared_error)(a, b)
    assert_close(hessian.reshape(6, 6), 2 * torch.eye(6, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_accumulate_in_float32(dtype, device):
    ones = torch.ones(64, 64, dtype=dtype, device=device)
    assert_close(zoo.squared_error(ones, 0 * ones), ones.new_tensor(4096))
    case = zoo.CASES["pointwise"]
    value, gate, scale = case.make(dtype=dtype, device=device)
    expected = case.reference(value.float(), gate.float(), scale)
    assert_close(case.op(value, gate, scale), tuple(output.to(dtype) for output in expected))


def test_empty_tensors(device):
    empty = torch.zeros(0, 3, device=device)
    assert zoo.sharpen(empty[None], 0.5).shape == (1, 0, 3)
    assert zoo.squared_error(empty, empty).item() == 0
    assert not zoo.histogram(empty[:, 0], empty[:, 0].int()).any()
    *_, of_points = results(zoo.distances, [empty, torch.ones(2, 3, device=device)])
    assert_close(of_points, torch.zeros(2, 3, device=device))
    with pytest.raises(RuntimeError, match=r"lookup: .*table"):
        zoo.lookup(empty, torch.zeros(2, dtype=torch.int64, device=device))


def test_arguments_by_name():
    image = torch.randn(1, 2, 3)
    assert_close(zoo.sharpen(amount=1, image=image), zoo.sharpen_reference(image, 1))
    assert list(inspect.signature(zoo.sharpen).parameters) == ["image", "amount"]


def test_operators_pickle_by_name():
    assert pickle.loads(pickle.dumps(zoo.sharpen)) is zoo.sharpen is copy.deepcopy(zoo.sharpen)


def test_defining_again_replaces_it():
    def define(factor):
        def scale(a, out):
            out[x] = a[x] * factor

        return unary(scale)

    a = torch.ones(3, requires_grad=True)
    earlier = define(2)(a)
    assert_close(define(3)(a).detach(), torch.full((3,), 3.0))
    assert_close(torch.autograd.grad(earlier.sum(), a)[0], torch.full((3,), 2.0))


def test_operators_from_one_factory_have_names_that_do_not_depend_on_their_order():
    script = """
        import sys, halide as hl, halide_torch as ht

        def define(factor):
            @ht.operator("a[...] -> out[...]")
            @hl.generator(name="scale")
            class scale:
                a = hl.InputBuffer(None, None)
                out = hl.OutputBuffer(None, None)

                def generate(self):
                    self.out[hl._] = self.a[hl._] * factor

            return scale

        print(sorted((factor, str(define(int(factor)).op)) for factor in sys.argv[1:]))
    """
    assert run(script, 2, 3) == run(script, 3, 2)


@pytest.mark.parametrize("part", ["factor", "extent", "limit", "table"])
def test_a_gradient_never_comes_from_an_edited_generator(part):
    settings = dict.fromkeys(["factor", "extent", "limit", "table"], 2)

    def edited(a, out):
        r = hl.RDom([(0, 2 * settings["extent"])])
        r.where(r.x < settings["limit"])
        table = hl.Buffer(np.float32([settings["table"]])).copy()
        out[x] = hl.sum(a[x] * settings["factor"] * table[0 * x] * r.x)

    result = unary(edited)(torch.ones(3, requires_grad=True))
    settings[part] = 3
    with pytest.raises(RuntimeError, match=r"edited.*changed since"):
        result.sum().backward()


def test_the_elements_of_a_tuple_are_updated_together(device):
    def argmax(a, out):
        r, best = over(a), hl.Func()
        best[y] = (a[0, y], 0)
        better = a[r, y] > best[y][0]
        best[y] = (hl.select(better, a[r, y], best[y][0]), hl.select(better, r, best[y][1]))
        out[y] = hl.cast(a.type(), best[y][1])

    def complex_product(a, out):
        r, z = over(a), hl.Func()
        z[y] = (hl.f32(1), hl.f32(0))
        real, imaginary = z[y][0], hl.Expr(z[y][1])
        z[y] = hl.Tuple([real - imaginary * a[r, y], real * a[r, y] + imaginary])
        out[y] = z[y][1]

    a = torch.rand(37, 5)
    for body, expected in ((argmax, a.argmax(1)), (complex_product, (1 + 1j * a).prod(1).imag)):
        assert_close(unary(body, "a[N, C] -> out[N]")(a.to(device)).cpu(), expected.float())


def test_a_costly_func_read_at_places_from_data(device):
    def warp(a, out):
        wave, place = hl.Func(), x + hl.i32(a[x])
        wave[x] = hl.sin(hl.BoundaryConditions.repeat_edge(a)[x])
        out[x] = wave[place] + wave[place + 1]

    a = torch.tensor([2.5, -7.0, 0.5, 9.0])
    expected = a.sin()[[2, 0, 2, 3]] + a.sin()[[3, 0, 3, 3]]
    assert_close(unary(warp)(a.to(device)).cpu(), expected)


@pytest.mark.parametrize("shift", [2**31 - 1, -(2**31)])
def test_an_integer_that_would_overflow_an_index(shift):
    arguments = [torch.randn(2, 3), shift, False]
    assert_close(results(zoo.resample, arguments), results(zoo.resample_reference, arguments))


def test_a_pointwise_mask_of_a_declared_type(device):
    @ht.operator("a[...], keep[...] -> out[...]")
    @hl.generator(name="masked")
    class masked:
        a = hl.InputBuffer(None, None)
        keep = hl.InputBuffer(hl.Bool(), None)
        out = hl.OutputBuffer(None, None)

        def generate(self):
            self.out[hl._] = hl.select(self.keep[hl._], self.a[hl._], 0)

    arguments = [torch.randn(3, 37).to(device), (torch.randn(37) > 0).to(device)]
    assert_close(results(masked, arguments), results(lambda a, keep: a * keep, arguments))


@pytest.mark.cuda
def test_atomics_honour_deterministic_mode():
    arguments = zoo.CASES["scatter"].make(dtype=torch.float32, device="cuda")
    usual = zoo.histogram(*arguments)
    with deterministic():
        torch.testing.assert_close(zoo.histogram(*arguments), usual)


def test_check_passes_a_right_operator(capsys):
    ht.check(zoo.sharpen, torch.randn(2, 8, 9), 0.5, reference=zoo.sharpen_reference)
    table = capsys.readouterr().out
    assert table.count(" ok") == 5, table


@each_case("gather", "several outputs", "pointwise")
def test_check_takes_other_kinds(case, capsys):
    ht.check(case.op, *case.make(dtype=torch.float32))
    assert "skipped: none given" in capsys.readouterr().out


def test_check_raises_on_a_wrong_reference(capsys):
    with pytest.raises(AssertionError, match="sharpen failed odd sizes, reference"):
        ht.check(zoo.sharpen, torch.randn(2, 8, 9), 0.5, reference=lambda image, _: image * 1)
    assert "FAILED" in capsys.readouterr().out


def test_check_catches_a_wrong_schedule_without_a_reference():
    def racing(a, out):
        r = over(a)
        out[x] = hl.cast(a.type(), 0)
        out[x] += a[r]
        out.update().allow_race_conditions().vectorize(r, 2, hl.TailStrategy.GuardWithIf)

    op = unary(racing, schedule="manual", backward=False)
    with pytest.raises(AssertionError, match="racing failed odd sizes"):
        ht.check(op, torch.rand(1) + 1)
