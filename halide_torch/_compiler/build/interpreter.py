"""Runs a formula or a derivative on NumPy arrays, with no schedule, for others to be checked by."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import halide as hl
import numpy as np

from ..._spec.operators import Argument, DerivativePath, order_of
from ..._spec.signature import evaluate
from ..autodiff.derivatives import derivative
from ..binding.interface import Interface
from ..codegen import pipelines
from ..errors import BuildError
from ..frontend.declaration import Declaration
from ..frontend.reading import read
from ..ir.regions import confined
from .isolation import run_isolated


class Interpreter:
    def __init__(self, declaration: Declaration, path: DerivativePath, dtype: str) -> None:
        self._target = hl.get_host_target().with_feature(hl.TargetFeature.StrictFloat)
        backward = bool(order_of(path) and declaration.backward)
        written = read(declaration, backward, dtype, self._target, 1).program
        program = derivative(written, declaration.spec, path, backward)
        self.program = confined(program) if order_of(path) > backward else program
        self.spec = declaration.spec.derivative(path)
        self.interface = Interface(self.spec, dtype, 1)

    @functools.cached_property
    def _run(self) -> Any:
        self._pipeline = pipeline = pipelines.plain(self.program, self.interface, self._target)
        return pipeline.halide().compile_to_callable(pipeline.arguments(), self._target)

    def shape(self, argument: Argument, sizes: Mapping[str, int]) -> list[int]:
        return [evaluate(dimension, sizes) for dimension in self.interface.dims(argument)]

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        named = zip((scalar.name for scalar in self.spec.scalars), scalars, strict=True)
        sizes = {name: value for name, value in named if name in self.spec.shape_ints}
        dtype, buffers = self.interface.dtype, []
        for tensor, argument in zip(tensors, self.spec.tensors, strict=True):
            sizes |= dict(zip(self.interface.dims(argument), tensor.shape, strict=True))
            buffers.append(tensor.astype(argument.dtype or dtype))
        outputs = [np.zeros(self.shape(o, sizes), o.dtype or dtype) for o in self.spec.outputs]
        self._run(*map(hl.Buffer, buffers), *scalars, *map(hl.Buffer, outputs))
        return outputs


def plain_values(
    declaration: Declaration, dtype: str, calls: Sequence[Sequence[Any]], scalars: Sequence[Any]
) -> list[list[Any]]:
    """Each call's outputs, computed in a child process."""

    def job() -> list[list[Any]]:
        interpreter = Interpreter(declaration, declaration.spec.own_batch, dtype)
        return [interpreter(tensors, scalars) for tensors in calls]

    ((_, outcome),) = run_isolated([job])
    if isinstance(outcome, BuildError):
        raise outcome
    return list(outcome)
