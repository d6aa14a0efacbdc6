import dataclasses
from typing import Any

from torch import Tensor

from .._runtime.arithmetic import OPERATORS
from .._runtime.dispatch.definition import define_derivative, define_forward
from ._arguments import Arguments, Pair

_OPERATOR = OPERATORS["upfirdn2d_per_axis"]


def upfirdn2d(
    input: Tensor, kernel: Tensor, up: Pair = 1, down: Pair = 1, pad: Pair = (0, 0)
) -> Tensor:
    """StyleGAN's resampling, with the arguments of StyleGAN2's `upfirdn2d`.

    It puts `up - 1` zeros after each pixel, pads, convolves each channel with `kernel`, and keeps
    every `down`th pixel.

    Args:
        input: `[N, C, H, W]`.
        kernel: `[KH, KW]`.
        up: The factor to upsample by, or a pair `(x, y)`: along the width, and along the height.
        down: The factor to downsample by, or a pair `(x, y)`.
        pad: The zeros before and after, in both dimensions; or four, `(x0, x1, y0, y1)`. A negative
            number crops.

    Returns:
        `[N, C, (H * up_y + y0 + y1 - KH) // down_y + 1, ...]`, in the dtype of `input`.

    Example:
        >>> ht.ops.upfirdn2d(torch.tensor([[[[1.0, 2.0]]]]), torch.ones(2, 2), up=2, pad=(1, 0))
        tensor([[[[1., 1., 2., 2.],
                  [1., 1., 2., 2.]]]])
    """
    check = Arguments("upfirdn2d")
    sizes = check.shaped("input", input, "N", "C", "H", "W").shape[2:]
    taps = check.shaped("kernel", kernel, "KH", "KW").shape
    ups, downs = check.pair("up", up, 1), check.pair("down", down, 1)
    given = list(pad) if isinstance(pad, (tuple, list)) else [pad, pad]
    if len(given) not in (2, 4):
        raise ValueError(check.expected("pad", "an int, a pair of ints or four", pad))
    pads = [check.integer("pad", each) for each in (given + given)[:4]]
    for axis in (0, 1):
        size, (before, after) = sizes[1 - axis] * ups[axis], pads[2 * axis : 2 * axis + 2]
        if taps[1 - axis] > (padded := size + before + after):
            wanted = f"no larger than the upsampled and padded image's {padded} pixels"
            raise RuntimeError(check.expected("kernel", wanted, list(taps)))
        check.reach("'up' and 'pad'", size + abs(before) + abs(after))
    out: Tensor = _OPERATOR.call(input, kernel, *ups, *downs, *pads)
    return out.to(input.dtype)


def _define_former_ops() -> None:
    """Programs from halide-torch 0.2 name ops that take one value for both axes."""

    def per_axis(up: int, down: int, before: int, after: int, *rest: Any) -> tuple[Any, ...]:
        return up, up, down, down, before, after, before, after, *rest

    spec, names = _OPERATOR.spec, ("up", "down", "before", "after")
    scalars = (dataclasses.replace(spec.scalars[0], name=name) for name in names)
    former = dataclasses.replace(spec, overload="", inputs=(*spec.tensors, *scalars))
    define_forward(_OPERATOR.namespace, former).decompose(
        lambda input, kernel, *ints: _OPERATOR.op(input, kernel, *per_axis(*ints))
    )
    define_derivative(_OPERATOR.namespace, former, traced=False).decompose(
        lambda tensors, *rest: _OPERATOR.ops.derivative(tensors, *per_axis(*rest))
    )


_define_former_ops()
