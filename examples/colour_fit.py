"""Fits a colour correction by least squares, with extern stages for the linear algebra.

Halide builds the features. The stages in colour_fit.cpp form and solve the normal equations:
with ATen on the CPU, and with cuBLAS and cuSOLVER on CUDA.

python examples/colour_fit.py
"""

from typing import Any

import halide as hl
import torch
from torch import Tensor

import halide_torch as ht

FEATURES = 10


def monomials(one: Any, r: Any, g: Any, b: Any) -> list[Any]:
    return [one, r, g, b, r * r, g * g, b * b, r * g, g * b, b * r]


@ht.operator(
    f"source[N, 3], goal[N, 3] -> matrix[3, {FEATURES}]",
    backward=False,
    sources=["colour_fit.cpp"],
    libraries=["cublas", "cusolver"],
)
@hl.generator(name="colour_fit")
class colour_fit:
    """The matrix that best maps each source pixel's monomials to its goal."""

    source = hl.InputBuffer(None, 2)
    goal = hl.InputBuffer(None, 2)
    matrix = hl.OutputBuffer(None, 2)

    def generate(self: Any) -> None:
        k, c, n = hl.vars("k c n")
        device = hl.DeviceAPI.CUDA if self.target().has_gpu_feature() else hl.DeviceAPI.Host

        def stage(name: str, function: str, *arguments: Any) -> Any:
            func = hl.Func(name)
            func.define_extern(function, list(arguments), hl.Float(64), 2, device_api=device)
            return func

        # The normal equations square the condition number, so they get float64 for any input.
        features, goal = hl.Func("features"), hl.Func("wide_goal")
        rgb = (hl.f64(self.source[channel, n]) for channel in range(3))
        features[k, n] = hl.mux(k, monomials(hl.f64(1), *rgb))
        goal[c, n] = hl.f64(self.goal[c, n])

        pixels = self.source.dim(1).extent()
        gram = stage("gram", "column_products", features, features, pixels)
        moments = stage("moments", "column_products", goal, features, pixels)
        solution = stage("solution", "solve_positive", gram, moments, hl.i32(FEATURES))
        self.matrix[k, c] = hl.cast(self.matrix.type(), solution[k, c])


def features_of(pixels: Tensor) -> Tensor:
    return torch.stack(monomials(torch.ones_like(pixels[:, 0]), *pixels.unbind(1)), dim=1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scene = torch.rand(4096, 3, device=device)
    crosstalk = 0.8 * torch.eye(3, device=device) + 0.1
    camera = (scene @ crosstalk) ** 0.8

    matrix: Any = colour_fit(camera, scene)  # type: ignore[call-arg]

    expected = torch.linalg.lstsq(features_of(camera.double()), scene.double()).solution
    torch.testing.assert_close(matrix, expected.T.float())
    before, after = (camera - scene).abs(), (features_of(camera) @ matrix.T - scene).abs()
    print(f"mean error on {device}: {before.mean():.4f} before, {after.mean():.4f} after")


if __name__ == "__main__":
    main()
