"""Scalars that change under torch.compile, AOTInductor, and a transformer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import halide_torch as ht
from benchmarks import imaging_references

from ..compiler.formulas import hl, operator
from .operators import (
    assert_same,
    box,
    box_reference,
    leaves,
    rms_norm,
    rms_norm_reference,
    stretch,
    x,
)

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@operator("a[N] -> out[N]", scalars={"step": hl.InputScalar(hl.Int(32))})
def stepped(g):
    g.out[x] = g.a[x] * g.step


def ssim_of(function):
    return lambda a, s: function(a.view(1, 1, 2, 2), a.view(1, 1, 2, 2).sin(), data_range=s)


FLOATS, INTS = [0.5 + step for step in range(11)], list(range(2, 13))
CHANGING = {
    "operand": (lambda a, s: ht.mul(a * s, s + 1.0), lambda a, s: a * s * (s + 1), FLOATS),
    "muladd": (lambda a, s: ht.muladd(a * s, a, s), lambda a, s: a * s * a + s, FLOATS),
    "imaging": (ssim_of(ht.imaging.ssim_map), ssim_of(imaging_references.ssim_map), FLOATS),
    "float": (
        lambda a, s: rms_norm(a * s, a, eps=s),
        lambda a, s: rms_norm_reference(a * s, a, eps=s),
        FLOATS,
    ),
    "int": (stepped, torch.mul, INTS),
    "int operand": (ht.add, torch.add, INTS),
    "size": (lambda a, k: stretch(a[None], k), lambda a, k: a[None].repeat_interleave(k, 1), INTS),
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("case", CHANGING)
def test_a_scalar_that_changes_on_every_step(case, backend):
    ours, reference, values = CHANGING[case]

    def function(a, s):
        return ours(a, s)

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for value in values:
        assert_same(compiled, reference, *leaves("cpu", 4), value)
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function)) <= 2


def test_each_generator_param_compiles_its_own_graph():
    compiled = torch.compile(box, backend="aot_eager", fullgraph=True)
    for radius in (1, 2, 3):
        assert_same(compiled, box_reference, *leaves("cpu", (2, 9)), radius=radius)


class EveryKind(nn.Module):
    def forward(self, image, gain):
        image = rms_norm(rms_norm(image, gain), gain, gain, 0.5)
        similarity = ht.imaging.ssim_map(image, ht.mul(image, 0.5))
        return stretch(box(similarity, radius=2).flatten(0, 2), 2)


def test_aot_inductor(tmp_path):
    arguments = torch.rand(1, 2, 6, 7), torch.rand(7)
    program = torch.export.export(EveryKind(), arguments)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert_close(torch._inductor.aoti_load_package(path)(*arguments), EveryKind()(*arguments))


class OurNorm(nn.RMSNorm):
    def forward(self, h):
        return rms_norm(h, self.weight, eps=self.eps)


class Transformer(nn.Module):
    def __init__(self, norm, width=16, tokens=11):
        super().__init__()
        self.embed, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.norms = nn.ModuleList(norm(width, eps=1e-5) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, tokens):
        h = self.embed(tokens)
        q, k, v = self.qkv(self.norms[0](h)).chunk(3, -1)
        h = h + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(self.norms[2](h + self.mlp(self.norms[1](h))))


def losses(model, autocast):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    text = (torch.arange(4)[:, None] + torch.arange(9) * 3) % 11
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("mode", ["eager", "compiled", "autocast"])
def test_one_rms_norm_replaces_torchs_in_a_transformer(mode):
    theirs, ours = Transformer(nn.RMSNorm), Transformer(OurNorm)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ours = torch.compile(ours, fullgraph=True) if mode == "compiled" else ours
    expected = losses(theirs, mode == "autocast")
    assert expected[-1] < expected[0] / 10
    tolerance = 2e-2 if mode == "autocast" else 1e-4
    assert_close(losses(ours, mode == "autocast"), expected, rtol=tolerance, atol=0)
