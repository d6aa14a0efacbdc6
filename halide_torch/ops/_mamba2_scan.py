import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Arguments, builtin, chunking, widened


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    """Mamba-2's scan, with the arguments of mamba_ssm's `mamba_chunk_scan_combined`.

    Each head's state follows `h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * outer(x[t], B[t])`, and
    gives `(h[t] @ C[t] + D * x[t]) * silu(z[t])`.

    Args:
        x: `[batch, seqlen, heads, headdim]`.
        dt: `[batch, seqlen, heads]`, the time steps.
        A: `[heads]`.
        B: `[batch, seqlen, groups, dstate]`. Consecutive heads share a group.
        C: The same.
        chunk_size: Ignored. It changes no value.
        D: `[heads]` or `[heads, headdim]`.
        z: Like `x`, the gate.
        dt_bias: `[heads]`, added to `dt`.
        initial_states: `[batch, heads, headdim, dstate]`. Zeros by default.
        seq_idx: `[batch, seqlen]` integers that never fall. The state is 0 where they change.
        dt_softplus: Whether `dt` then goes through a softplus.
        dt_limit: The range that it is clamped to after that.
        return_final_states: Whether to return `h` after the last step too.

    Returns:
        A tensor like `x`; and the final states, in float32 or wider.

    Example:
        >>> x, dt = torch.randn(2, 100, 4, 8), torch.rand(2, 100, 4)
        >>> A, (B, C) = -torch.rand(4), torch.randn(2, 2, 100, 1, 16)
        >>> ht.ops.mamba2_scan(x, dt, A, B, C).shape
        torch.Size([2, 100, 4, 8])
    """
    check = Arguments("mamba2_scan")
    dims = "batch", "seqlen", "heads", "headdim"
    batch, length, heads, size = check.shaped("x", x, *dims).shape
    groups, states = check.shaped("B", B, *dims[:2], "groups", "dstate").shape[2:]
    check.shaped("C", C, *dims[:2], "groups", "dstate")
    split = check.groups("B", groups, "heads", heads)
    A = widened(check.shaped("A", A, "heads"))
    if D is None:
        D = A.new_zeros(heads)
    D = check.shaped("D", D, *dims[2 : 4 if check.tensor("D", D).dim() == 2 else 3])
    dt_bias = A.new_zeros(heads) if dt_bias is None else check.shaped("dt_bias", dt_bias, "heads")
    if initial_states is None:
        initial_states = A.new_zeros(states).expand(batch, heads, size, states)
    check.shaped("initial_states", initial_states, "batch", *dims[2:], "dstate")
    if seq_idx is None:
        seq_idx = torch.zeros(length, dtype=torch.int32, device=x.device).expand(batch, length)
    if len(dt_limit) != 2:
        raise ValueError(check.expected("dt_limit", "a pair", dt_limit))

    def in_groups(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, split).transpose(1, 2)

    out, last = builtin("mamba2_scan", *chunking(length), z=z).call(
        in_groups(x),
        in_groups(check.shaped("dt", dt, *dims[:3])),
        A.view(split),
        B.transpose(1, 2),
        C.transpose(1, 2),
        (D if D.dim() == 2 else D[:, None].expand(heads, size)).unflatten(0, split),
        dt_bias.reshape(split),
        initial_states.unflatten(1, split),
        check.integers("seq_idx", seq_idx, *dims[:2]).int()[:, None],
        *([] if z is None else [in_groups(check.shaped("z", z, *dims))]),
        bool(dt_softplus),
        float(dt_limit[0]),
        float(dt_limit[1]),
    )
    out = out.transpose(1, 2).flatten(2, 3).to(x.dtype)
    return (out, last.flatten(1, 2)) if return_final_states else out
