"""The torch paths of the libraries that `ht.ops` stands in for, behind our arguments.

They need the `originals` extra.
"""

import kornia
import torch
from diffusers.models.upsampling import upfirdn2d_native
from mambapy.pscan import pscan
from torch import Tensor
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.rt_detr.modeling_rt_detr import MultiScaleDeformableAttention

bilateral_blur = kornia.filters.bilateral_blur
upfirdn2d = upfirdn2d_native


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
