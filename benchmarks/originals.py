"""The torch paths of the libraries that `ht.ops` stands in for, behind our arguments.

They need the `originals` extra.
"""

import inspect
from typing import Any

import kornia
import torch
import torchvision
from diffusers.models.upsampling import upfirdn2d_native
from mambapy.pscan import pscan
from torch import Tensor
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import causal_conv1d_fn, mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule
from transformers.models.rt_detr.modeling_rt_detr import MultiScaleDeformableAttention

deform_conv2d = torchvision.ops.deform_conv2d
bilateral_blur = kornia.filters.bilateral_blur
upfirdn2d = upfirdn2d_native
causal_conv1d = inspect.unwrap(causal_conv1d_fn)  # Past the warning that it is slow.
_mamba2, _delta, _kimi = map(
    inspect.unwrap, (mamba2_chunk_scan, torch_chunk_gated_delta_rule, chunk_kimi_delta_attention)
)


def mamba2_scan(*arguments: Any, **named: Any) -> Any:
    names = "chunk_size", "D", "z", "dt_bias", "initial_states"
    named |= dict(zip(names, arguments[5:], strict=False))
    return _mamba2(*arguments[:5], **named | {"chunk_size": named["chunk_size"] or 16})


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **named: Any) -> Any:
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
    return (_kimi if g.dim() == 4 else _delta)(q, k, v, g, beta, **named)[0]


def selective_scan(*arguments: object, **named: object) -> Tensor:
    """With mambapy's parallel scan, which is its fastest path."""
    out: Tensor = mamba_selective_scan(*arguments, **named, use_mambapy=True)
    return out


def linear_recurrence(a: Tensor, b: Tensor, *, dim: int) -> Tensor:
    assert (a.dim(), dim) == (3, 1)
    h: Tensor = pscan(a[..., None], b[..., None])
    return h[..., 0]


_listed = torch.compiler.disable(lambda shapes: shapes.tolist())


def ms_deform_attn(value: Tensor, shapes: Tensor, starts: Tensor, *samples: Tensor) -> Tensor:
    out: Tensor = MultiScaleDeformableAttention()(
        value, shapes, _listed(shapes), starts, *samples, 64
    )
    return out
