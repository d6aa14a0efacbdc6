"""What an operator from a generator can do, one from a function can do too."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

pytestmark = pytest.mark.compiler


@ht.operator("h[..., D], gain[D], bias[D]? -> out[..., D]")
def norm(h, gain, bias=None, eps: float = 1e-6, *, centred=False):
    """RMS norm, or layer norm."""
    (D,) = h.shape
    mean = lang.sum(h) / D if centred else 0
    scale = torch.rsqrt(lang.sum((h[d] - mean) ** 2 for d in lang.range(D)) / D + eps)
    return lambda d: (h[d] - mean) * scale * gain[d] + (0 if bias is None else bias[d])


def expected(h, gain):
    return F.rms_norm(h, gain.shape, gain, 1e-6)


def test_optional_tensors_defaults_and_constants():
    h, gain, bias = torch.randn(2, 3, 5), torch.randn(5), torch.randn(5)
    assert_close(norm(h, gain), expected(h, gain))
    assert_close(norm(h, gain, bias, eps=0.5, centred=True), F.layer_norm(h, [5], gain, bias, 0.5))
    assert norm.__doc__ == "RMS norm, or layer norm."


def test_half_types_are_computed_in_float32():
    h, gain = torch.randn(3, 5).bfloat16(), torch.randn(5).bfloat16()
    for function in (norm, norm.eager):
        assert_close(function(h, gain), expected(h.float(), gain.float()).bfloat16())


def test_vmap_compile_and_export():
    class Model(torch.nn.Module):
        def forward(self, h, gain):
            return norm(h, gain)

    h, gain = torch.randn(3, 5), torch.randn(5)
    assert_close(torch.vmap(norm, (0, None))(h, gain), expected(h, gain))
    torch.export.save(torch.export.export(Model(), (h, gain)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(h, gain), expected(h, gain))


@pytest.mark.parametrize("first_call", ["compile", "export"])
def test_the_first_call_may_be_under_a_tracer(first_call):
    @ht.operator("a[N] -> out[N]")
    def floored(a):
        return lambda i: torch.maximum(a[i], torch.tensor(0.5)) * i

    class Model(torch.nn.Module):
        def forward(self, a):
            return floored(a)

    a = torch.randn(4)
    if first_call == "compile":
        model = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    else:
        model = torch.export.export(Model(), (a,)).module()
    assert_close(model(a), a.clamp(0.5) * torch.arange(4))


def test_check_compares_with_eager_and_explain_names_the_stages(capsys):
    ht.check(norm, torch.randn(3, 5), torch.randn(5))
    assert "reference  ok" in capsys.readouterr().out
    assert "lang.sum" in ht.explain(norm, torch.randn(3, 5), torch.randn(5))


def test_eager_shows_tensors():
    seen = []

    @ht.operator("a[N] -> out[N]")
    def doubled(a):
        return lambda i: seen.append(a[i] * 2) or seen[-1]

    doubled.eager(torch.arange(3.0))
    assert seen[-1].flatten().tolist() == [0, 2, 4]


def test_random_numbers_differ_everywhere_and_follow_the_seed(device):
    @ht.operator("a[..., N] -> out[..., N], other[..., N], sums[..., N]")
    def noisy(a):
        noise = lang.array(a.shape, lambda i: lang.rand())

        def step(total, t):
            new = total + lang.rand()
            return new, new - total

        return lambda i: a[i] * noise[i], lambda i: lang.rand(), lang.scan(step, 0.0, a.shape[0])[1]

    a = torch.ones(4, 250, device=device, requires_grad=True)
    torch.manual_seed(1)
    results = noisy(a)
    numbers = torch.stack(results).detach().cpu()
    assert len(numbers.unique()) > 2900
    assert numbers.min() >= 0 and numbers.max() < 1 + 1e-4 and abs(numbers.mean() - 0.5) < 0.02
    assert_close(torch.autograd.grad(results[0].sum(), a)[0], results[0])
    assert not torch.equal(noisy(a)[0], results[0])
    torch.manual_seed(1)
    assert torch.equal(noisy(a)[0], results[0])


def test_it_needs_no_source_file():
    typed = """if True:
        import torch, halide_torch as ht

        @ht.operator("a[N] -> out[]")
        def total(a):
            return ht.lang.sum(a[i] for i in ht.lang.range(a.shape[0]))

        print(total(torch.ones(7)).item())
    """
    done = subprocess.run([sys.executable, "-"], input=typed, capture_output=True, text=True)
    assert done.stdout == "7.0\n", done.stderr


def test_moving_a_function_keeps_its_op_and_editing_it_does_not():
    def op_of(blank_lines, offset):
        source = f"def shifted(a, b): return lambda i: a[i] + b[i + {offset}]"
        exec("\n" * blank_lines + source, scope := {})
        return ht.operator("a[N], b[M] -> out[N]")(scope["shifted"]).op

    assert op_of(0, 1) is op_of(5, 1)
    assert op_of(0, 1) is not op_of(0, 2)
