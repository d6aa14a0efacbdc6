"""A call with the layouts of an earlier one takes a shortcut, which must skip no check."""

import concurrent.futures

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht
from benchmarks import imaging_references as references
from halide_torch._runtime.execute import call, execution


def conv_inputs(device, width=6):
    return [torch.rand(2, channels, 6, width, device=device) for channels in (3, 9)]


def with_gradients(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, out.detach())]


def check_conv(inputs):
    expected = with_gradients(references.pixel_conv, [tensor.cpu().float() for tensor in inputs])
    results = with_gradients(ht.imaging.pixel_conv, inputs)
    assert {result.dtype for result in results} == {inputs[0].dtype}
    precision = max(8 * torch.finfo(inputs[0].dtype).eps, 1e-5)
    assert_close([result.cpu().float() for result in results], expected, rtol=precision, atol=0)


def test_the_second_call_is_not_validated_again(device, monkeypatch):
    check_conv(conv_inputs(device))
    monkeypatch.delattr(call, "describe_results")
    check_conv(conv_inputs(device))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.mT,
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t[:1].expand_as(t),
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t),
        torch.Tensor.double,
        torch.Tensor.half,
    ],
    ids=["transposed", "channels_last", "expanded", "misaligned", "float64", "float16"],
)
def test_the_same_shapes_in_another_form(device, change):
    for _ in range(2):
        check_conv(conv_inputs(device))
        check_conv([change(tensor) for tensor in conv_inputs(device)])


def test_a_freed_storage_is_still_refused(device):
    image, weights = conv_inputs(device)
    ht.imaging.pixel_conv(image, weights)
    weights.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage for 'weights', but it has 8"):
        ht.imaging.pixel_conv(image, weights)


def test_scalars_are_not_remembered(device):
    a, b = torch.rand(2, 1, 1, 6, 6, dtype=torch.float64)
    for data_range in (1.0, 4.0):
        result = ht.imaging.ssim_map(a.to(device), b.to(device), data_range=data_range)
        assert_close(result.cpu(), references.ssim_map(a, b, data_range=data_range))


def with_few_plans(name, monkeypatch):
    monkeypatch.setattr(execution, "_MOST_PLANS", 64)
    executor = ht._runtime.arithmetic.OPERATORS[name].executor
    return execution.Executor(executor.spec, executor.source)


def test_ever_new_shapes_do_not_pile_up(monkeypatch):
    executor = with_few_plans("pixel_conv", monkeypatch)
    for width in range(1, 2 * execution._MOST_PLANS):
        executor.run(conv_inputs("cpu", width), ())
    assert len(executor.plans(())) == execution._MOST_PLANS


def test_threads_share_plans_while_others_are_dropped(monkeypatch):
    executor = with_few_plans("mul", monkeypatch)

    def work(first):
        for width in range(first, first + 8 * execution._MOST_PLANS, 3):
            a = torch.full((width,), float(first))
            for _ in range(2):
                assert torch.equal(executor.run([a, a], ())[0], a * a)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 2000, 2001]))


def test_three_hundred_shapes_in_turn_keep_their_plans(monkeypatch):
    rows = [torch.ones(size) for size in range(1, 301)]
    for _ in range(2):
        assert [ht.add(row, row).sum() for row in rows] == [2 * len(row) for row in rows]
        monkeypatch.delattr(call, "describe_results", raising=False)


def test_a_call_with_out_has_a_plan_that_skips_no_check(device, monkeypatch):
    memory = torch.ones(24, device=device)
    a, b, out = memory.view(3, 8)
    ht.add(a, b, out=out)
    with monkeypatch.context() as planned:
        planned.delattr(call, "describe_results")
        version = out._version
        assert ht.add(a, b, out=out) is out and ht.add(out, b, out=out) is out
        assert (out.tolist(), out._version) == ([3] * 8, version + 2)
    with pytest.raises(RuntimeError, match="partly overlap"):
        ht.add(a, b, out=memory[4:12])
    with pytest.raises(RuntimeError, match="requires grad"):
        ht.add(a, b, out=torch.ones(8, device=device, requires_grad=True))
    with torch.inference_mode():
        frozen = torch.ones(8, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        ht.add(a, b, out=frozen)


@pytest.mark.parametrize("shape", [(100_001,), (517, 509), (3, 40_001), (300, 5, 31), (2, 3, 7001)])
def test_threads_share_out_every_element_once(shape):
    a = torch.randn(*shape[:-1], shape[-1] + 1)[..., 1:]
    b = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    expected = a + b
    assert torch.equal(ht.add(a, b, out=a), expected)
