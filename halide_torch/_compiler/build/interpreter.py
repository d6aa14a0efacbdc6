"""Runs a formula or a derivative on NumPy arrays, with no schedule, for others to be checked by."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import halide as hl
import numpy as np

from ..._spec.operators import Argument, DerivativePath, order_of
from ..._spec.signature import evaluate
from ..autodiff.derivatives import derivative
from ..binding.interface import Interface
from ..codegen import pipelines
from ..codegen.cuda_kernels import places_of
from ..codegen.routines import spec_of
from ..errors import BuildError
from ..frontend.declaration import Declaration
from ..frontend.reading import read
from ..ir.estimates import Estimates
from ..ir.expr import Expr, const, node, size
from ..ir.regions import confined
from ..ir.routines import Allocate, Loop, Routine, Run
from ..ir.simplify import substitute
from ..rewrites.loops import routine_of
from ..rewrites.setting import Machine, Setting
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
        self._compiled: dict[int, Any] = {}

    @functools.cached_property
    def _routine(self) -> Routine:
        setting = Setting(Estimates({}), Machine(False, 1), derived=self.program.confined)
        return routine_of(self.program, places_of(self.program, self.spec), setting)[0]

    def _perform(self, routine: Routine, arrays: dict[str, Any], known: dict[Expr, Expr]) -> None:
        def number(e: Expr) -> Any:
            return substitute(e, known).detail

        for step in routine:
            if isinstance(step, Allocate):
                shape = [max(number(span.extent), 1) for span in reversed(step.buffer.box)]
                arrays[step.name] = np.zeros(shape, step.buffer.type)
            elif isinstance(step, Loop):
                for turn in range(number(step.count)):
                    known[step.counter] = const(turn)
                    for leaf, value in step.leaves.items():
                        known[leaf] = const(number(value))
                    self._perform(step.body, arrays, known)
            else:
                self._run(step, arrays, number)

    def _run(self, run: Run, arrays: dict[str, Any], number: Callable[[Expr], Any]) -> None:
        if id(run) not in self._compiled:
            spec, leaves = spec_of(run, {name: a.dtype.name for name, a in arrays.items()}, {})
            pipeline = pipelines.plain(run.program, Interface(spec, "float32", 1), self._target)
            function = pipeline.halide().compile_to_callable(pipeline.arguments(), self._target)
            self._compiled[id(run)] = function, spec, leaves, pipeline
        function, spec, leaves, _ = self._compiled[id(run)]
        shapes = [[max(number(s.extent), 0) for s in o.box[::-1]] for o in run.program.outputs]
        results = [np.zeros(s, o.dtype) for s, o in zip(shapes, spec.outputs, strict=True)]
        buffers = (hl.Buffer(arrays[tensor.name]) for tensor in spec.tensors)
        function(*buffers, *map(number, leaves), *map(hl.Buffer, results))
        for result, output, place in zip(results, run.program.outputs, run.places, strict=True):
            steps = dict(zip(output.axes[::-1], np.indices(result.shape), strict=True))
            index = []
            for each in place.args[::-1]:
                start = number(substitute(each, dict.fromkeys(steps, const(0))))
                index.append(
                    start
                    + sum(steps[axis] for axis in each.variables)
                    + np.zeros(result.shape, int)
                )
            arrays[place.detail[0]][tuple(index)] = result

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
        names = (argument.name for argument in (*self.spec.tensors, *self.spec.outputs))
        known = {size(symbol): const(value) for symbol, value in sizes.items()}
        for scalar, value in zip(self.spec.scalars, scalars, strict=True):
            type_ = self.interface.type_of(scalar)
            known[node("scalar", type_, detail=scalar.name)] = const(value, type_)
        self._perform(self._routine, dict(zip(names, (*buffers, *outputs), strict=True)), known)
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
