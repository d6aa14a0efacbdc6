"""ht.explain."""

import pytest
import torch

import halide_torch as ht

from ... import zoo
from ...zoo import each_case, hl, unary, x

pytestmark = pytest.mark.compiler


@each_case()
def test_both_passes_of_every_kind(case, device):
    text = ht.explain(case.op, *case.make(device=device))
    assert f"{case.op.__name__} (forward, float64" in text
    assert f"{case.op.__name__} (backward, float64" in text


def test_stages_tiles_and_memory():
    text = ht.explain(zoo.correlate, torch.empty(1024, 512), torch.empty(3, 3))
    forward = text.partition("correlate (backward")[0]
    assert "out [1024, 512], with a sum: a result, 2 MiB; in parallel tiles of" in forward
    assert "image, padded [1026, 514]: computed for each tile of out" in forward
    assert "image's gradient [1024, 512]" in text


def test_only_the_gradients_that_are_wanted():
    text = ht.explain(zoo.correlate, torch.empty(8, 8), torch.empty(3, 3, requires_grad=True))
    assert "taps's gradient [3, 3]" in text
    assert "image's gradient" not in text


def test_a_hand_schedule_and_a_refusal():
    def doubled_bits(a, out):
        out[x] = hl.reinterpret(hl.Float(32), hl.reinterpret(hl.Int(32), a[x]) * 2)

    text = ht.explain(unary(doubled_bits, schedule="manual"), torch.empty(4))
    assert "As the generator schedules it" in text
    assert "no gradient can be derived" in text


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected an operator"):
        ht.explain(torch.add)
    with pytest.raises(RuntimeError, match=r"'logits' of shape \[N, C\]"):
        ht.explain(zoo.softmax, torch.empty(4))
