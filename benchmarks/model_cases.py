"""Small transformers models with random weights. Nothing is downloaded."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

_TOKENS = 256


def _language_model(kind: str, width: int, **options: Any) -> Any:
    options |= {"vocab_size": _TOKENS, "hidden_size": width, "num_hidden_layers": 2}
    options |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def _hybrid(width: int, *layers: str) -> dict[str, Any]:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    return heads | {"intermediate_size": 2 * width, "layer_types": list(layers)}


def _experts(width: int) -> dict[str, Any]:
    return {"moe_intermediate_size": width // 2, "num_experts_per_tok": 1}


def mamba(width: int) -> Any:
    return _language_model("mamba", width, use_mambapy=bool(importlib.util.find_spec("mambapy")))


def mamba2(width: int) -> Any:
    size = min(width, 64)
    options = {"head_dim": size, "num_heads": 2 * width // size, "state_size": min(width, 128)}
    return _language_model("mamba2", width, n_groups=1, chunk_size=min(width, 256), **options)


def qwen3_next(width: int) -> Any:
    size = width // 2
    options = _hybrid(width, "linear_attention", "full_attention") | _experts(width)
    options |= {"linear_key_head_dim": size, "linear_value_head_dim": size, "head_dim": size // 2}
    options |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 2}
    return _language_model("qwen3_next", width, shared_expert_intermediate_size=size, **options)


def lfm2(width: int) -> Any:
    return _language_model("lfm2", width, **_hybrid(width, "conv", "full_attention"))


def kimi_linear(width: int) -> Any:
    size = width // 2
    options = _hybrid(width, "linear_attention", "full_attention") | _experts(width)
    options |= {"linear_head_dim": size, "linear_num_heads": 2, "num_local_experts": 2}
    options |= dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], size // 2)
    return _language_model("kimi_linear", width, qk_rope_head_dim=size // 4, **options)


def rt_detr(width: int) -> Any:
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[16, 32, 64],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        d_model=width,
        num_queries=width,
        num_labels=5,
    )
    return transformers.RTDetrForObjectDetection(config)


MODELS: dict[str, Callable[[int], Any]] = {
    "Mamba": mamba,
    "Mamba-2": mamba2,
    "Qwen3-Next": qwen3_next,
    "LFM2": lfm2,
    "Kimi Linear": kimi_linear,
    "RT-DETR": rt_detr,
}


def batch_for(name: str, length: int) -> dict[str, Any]:
    """Two texts of that length, or two images of that side, with their labels."""
    if name == "RT-DETR":
        labels = [{"class_labels": torch.arange(3), "boxes": torch.rand(3, 4) / 2 + 0.2}] * 2
        return {"pixel_values": torch.rand(2, 3, length, length), "labels": labels}
    text = torch.randint(2, _TOKENS, (2, length))
    return {"input_ids": text, "labels": text, "use_cache": False}


def training_step(model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The loss, and all the gradients in a row."""
    torch.manual_seed(0)
    model.train().zero_grad()
    (loss := model(**batch).loss).backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(gradients)


def generated_logits(model: Any, prompt: Tensor, count: int) -> Tensor:
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(model.eval().generate(prompt, max_new_tokens=count, **options).logits)
