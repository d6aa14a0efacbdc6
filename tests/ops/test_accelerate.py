"""transformers' models compute the same after ht.accelerate."""

import copy
import functools
import io
import types

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ..processes import run

pytestmark = pytest.mark.compiler
transformers = pytest.importorskip("transformers", reason="needs the `test` extra")
cases = pytest.importorskip("benchmarks.model_cases")

CONVOLUTIONS = {"causal_conv1d_fn", "causal_conv1d_update"}
REPLACED = {
    "Mamba": {*CONVOLUTIONS, "mamba_selective_scan", "mamba_selective_state_update"},
    "Mamba-2": {*CONVOLUTIONS, "mamba2_chunk_scan", "mamba2_selective_state_update"},
    "Qwen3-Next": {*CONVOLUTIONS, "torch_chunk_gated_delta_rule"},
    "LFM2": CONVOLUTIONS,
    "Kimi Linear": {*CONVOLUTIONS, "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"},
    "RT-DETR": {"MultiScaleDeformableAttention"},
}


def both(name):
    theirs = cases.MODELS[name](32 if name == "RT-DETR" else 16)
    with torch.no_grad():  # As it starts, a layer adds too little for a fault in it to show.
        for parameter in (p for p in theirs.parameters() if p.dim() > 1 and name != "RT-DETR"):
            parameter.normal_(std=0.3)
    ours = copy.deepcopy(theirs)
    assert REPLACED[name] <= set(ht.accelerate(ours))
    return ours, theirs


def assert_same_step(ours, theirs, batch):
    (loss, gradient), (expected, exact) = (cases.training_step(m, batch) for m in (ours, theirs))
    assert_close(loss, expected)
    assert (gradient - exact).norm() < 1e-4 * exact.norm()


def our_ops(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events() if event.name.startswith("halide_torch::")}


@pytest.mark.parametrize("name", REPLACED)
def test_the_same_loss_gradients_and_generated_logits(name):
    (ours, theirs), batch = both(name), cases.batch_for(name, 64 if name == "RT-DETR" else 7)
    assert_same_step(ours, theirs, batch)
    assert our_ops(lambda: ours(**batch)) and not our_ops(lambda: theirs(**batch))
    if "input_ids" in batch:
        logits = (cases.generated_logits(m, batch["input_ids"], 4) for m in (ours, theirs))
        assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_it_is_copied_pickled_and_saved(tmp_path):
    (ours, theirs), text = both("LFM2"), cases.batch_for("LFM2", 7)["input_ids"]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.save(ours, file := io.BytesIO())
    for model in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert our_ops(functools.partial(model, text))
        assert_close(model(text).logits, ours(text).logits)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(text).logits, theirs(text).logits)
    assert ht.accelerate(ours) == ht.accelerate(loaded)


def test_with_checkpointing_and_torch_compile():
    (ours, theirs), batch = both("Mamba-2"), cases.batch_for("Mamba-2", 7)
    torch.compiler.reset()
    mixer = torch.compile(ours.backbone.layers[0].mixer, backend="aot_eager", fullgraph=True)
    hidden = torch.randn(2, 7, 16)
    assert_close(mixer(hidden), theirs.backbone.layers[0].mixer(hidden), rtol=1e-4, atol=1e-4)
    assert our_ops(lambda: mixer(hidden))
    ours.gradient_checkpointing_enable()
    assert_same_step(ours, theirs, batch)


def test_packed_sequences_stay_apart():
    (ours, theirs), text = both("Mamba-2"), cases.batch_for("Mamba-2", 7)["input_ids"]
    numbers = torch.arange(2, dtype=torch.int32).repeat_interleave(7)[None]
    packed = ours(text.view(1, -1), seq_idx=numbers, use_cache=False).logits
    assert_close(packed.view(2, 7, -1), theirs(text).logits, rtol=1e-4, atol=1e-4)
    mixer = both("Mamba")[0].backbone.layers[0].mixer
    with pytest.raises(ValueError, match="seq_idx"):
        mixer(torch.randn(1, 14, 16), seq_idx=numbers)


def test_a_hook_that_holds_forward():
    model = cases.MODELS["LFM2"](16)
    conv = model.model.layers[0].conv
    conv._old_forward = conv.forward
    conv.forward = types.MethodType(lambda self, *a, **k: self._old_forward(*a, **k), conv)
    ht.accelerate(model)
    assert our_ops(lambda: model(cases.batch_for("LFM2", 7)["input_ids"]))


def test_it_says_so_when_it_replaces_nothing():
    with pytest.warns(UserWarning, match="nothing was replaced"):
        assert ht.accelerate(torch.nn.Linear(2, 2)) == []
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ht.accelerate("gpt2")


def test_other_hooks_are_refused_and_transformers_is_optional():
    script = """
        import sys, torch, halide_torch as ht
        assert "transformers" not in sys.modules
        from benchmarks.model_cases import lfm2
        from transformers.integrations import hub_kernels
        from transformers.models.lfm2 import modeling_lfm2

        def causal_conv1d_fn(x, taps):
            pass

        def refusal(model):
            classes = [type(module) for module in model.modules()]
            try:
                ht.accelerate(model)
            except RuntimeError as error:
                print(error)
            assert classes == [type(module) for module in model.modules()]

        causal_conv1d_fn.__module__ = modeling_lfm2.__name__
        modeling_lfm2.causal_conv1d_fn = causal_conv1d_fn
        refusal(lfm2(16))
        del hub_kernels.use_kernel_func_from_hub_with_fallback
        refusal(lfm2(16))
    """
    changed, missing = run(script).splitlines()
    assert "causal_conv1d_fn takes ['x', 'taps']" in changed and "pip install" in missing
