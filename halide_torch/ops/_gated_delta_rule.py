import itertools

import torch
from torch import Tensor

from .._runtime.execute.layout import holds
from ._arguments import Arguments, builtin, chunking, is_readable, widened


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, with the arguments of FLA's `chunk_gated_delta_rule` and `chunk_kda`.

    Each head's memory `S` decays by `exp(g[t])`, takes `beta[t] * outer(k[t], v[t] - k[t] @ S)`,
    and gives `scale * q[t] @ S`.

    Args:
        q: `[B, T, H, K]`.
        k: The same.
        v: `[B, T, HV, V]`. Consecutive heads share a head of `q` and `k`.
        g: `[B, T, HV]`, the logarithm of the decay; or `[B, T, HV, K]`, for each channel.
        beta: `[B, T, HV]`.
        scale: `K ** -0.5` by default.
        initial_state: `[N, HV, K, V]`, for N sequences. Zeros by default.
        output_final_state: Whether to return the last memory.
        use_qk_l2norm_in_kernel: Whether `q` and `k` are first scaled to length 1.
        cu_seqlens: `[N + 1]` integers from 0 to T: where packed sequences start. B must be 1. With
            an initial or a final state they are read on the host, and each sequence is a call.

    Returns:
        `[B, T, HV, V]`, in the dtype of `q`; and the final state, in float32 or wider, or None.

    Example:
        >>> q, k, v = torch.randn(3, 1, 50, 2, 8)
        >>> g, beta = -torch.rand(1, 50, 2), torch.rand(1, 50, 2)
        >>> out, _ = ht.ops.gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
        >>> out.shape
        torch.Size([1, 50, 2, 8])
    """
    check, tensors = Arguments("gated_delta_rule"), (q, k, v, g, beta)
    batch, length = check.shaped("q", q, "B", "T", "H", "K").shape[:2]
    options = scale, use_qk_l2norm_in_kernel
    if cu_seqlens is None:
        out, last = packed_delta_rule(*tensors, initial_state, None, *options)
        return out, last if output_final_state else None
    check.integers("cu_seqlens", cu_seqlens, "N + 1")
    if holds(batch != 1):
        raise RuntimeError(check.expected("q", "a batch of 1 with 'cu_seqlens'", batch))
    has_states = output_final_state or initial_state is not None
    if has_states or is_readable(cu_seqlens):
        ends = cu_seqlens.tolist()
        if len(ends) < 2 or ends != sorted(ends) or (ends[0], ends[-1]) != (0, length):
            raise RuntimeError(check.expected("cu_seqlens", f"rising from 0 to {length}", ends))
    if not has_states:
        times = torch.arange(length, device=q.device)
        ids = (times[:, None] >= cu_seqlens.to(q.device)).sum(1)[None]
        return packed_delta_rule(*tensors, None, ids, *options)[0], None
    if initial_state is not None:
        check.shaped("initial_state", initial_state, len(ends) - 1, "HV", "K", "V")
    outs, lasts = [], []
    for n, (start, end) in enumerate(itertools.pairwise(ends)):
        q, k, v, g, beta = (tensor[:, start:end] for tensor in tensors)
        first = None if initial_state is None else initial_state[n : n + 1]
        out, last = packed_delta_rule(q, k, v, g, beta, first, None, *options)
        outs.append(out)
        lasts.append(last)
    return torch.cat(outs, 1), torch.cat(lasts) if output_final_state else None


def packed_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    scale: float | None,
    normalized: bool,
) -> tuple[Tensor, Tensor]:
    check = Arguments("gated_delta_rule")
    batch, length, heads, keys = check.shaped("q", q, "B", "T", "H", "K").shape
    check.shaped("k", k, "B", "T", "H", "K")
    count, values = check.shaped("v", v, "B", "T", "HV", "V").shape[2:]
    split, per_channel = check.groups("q", heads, "HV", count), check.tensor("g", g).dim() == 4
    g = widened(check.shaped("g", g, "B", "T", "HV", *["K"] * per_channel))
    if initial_state is None:
        initial_state = g.new_zeros(values).expand(batch, count, keys, values)
    if seq_idx is None:
        seq_idx = torch.zeros(length, dtype=torch.int32, device=q.device).expand(batch, length)

    def by_head(tensor: Tensor, groups: tuple[int, int] = split) -> Tensor:
        return torch.unflatten(tensor, 2, groups).movedim(1, 3)

    options = [*chunking(length), *["per_channel_True"] * per_channel]
    out, last = builtin("gated_delta_rule", *options).call(
        by_head(q, (heads, 1)),
        by_head(k, (heads, 1)),
        by_head(v),
        by_head(g if per_channel else g[..., None]),
        by_head(check.shaped("beta", beta, "B", "T", "HV")),
        check.shaped("initial_state", initial_state, "B", "HV", "K", "V").unflatten(1, split),
        check.integers("seq_idx", seq_idx, "B", "T").int()[:, None, None],
        max(keys, 1) ** -0.5 if scale is None else float(scale),
        bool(normalized),
    )
    return out.flatten(1, 2).transpose(1, 2).contiguous().to(q.dtype), last.flatten(1, 2)
