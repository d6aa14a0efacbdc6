"""Each function of ht.ops in plain PyTorch, written to be read."""

import itertools

import torch
from torch.nn import functional as F
from torch.nn.modules.utils import _pair


def linear_recurrence(a, b, *, dim=-1, initial=None, reverse=False):
    steps = list(zip(*(t.unbind(dim) for t in torch.broadcast_tensors(a, b)), strict=True))
    order, state, states = -1 if reverse else 1, 0 if initial is None else initial, []
    for factor, term in steps[::order]:
        states.append(state := factor * state + term)
    return torch.stack(states[::order], dim)


def selective_scan(
    u,
    delta,
    A,
    B,
    C,
    D=None,
    z=None,
    delta_bias=None,
    delta_softplus=False,
    return_last_state=False,
    initial_state=None,
):
    def per_channel(t):
        """As [batch, dim, dstate, seqlen], or what broadcasts to it."""
        if t.dim() == 4:
            return t.repeat_interleave(u.shape[1] // t.shape[1], 1)
        return t[:, None] if t.dim() == 3 else t[..., None]

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = (F.softplus(delta) if delta_softplus else delta)[:, :, None]
    drive = delta * per_channel(B) * u[:, :, None]
    h = linear_recurrence((delta * A[..., None]).exp(), drive, initial=initial_state)
    out = (h * per_channel(C)).sum(2) + (0 if D is None else D[:, None] * u)
    out = out if z is None else out * F.silu(z)
    return (out, h[..., -1]) if return_last_state else out


def ms_deform_attn(value, spatial_shapes, level_start_index, sampling_locations, attention_weights):
    """A pixel's share of a sample is a tent in each direction."""
    total = 0
    levels = zip(spatial_shapes.tolist(), level_start_index.tolist(), strict=True)
    for level, ((height, width), start) in enumerate(levels):
        image = value[:, start : start + height * width].unflatten(1, (height, width))
        x, y = sampling_locations[:, :, :, level, :, :, None].unbind(-2)
        across = (1 - (x * width - 0.5 - torch.arange(width)).abs()).relu()
        down = (1 - (y * height - 0.5 - torch.arange(height)).abs()).relu()
        shares = attention_weights[:, :, :, level, :, None] * down
        total = total + torch.einsum("nqmph,nqmpw,nhwmd->nqmd", shares, across, image)
    return total.flatten(2)


def spatial_correlation_sample(
    input1, input2, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1
):
    patch, steps, planes = _pair(patch_size), _pair(dilation_patch), []
    window = input1.new_ones(1, input1.shape[1], *_pair(kernel_size))
    for place in itertools.product(*map(range, patch)):
        down, right = ((p - (n - 1) // 2) * s for p, n, s in zip(place, patch, steps, strict=True))
        margin = max(abs(down), abs(right))
        shifted = F.pad(
            F.pad(input2, [margin] * 4),
            [-margin - right, right - margin, -margin - down, down - margin],
        )
        planes.append(F.conv2d(input1 * shifted, window, None, stride, padding, dilation))
    return torch.cat(planes, 1).unflatten(1, patch)


def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)):
    (up_x, up_y), down = _pair(up), _pair(down)[::-1]
    spaced = F.pad(input[..., None, :, None], (0, up_x - 1, 0, 0, 0, up_y - 1))
    padded = F.pad(spaced.flatten(4).flatten(2, 3), [*pad, *pad][:4])
    taps = kernel.flip(0, 1).expand(input.shape[1], 1, -1, -1)
    return F.conv2d(padded, taps, stride=down, groups=len(taps))


def bilateral_blur(
    input, kernel_size, sigma_color, sigma_space, border_type="reflect", color_distance_type="l1"
):
    (rows, columns), (height, width) = (k // 2 for k in _pair(kernel_size)), input.shape[2:]
    padded = F.pad(input, [columns, columns, rows, rows], mode=border_type)
    colour = torch.as_tensor(sigma_color, dtype=input.dtype).view(-1, 1, 1, 1)
    space = torch.as_tensor(sigma_space, dtype=input.dtype).view(-1, 2, 1, 1)
    weighted = total = 0
    for top, left in itertools.product(range(2 * rows + 1), range(2 * columns + 1)):
        shifted = padded[..., top : top + height, left : left + width]
        gap = shifted - input
        l1, l2 = gap.abs().sum(1, keepdim=True).square(), gap.square().sum(1, keepdim=True)
        apart = ((top - rows) / space[:, :1]) ** 2 + ((left - columns) / space[:, 1:]) ** 2
        weight = torch.exp(-((l1 if color_distance_type == "l1" else l2) / colour**2 + apart) / 2)
        weighted, total = weighted + weight * shifted, total + weight
    return weighted / total


def chamfer_distance(x, y):
    squared = (x[:, :, None] - y[:, None]).square().sum(-1)
    return squared.amin(2), squared.amin(1)


def causal_conv1d(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    activation=None,
):
    length, width = x.shape[2], weight.shape[1]
    whole = (
        F.pad(x, (width - 1, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    )
    ids = torch.zeros(len(x), length) if seq_idx is None else seq_idx
    out = 0 if bias is None else bias[:, None]
    for tap in range(width):
        same = (F.pad(ids, (width - 1, 0))[:, tap : tap + length] == ids)[:, None]
        out = out + weight[:, tap, None] * whole[..., tap : tap + length] * same
    out = (F.silu(out) if activation else out) * (ids >= 0)[:, None]
    return (out, whole[..., length:]) if return_final_states else out


def gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, cu_seqlens=None,
):  # fmt: skip
    if use_qk_l2norm_in_kernel:
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
    q, g = q * (scale or q.shape[3] ** -0.5), g if g.dim() == 4 else g[..., None]
    ends, outs, lasts = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist(), [], []
    for n, times in enumerate(itertools.pairwise(ends)):
        memory = q.new_zeros(len(q), *q.shape[2:], v.shape[3])
        if initial_state is not None:
            memory = initial_state if cu_seqlens is None else initial_state[n : n + 1]
        for t in range(*times):
            memory = memory * g[:, t, :, :, None].exp()
            error = v[:, t] - (k[:, t, :, :, None] * memory).sum(2)
            memory = memory + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
            outs.append((q[:, t, :, :, None] * memory).sum(2))
        lasts.append(memory)
    return torch.stack(outs, 1), torch.cat(lasts) if output_final_state else None


def mamba2_scan(
    x, dt, A, B, C, chunk_size=None, D=None, z=None, dt_bias=None, initial_states=None,
    seq_idx=None, dt_softplus=False, dt_limit=(0.0, torch.inf), return_final_states=False,
):  # fmt: skip
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    B, C = (t.repeat_interleave(len(A) // t.shape[2], 2)[:, :, :, None] for t in (B, C))
    decay = (dt * A[:, None, None]).exp()
    if seq_idx is not None:
        decay = decay * (seq_idx.diff(prepend=seq_idx[:, :1]) == 0)[..., None, None, None]
    h = linear_recurrence(decay, dt * x[..., None] * B, dim=1, initial=initial_states)
    out = (h * C).sum(-1) + (0 if D is None else D.view(len(A), -1) * x)
    out = out if z is None else out * F.silu(z)
    return (out, h[:, -1]) if return_final_states else out


def deform_conv2d(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    """A pixel's share of a sample is a tent in each direction."""
    kernel, size = weight.shape[2:], offset.shape[2:]
    offset, tents = offset.unflatten(1, (-1, *kernel, 2)), []
    for d, step, before, gap in zip((0, 1), *map(_pair, (stride, padding, dilation)), strict=True):
        usual = torch.arange(kernel[d])[:, None] * gap + torch.arange(size[d]) * step - before
        place = offset[:, :, :, :, d] + (usual[:, None] if d else usual[:, None, :, None])
        tents.append((1 - (place[..., None] - torch.arange(input.shape[2 + d])).abs()).relu())
    if mask is not None:
        tents[0] = tents[0] * mask.unflatten(1, (-1, *kernel))[..., None]
    images = input.unflatten(1, (offset.shape[1], -1))
    samples = torch.einsum("ngjiyxh,ngjiyxw,ngchw->ngcjiyx", *tents, images).flatten(1, 2)
    samples = samples.unflatten(1, (-1, weight.shape[1]))
    out = torch.einsum("ngcjiyx,gocji->ngoyx", samples, weight.unflatten(0, (samples.shape[1], -1)))
    return out.flatten(1, 2) + (0 if bias is None else bias[:, None, None])


def na2d(query, key, value, kernel_size, dilation=1, scale=None):
    """Attention to all positions, under a mask."""
    masks = []
    for side, window, gap in zip(
        query.shape[1:3], _pair(kernel_size), _pair(dilation), strict=True
    ):
        masks.append(torch.zeros(side, side, dtype=torch.bool))
        for here in range(side):
            lattice = range(here % gap, side, gap)
            start = max(min(here // gap - window // 2, len(lattice) - window), 0)
            masks[-1][here, list(lattice[start : start + window])] = True
    scores = torch.einsum("bxyhd,buvhd->bhxyuv", query, key) * (scale or query.shape[4] ** -0.5)
    scores = scores.masked_fill(~(masks[0][:, None, :, None] & masks[1][:, None]), -torch.inf)
    weights = scores.flatten(4).softmax(4).view(scores.shape)
    return torch.einsum("bhxyuv,buvhd->bxyhd", weights, value)


def knn(x, y, k):
    squares, indices = (x[:, :, None] - y[:, None]).square().sum(-1).sort(stable=True)
    return squares[..., :k], indices[..., :k]


def farthest_points(points, k):
    gaps, picks = points.new_full(points.shape[:2], torch.inf), []
    for _ in range(k):
        picks.append(gaps.argmax(1))
        chosen = points[torch.arange(len(points)), picks[-1], None]
        gaps = gaps.minimum((points - chosen).square().sum(-1))
    return torch.stack(picks, 1)
