import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from ._arguments import Arguments, Pair, is_readable


def bilateral_blur(
    input: Tensor,
    kernel_size: Pair,
    sigma_color: float | Tensor,
    sigma_space: float | Sequence[float] | Tensor,
    border_type: str = "reflect",
    color_distance_type: str = "l1",
) -> Tensor:
    """A blur that keeps edges, with the arguments of kornia's `bilateral_blur`.

    A neighbour's weight is a Gaussian of its distance in space times one of its distance in colour.

    Args:
        input: `[B, C, H, W]`. Integers are taken as float32.
        kernel_size: The window's size, an odd int or a pair for the height and the width.
        sigma_color: A positive number, or a tensor `[B]` or `[1]`.
        sigma_space: A positive number, a pair for y and x, or a tensor `[B, 2]` or `[1, 2]`.
        border_type: "reflect", "replicate", "circular", or "constant" for zeros.
        color_distance_type: "l1" or "l2".

    Returns:
        `[B, C, H, W]`, in the dtype of `input`.

    Example:
        >>> edge = torch.tensor([[[[0.0, 0.2, 9.0, 9.0]]]])
        >>> ht.ops.bilateral_blur(edge, 3, 0.5, (1.0, 1.0))
        tensor([[[[0.1057, 0.1282, 9.0000, 9.0000]]]])
    """
    check = Arguments("bilateral_blur")
    check.shaped("input", input, "B", "C", "H", "W", floating=False)
    input = input if input.is_floating_point() else input.float()
    height, width = check.pair("kernel_size", kernel_size, 1)
    if height % 2 == 0 or width % 2 == 0:
        raise ValueError(check.expected("kernel_size", "odd", kernel_size))
    check.choice("border_type", border_type, ("reflect", "replicate", "circular", "constant"))
    check.choice("color_distance_type", color_distance_type, ("l1", "l2"))
    colour = _sigmas(check, "sigma_color", sigma_color, input)
    space = _sigmas(check, "sigma_space", sigma_space, input, 2)
    border = "" if border_type == "reflect" else f"_border_{border_type}"
    norm = "" if color_distance_type == "l1" else "_norm_l2"
    out: Tensor = OPERATORS[f"bilateral_blur{border}{norm}"].call(
        input, colour, space, height // 2, width // 2
    )
    return out.to(input.dtype)


def _sigmas(check: Arguments, name: str, given: Any, input: Tensor, *pair: int) -> Tensor:
    """For each image, and not rounded to a half type."""
    batch, dtype = input.shape[0], torch.promote_types(input.dtype, torch.float32)
    if isinstance(given, Tensor):
        shared = given.dim() > 0 and given.shape[0] == 1
        check.shaped(name, given, 1 if shared else "B", *pair, floating=False)
        if is_readable(given) and not (given > 0).all():
            raise ValueError(check.expected(name, "positive", given.tolist()))
        return given.to(input.device, dtype).expand(batch, *pair)
    values = given if pair and isinstance(given, (tuple, list)) else [given] * (2 if pair else 1)
    kinds = (float, int, torch.SymFloat, numbers.Real)
    if not all(isinstance(value, kinds) for value in values) or (pair and len(values) != 2):
        wanted = "a number, a pair or a tensor" if pair else "a number or a tensor"
        raise TypeError(check.expected(name, wanted, repr(given)))
    if not all(value > 0 for value in values):
        raise ValueError(check.expected(name, "positive", given))
    columns = [input.new_ones(batch, dtype=dtype) * value for value in values]
    return torch.stack(columns, 1) if pair else columns[0]
