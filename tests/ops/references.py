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
):
    def per_channel(t):
        """As [batch, dim, dstate, seqlen], or what broadcasts to it."""
        if t.dim() == 4:
            return t.repeat_interleave(u.shape[1] // t.shape[1], 1)
        return t[:, None] if t.dim() == 3 else t[..., None]

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = (F.softplus(delta) if delta_softplus else delta)[:, :, None]
    h = linear_recurrence((delta * A[..., None]).exp(), delta * per_channel(B) * u[:, :, None])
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
