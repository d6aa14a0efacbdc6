"""Every built-in operator, with small inputs and a reference that runs on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor

import halide_torch as ht

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# Relative to the largest expected value, since sums and differences lose their small ones.
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]
    reference: Callable[..., Tensor] | None = None  # Otherwise the operator's own CPU kernel.

    def inputs(
        self, device: torch.device | str, dtype: torch.dtype = torch.float32, seed: int = 0
    ) -> list[Tensor]:
        """Leaves between 0 and 1. Being odd 192ths, they miss the kinks of slicing, at sixths."""
        random = torch.Generator().manual_seed(seed)
        odd = (2 * torch.randint(96, shape, generator=random) + 1 for shape in self.shapes)
        return [(each.double() / 192).to(dtype).to(device).requires_grad_() for each in odd]

    def resized(self, height: int, width: int) -> "Case":
        """With larger planes. A bilateral grid and broadcast operands stay as they are."""
        planes = (_MATRIX, _IMAGE[-2:])
        shapes = [(*s[:-2], height, width) if s[-2:] in planes else s for s in self.shapes]
        return replace(self, shapes=shapes)

    def uninitialized_inputs(self) -> list[Tensor]:
        """For calls that are captured and never replayed, at sizes too slow to simulate."""
        return [torch.empty(shape, device="cuda", requires_grad=True) for shape in self.shapes]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The output, then the gradient of each input."""
        return _output_and_gradients(self.function, inputs)

    def verify(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Checks the results of `run` against the reference in float64."""
        exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
        expected = _output_and_gradients(self.reference or self.function, exact)
        for result, wanted in zip(results, expected, strict=True):
            assert (result.device, result.dtype) == (inputs[0].device, inputs[0].dtype)
            tolerance = TOLERANCE[result.dtype] * wanted.abs().max().item()
            torch.testing.assert_close(result.cpu().double(), wanted, rtol=0, atol=tolerance)

    def check(self, inputs: Sequence[Tensor]) -> None:
        self.verify(inputs, self.run(inputs))


def _output_and_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    output = function(*inputs)
    # Eighths are exact in every dtype.
    upstream = (torch.arange(output.numel()) % 7 + 1).view(output.shape) / 8
    gradients = torch.autograd.grad(output, inputs, upstream.to(output.dtype).to(output.device))
    return [output.detach(), *gradients]


def _muladd(a: Tensor, b: Tensor, c: Tensor | float) -> Tensor:
    return a * b + c


_MATRIX, _IMAGE = (3, 5), (1, 3, 5, 6)
_GRADIENTS = [None, "manual", "derived"]

ADD = Case("add", ht.add, [_MATRIX] * 2, torch.add)
MULADD = Case("muladd", ht.muladd, [_MATRIX] * 3, _muladd)
POINTWISE = [
    ADD,
    MULADD,
    Case("mul", ht.mul, [_MATRIX] * 2, torch.mul),
    Case(
        "muladd_number",
        lambda a, b: ht.muladd(a, b, 0.75),
        [_MATRIX] * 2,
        lambda a, b: _muladd(a, b, 0.75),
    ),
    Case("muladd_broadcast", ht.muladd, [(2, 3, 4), (3, 1), (4,)], _muladd),
    *(Case(f"Add_{g}", ht.nn.Add(gradient=g), [_MATRIX] * 2, torch.add) for g in _GRADIENTS),
    *(Case(f"MulAdd_{g}", ht.nn.MulAdd(gradient=g), [_MATRIX] * 3, _muladd) for g in _GRADIENTS),
]
IMAGING = [
    Case(
        "bilateral_slice_apply",
        ht.imaging.bilateral_slice_apply,
        [(1, 12, 3, 2, 2), (1, 5, 6), _IMAGE],
    ),
    Case("pixel_conv", ht.imaging.pixel_conv, [_IMAGE, (1, 9, 5, 6)]),
    Case("ssim_map", ht.imaging.ssim_map, [_IMAGE] * 2),
]
# It ends in one of torch's kernels, whose stand-in on the simulator waits and cannot be captured.
SSIM = Case("ssim", ht.imaging.ssim, [_IMAGE] * 2)


def over(cases: Sequence[Case]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = over([*POINTWISE, *IMAGING, SSIM])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
