"""The operators as modules."""

import typing as _typing

import torch as _torch

from ._runtime import arithmetic as _arithmetic
from ._runtime.dispatch.operands import call_with_operands as _call_with_operands
from .imaging import SSIM, BilateralSliceApply, PixelConv

__all__ = ["SSIM", "Add", "BilateralSliceApply", "MulAdd", "PixelConv"]


class _Arithmetic(_torch.nn.Module):
    def __init__(self, gradient: _typing.Literal["manual", "derived"] | None = None) -> None:
        super().__init__()
        if gradient not in (None, "manual", "derived"):
            raise ValueError(
                f"{type(self).__name__}: expected gradient to be None, 'manual' or 'derived', "
                f"got {gradient!r}"
            )
        self.gradient = gradient

    def extra_repr(self) -> str:
        return f"gradient={self.gradient!r}" if self.gradient else ""

    def _with_gradient(self, name: str, *operands: _arithmetic.Operand) -> _torch.Tensor:
        operator = _arithmetic.OPERATORS[f"{name}_{self.gradient}"]
        result: _torch.Tensor = _call_with_operands(operator, operands)
        return result


class Add(_Arithmetic):
    """`a + b`.

    Args:
        gradient: "manual" for the hand-written gradient generator, "derived" for the one
            from the formula, or None for the fastest, which passes the upstream gradient through.
    """

    def forward(self, a: _arithmetic.Operand, b: _arithmetic.Operand) -> _torch.Tensor:
        return self._with_gradient("add", a, b) if self.gradient else _arithmetic.add(a, b)


class MulAdd(_Arithmetic):
    """`a * b + c`.

    Args:
        gradient: "manual" for the hand-written gradient generator, "derived" for the one
            from the formula, or None for the fastest, which uses mul's kernels.
    """

    def forward(
        self, a: _arithmetic.Operand, b: _arithmetic.Operand, c: _arithmetic.Operand
    ) -> _torch.Tensor:
        if self.gradient:
            return self._with_gradient("muladd", a, b, c)
        return _arithmetic.muladd(a, b, c)
