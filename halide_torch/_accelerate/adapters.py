"""transformers' functions, by their names there and with their parameters, in terms of ht.ops.

Models hand every keyword of their own `forward` down to these, so unknown ones are passed over.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ops._causal_conv1d import dilated_causal_conv1d
from ..ops._gated_delta_rule import packed_delta_rule

Optional = Tensor | None


def _convolved(x: Tensor, *tensors: Any, activation: str | None, dilation: int = 1) -> Tensor:
    weight, bias, seq_idx, before = tensors
    if activation in (None, "silu", "swish"):
        return dilated_causal_conv1d(x, weight, bias, seq_idx, before, activation, dilation)
    from transformers.activations import ACT2FN

    out: Tensor = ACT2FN[activation](_convolved(x, *tensors, activation=None, dilation=dilation))
    return out


def causal_conv1d_fn(
    hidden_states: Tensor, weight: Tensor, bias: Optional = None, activation: str | None = None,
    dilation: int = 1, seq_idx: Optional = None, **_: Any,
) -> Tensor:  # fmt: skip
    return _convolved(
        hidden_states, weight, bias, seq_idx, None, activation=activation, dilation=dilation
    )


def _unpacked_causal_conv1d(*arguments: Any, seq_idx: Optional = None, **named: Any) -> Tensor:
    if seq_idx is not None:
        raise ValueError("this model gives its scan no 'seq_idx', so packed sequences would mix")
    return causal_conv1d_fn(*arguments, **named)


def causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Optional = None,
    activation: str | None = None,
) -> Tensor:  # fmt: skip
    length, whole = conv_state.shape[2], torch.cat([conv_state, hidden_states], 2)
    before = whole[..., length + 1 - weight.shape[1] : length]
    conv_state.copy_(whole[..., whole.shape[2] - length :])
    return _convolved(hidden_states, weight, bias, None, before, activation=activation)


def mamba_selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Optional = None,
    z: Optional = None, delta_bias: Optional = None, delta_softplus: bool = False,
    return_last_state: bool = False, use_mambapy: bool = False, use_associative_scan: bool = False,
    **_: Any,
) -> Any:  # fmt: skip
    tensors = hidden_states, dt, A, B, C, D, z, delta_bias
    return ops.selective_scan(*tensors, delta_softplus, return_last_state)


def mamba_selective_state_update(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Optional = None, dt_bias: Optional = None, dt_softplus: bool = False, z: Optional = None,
    **_: Any,
) -> Tensor:  # fmt: skip
    x, dt, B, C = (tensor[..., None] for tensor in (hidden_states, dt, B, C))
    z = None if z is None else z[..., None]
    out, last = ops.selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, True, _kept(state))
    state.copy_(last)
    return out[..., 0]  # type: ignore[no-any-return]


def _kept(state: Tensor) -> Tensor:
    """Backward needs it as it was before it is overwritten."""
    return state.clone() if torch.is_grad_enabled() else state


def mamba2_chunk_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
    D: Optional = None, dt_bias: Optional = None, initial_states: Optional = None,
    dt_softplus: bool = False, dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False, z: Optional = None, seq_idx: Optional = None, **_: Any,
) -> Any:  # fmt: skip
    tensors = D, z, dt_bias, initial_states, seq_idx
    options = dt_softplus, dt_limit, return_final_states
    return ops.mamba2_scan(hidden_states, dt, A, B, C, chunk_size, *tensors, *options)


def mamba2_selective_state_update(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Optional = None, dt_bias: Optional = None, dt_softplus: bool = False, z: Optional = None,
    **_: Any,
) -> Tensor:  # fmt: skip
    """Models expand each head's step and decay along its channels."""
    for name, tensor, dims in (("dt", dt, [2]), ("A", A, [1, 2]), ("dt_bias", dt_bias, [1])):
        if tensor is not None and any(tensor.stride(d) and tensor.shape[d] > 1 for d in dims):
            raise NotImplementedError(f"mamba2_scan: '{name}' must be one number for each head")
    out, last = ops.mamba2_scan(
        hidden_states[:, None],
        dt[:, None, :, 0],
        A[:, 0, 0],
        B[:, None],
        C[:, None],
        D=D,
        z=None if z is None else z[:, None],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=_kept(state),
        dt_softplus=dt_softplus,
        dt_limit=(-math.inf, math.inf),
        return_final_states=True,
    )
    state.copy_(last)
    return out[:, 0]  # type: ignore[no-any-return]


def recurrent_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    initial_state: Optional = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Optional = None, seq_idx: Optional = None,
    **_: Any,
) -> tuple[Tensor, Optional]:  # fmt: skip
    tensors, normalized = (query, key, value, g, beta), use_qk_l2norm_in_kernel
    initial = None if initial_state is None else _kept(initial_state)
    if cu_seqlens is not None:
        return ops.gated_delta_rule(
            *tensors, None, initial, output_final_state, normalized, cu_seqlens
        )
    out, last = packed_delta_rule(*tensors, initial, seq_idx, None, normalized)
    return out, last if output_final_state else None


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Optional = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, **named: Any,
) -> tuple[Tensor, Optional]:  # fmt: skip
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return recurrent_delta_rule(query, key, value, g, beta, *options, **named)


def multi_scale_deformable_attention(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    shapes = torch.as_tensor(value_spatial_shapes)
    areas = shapes.prod(1)
    return ops.ms_deform_attn(
        value, shapes, areas.cumsum(0) - areas, sampling_locations, attention_weights
    )


def _attend(
    self: Any, value: Tensor, value_spatial_shapes: Tensor, value_spatial_shapes_list: Any,
    level_start_index: Tensor, sampling_locations: Tensor, attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:  # fmt: skip
    samples = sampling_locations, attention_weights
    return ops.ms_deform_attn(value, value_spatial_shapes, level_start_index, *samples)


def unfused(*_: Any, **__: Any) -> None:
    """In place of a whole layer's kernel. The model then calls its parts."""


def beside(adapter: Callable[..., Any], names: Container[str]) -> Callable[..., Any]:
    """The adapter for a model whose file has those names."""
    is_unpacked = adapter is causal_conv1d_fn and "mamba_selective_scan" in names
    return _unpacked_causal_conv1d if is_unpacked else adapter


_BY_THEIR_NAMES: list[Callable[..., Any]] = [
    *(causal_conv1d_fn, causal_conv1d_update, multi_scale_deformable_attention),
    *(mamba_selective_scan, mamba_selective_state_update),
    *(mamba2_chunk_scan, mamba2_selective_state_update),
]
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _BY_THEIR_NAMES},
    "torch_chunk_gated_delta_rule": chunked_delta_rule,
    "chunk_kimi_delta_attention": chunked_delta_rule,
    "torch_recurrent_gated_delta_rule": recurrent_delta_rule,
    "recurrent_kimi_delta_attention": recurrent_delta_rule,
    "mamba_inner_fn": unfused,
    "mamba2_split_conv1d_scan_combined": unfused,
}
FORWARDS: dict[str, Callable[..., Any]] = {"MultiScaleDeformableAttention": _attend}  # By class.
