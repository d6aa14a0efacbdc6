from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.execute.layout import holds
from ._arguments import Arguments, builtin


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> Any:
    """A depthwise convolution that reads only the past, with the arguments of `causal_conv1d_fn`.

    Args:
        x: `[batch, dim, seqlen]`. The result's channels are innermost in memory if its are.
        weight: `[dim, width]`. Its last tap is for the present.
        bias: `[dim]`.
        seq_idx: `[batch, seqlen]` integers, for packed sequences. A position reads only those with
            its own number, and a negative number gives 0.
        initial_states: `[batch, dim, width - 1]`, the inputs that came before. Zeros by default.
        return_final_states: Whether to return the last `width - 1` inputs too.
        activation: None, `"silu"` or `"swish"`.

    Returns:
        `[batch, dim, seqlen]`, and the final states, in the dtype of `x`.

    Example:
        >>> x, weight = torch.tensor([[[1.0, 2.0, 3.0]]]), torch.tensor([[10.0, 1.0]])
        >>> ht.ops.causal_conv1d(x, weight)
        tensor([[[ 1., 12., 23.]]])
    """
    out = dilated_causal_conv1d(x, weight, bias, seq_idx, initial_states, activation, 1)
    if not return_final_states:
        return out
    if seq_idx is not None:
        raise NotImplementedError("causal_conv1d: 'seq_idx' cannot go with 'return_final_states'")
    count = weight.shape[1] - 1
    before = x.new_zeros(*x.shape[:2], count) if initial_states is None else initial_states
    recent = torch.cat([before.to(x.dtype), x[..., -count - 1 :]], 2)
    return out, recent[..., recent.shape[2] - count :]


def dilated_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    activation: str | None,
    dilation: int,
) -> Tensor:
    check = Arguments("causal_conv1d")
    dim = check.shaped("x", x, "batch", "dim", "seqlen").shape[1]
    width = check.shaped("weight", weight, "dim", "width").shape[1]
    if holds(width == 0):
        raise RuntimeError(check.expected("weight", "at least 1 wide", list(weight.shape)))
    bias = weight.new_zeros(dim) if bias is None else check.shaped("bias", bias, "dim")
    check.choice("activation", activation, (None, "silu", "swish"))
    before = None
    if initial_states is not None:
        if seq_idx is not None:
            raise NotImplementedError("causal_conv1d: 'seq_idx' cannot go with 'initial_states'")
        before = pad(
            check.shaped("initial_states", initial_states, "batch", "dim", width - 1), (1, 0)
        )
    if seq_idx is not None:
        seq_idx = check.integers("seq_idx", seq_idx, "batch", "seqlen").int()
    is_last = holds(x.stride(1) == 1) and (holds(x.stride(2) != 1) or holds(x.shape[2] == 1))
    name = "causal_conv1d_channels_last" if is_last else "causal_conv1d"
    tensors = [t for t in (x.mT if is_last else x, weight, bias, before, seq_idx) if t is not None]
    operator = builtin(name, before=before, sequence=seq_idx)
    out: Tensor = operator.call(*tensors, dilation, activation is not None)
    return (out.mT if is_last else out).to(x.dtype)
