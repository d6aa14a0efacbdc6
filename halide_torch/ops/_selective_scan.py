import math
from typing import Any

from torch import Tensor

from ._arguments import Arguments, builtin, widened


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    initial_state: Tensor | None = None,
) -> Any:
    """Mamba's scan, with the arguments of mamba_ssm's `selective_scan_fn`.

    Each channel's states follow `h[t] = exp(delta[t] * A) * h[t - 1] + delta[t] * B[t] * u[t]`,
    and give `(C[t] . h[t] + D * u[t]) * silu(z[t])`.

    Args:
        u: `[batch, dim, seqlen]`.
        delta: `[batch, dim, seqlen]`, the time steps.
        A: `[dim, dstate]`. A complex one is not covered.
        B: `[batch, dstate, seqlen]`, `[batch, groups, dstate, seqlen]` or `[dim, dstate]`.
        C: Any of the same.
        D: `[dim]`.
        z: `[batch, dim, seqlen]`, the gate.
        delta_bias: `[dim]`, added to `delta`.
        delta_softplus: Whether `delta` then goes through a softplus.
        return_last_state: Whether to return `h` after the last step too.
        initial_state: `[batch, dim, dstate]`, `h` before the first step. Zeros by default.

    Returns:
        `[batch, dim, seqlen]`, in the dtype of `u`; and the last state, `[batch, dim, dstate]`, in
        float32 or wider. A gradient flows through both.

    Example:
        >>> u, delta, z = torch.rand(3, 2, 8, 100)
        >>> A, (B, C) = -torch.rand(8, 16), torch.randn(2, 2, 16, 100)
        >>> ht.ops.selective_scan(u, delta, A, B, C, z=z, delta_softplus=True).shape
        torch.Size([2, 8, 100])
    """
    check = Arguments("selective_scan")
    batch, dim, length = check.shaped("u", u, "batch", "dim", "seqlen").shape
    check.shaped("delta", delta, "batch", "dim", "seqlen")
    states = check.shaped("A", A, "dim", "dstate").shape[1]
    B, C = _in_groups(check, "B", B, u), _in_groups(check, "C", C, u)
    groups = B.shape[1]
    if groups != C.shape[1]:
        groups = dim if dim in (groups, C.shape[1]) else math.lcm(groups, C.shape[1])
        B, C = (t.repeat_interleave(groups // t.shape[1], 1) for t in (B, C))
    channels = (groups, dim // groups)
    vectors = [
        A.new_zeros(channels) if t is None else check.shaped(name, t, "dim").reshape(channels)
        for name, t in (("D", D), ("delta_bias", delta_bias))
    ]
    sequences = [u, delta] + ([] if z is None else [check.shaped("z", z, "batch", "dim", "seqlen")])
    sequences = [t.view(batch, *channels, length) for t in sequences]
    if initial_state is not None:
        check.shaped("initial_state", initial_state, "batch", "dim", "dstate")
        sequences.append(initial_state.unflatten(1, channels))
    name = "selective_scan" if initial_state is None else "selective_scan_from"
    out, last_state = builtin(name, z=z).call(
        *sequences[:2],
        widened(A).view(*channels, states),
        B,
        C,
        *vectors,
        *sequences[2:],
        bool(delta_softplus),
    )
    out = out.view(u.shape).to(u.dtype)
    return (out, last_state.view(batch, dim, states)) if return_last_state else out


def _in_groups(check: Arguments, name: str, given: Tensor, u: Tensor) -> Tensor:
    """As `[batch, groups, dstate, seqlen]`."""
    batch, dim, length = u.shape
    if check.tensor(name, given).dim() == 2:
        constant = check.shaped(name, given, "dim", "dstate")
        return constant[None, :, :, None].expand(batch, -1, -1, length)
    if given.dim() != 4:
        return check.shaped(name, given, "batch", "dstate", "seqlen")[:, None]
    groups = check.shaped(name, given, "batch", f"groups of {name}", "dstate", "seqlen").shape[1]
    check.groups(name, groups, "dim", dim)
    return given
