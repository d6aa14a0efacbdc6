"""The formulas in plain PyTorch, each in the strongest forms that we found."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear_recurrence(decay: Tensor, drive: Tensor) -> Tensor:
    states = [drive[:, 0]]
    for factor, term in zip(decay.unbind(1)[1:], drive.unbind(1)[1:], strict=True):
        states.append(torch.addcmul(term, factor, states[-1]))
    return torch.stack(states, 1)


def selective_scan(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor
) -> Tensor:
    state, results = u.new_zeros(len(u), *a.shape), []
    for dt, drive, into, out_of in zip(*(t.unbind(1) for t in (step, step * u, b, c)), strict=True):
        state = torch.addcmul(drive[..., None] * into[:, None], (dt[..., None] * a).exp(), state)
        results.append(state @ out_of[..., None])
    return torch.stack(results, 1)[..., 0] + skip * u


def deformable_attention(
    value: Tensor, shapes: Tensor, starts: Tensor, places: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    grids, shares = (t.transpose(1, 2).flatten(0, 1) for t in (places * 2 - 1, weights))
    planes, total = value.permute(0, 2, 3, 1).flatten(0, 1), value.new_zeros(())
    for level, ((height, width), start) in enumerate(
        zip(shapes.tolist(), starts.tolist(), strict=True)
    ):
        image = planes[..., start : start + height * width].unflatten(-1, (height, width))
        samples = F.grid_sample(image, grids[:, :, level], align_corners=False)
        total = total + (samples * shares[:, None, :, level]).sum(-1)
    return total.view(batch, heads, channels, -1).permute(0, 3, 1, 2)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    padded, (height, width) = F.pad(second, [4] * 4), first.shape[2:]
    planes = [
        (first * padded[..., top : top + height, left : left + width]).sum(1)
        for top in range(9)
        for left in range(9)
    ]
    return torch.stack(planes, 1).view(-1, 9, 9, height, width)


def _depthwise(image: Tensor, taps: Tensor) -> Tensor:
    return taps.expand(image.shape[1], 1, *taps.shape)


def upsample(image: Tensor, taps: Tensor) -> Tensor:
    spaced = F.pad(image[..., None, :, None], (0, 1, 0, 0, 0, 1)).flatten(4).flatten(2, 3)
    kernel = _depthwise(image, taps.flip(0, 1))
    return F.conv2d(F.pad(spaced, (2, 1, 2, 1)), kernel, groups=len(kernel))


def upsample_transposed(image: Tensor, taps: Tensor) -> Tensor:
    kernel = _depthwise(image, taps)
    return F.conv_transpose2d(image, kernel, stride=2, padding=1, groups=len(kernel))


def downsample(image: Tensor, taps: Tensor) -> Tensor:
    kernel = _depthwise(image, taps.flip(0, 1))
    return F.conv2d(image, kernel, stride=2, padding=1, groups=len(kernel))


def bilateral_filter(image: Tensor, side: int, colour: float, space: float) -> Tensor:
    radius, (height, width) = side // 2, image.shape[2:]
    padded = F.pad(image, [radius] * 4, mode="reflect")
    weighted = total = image.new_zeros(())
    for top in range(side):
        for left in range(side):
            shifted = padded[..., top : top + height, left : left + width]
            gap = (shifted - image).abs().sum(1, keepdim=True) / colour
            distance = ((top - radius) ** 2 + (left - radius) ** 2) / space**2
            weight = torch.exp(-0.5 * (gap * gap + distance))
            weighted, total = torch.addcmul(weighted, weight, shifted), total + weight
    return weighted / total


def chamfer_distance(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gaps = [p[:, :, None] - q[:, None] for p, q in zip(a.unbind(2), b.unbind(2), strict=True)]
    squared = gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2]
    return squared.min(2).values, squared.min(1).values


def chamfer_by_products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    lengths = a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None]
    squared = torch.baddbmm(lengths, a, b.mT, alpha=-2)
    return squared.min(2).values, squared.min(1).values


def forward_warp(image: Tensor, flow: Tensor) -> Tensor:
    height, width = image.shape[2:]
    u, v = flow[:, :1] + torch.arange(width), flow[:, 1:] + torch.arange(height)[:, None]
    out = torch.zeros_like(image).flatten(2)
    for column, across in ((u.floor(), 1 - u + u.floor()), (u.floor() + 1, u - u.floor())):
        for row, down in ((v.floor(), 1 - v + v.floor()), (v.floor() + 1, v - v.floor())):
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            place = ((row * width + column) * inside).long().flatten(2).expand_as(out)
            out = out.scatter_add(2, place, (image * (across * down * inside)).flatten(2))
    return out.view_as(image)


def rms_norm(h: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(h, gain.shape, gain, eps)


def softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


def log_softmax(scores: Tensor) -> Tensor:
    return scores.log_softmax(-1)


def kernel_sum(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    return (torch.exp(-(a[:, None] - b).square().sum(2)) * weights).sum(1)


def kernel_sum_by_products(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    return torch.exp(2 * a @ b.T - a.square().sum(1)[:, None] - b.square().sum(1)) @ weights


def unit_vectors(points: Tensor, shift: Tensor) -> Tensor:
    moved = points + shift
    return moved / moved.square().sum(-1, keepdim=True).sqrt()


def diffusion(image: Tensor) -> Tensor:
    current = F.pad(image, [6] * 4, mode="replicate")
    for _ in range(6):
        here, sides = current[..., 1:-1, 1:-1], current[..., 1:-1, :-2] + current[..., 1:-1, 2:]
        curvature = sides + current[..., :-2, 1:-1] + current[..., 2:, 1:-1] - 4 * here
        current = here + 0.25 * curvature / (1 + curvature * curvature)
    return current


def farthest_points(cloud: Tensor, count: int) -> Tensor:
    planes, picks = cloud.transpose(1, 2).contiguous(), []
    gaps = torch.full(cloud.shape[:2], torch.inf)
    for _ in range(count):
        picks.append(gaps.argmax(1))
        chosen = planes.gather(2, picks[-1][:, None, None].expand(-1, 3, 1))
        gaps = torch.minimum(gaps, (planes - chosen).square_().sum(1))
    return torch.stack(picks, 1)


def nearest_neighbours(x: Tensor, y: Tensor, k: int) -> Tensor:
    indices = torch.cdist(x.detach(), y.detach()).topk(k, largest=False).indices
    return torch.sum((x[:, :, None] - y[torch.arange(len(y))[:, None, None], indices]) ** 2, -1)


def neighbourhood_attention(q: Tensor, k: Tensor, v: Tensor, side: int) -> Tensor:
    rows, columns = (
        (torch.arange(n) - side // 2).clamp(0, n - side)[:, None] + torch.arange(side)
        for n in q.shape[1:3]
    )
    places = (rows[:, None, :, None] * q.shape[2] + columns[:, None]).flatten()
    k, v = (
        t.flatten(1, 2).index_select(1, places).unflatten(1, (*q.shape[1:3], -1)) for t in (k, v)
    )
    weights = torch.softmax((q[:, :, :, None] * k).sum(-1) * q.shape[-1] ** -0.5, 3)
    return (weights[..., None] * v).sum(3)
