"""Calls an operator's function, and takes its results as the signature describes them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._spec.operators import Argument, OperatorSpec
from .._spec.signature import evaluate
from ._arrays import Array, Index, Value
from ._evaluator import Loop, current
from ._loops import opened


def named_dims(spec: OperatorSpec, argument: Argument) -> tuple[str, ...]:
    return () if spec.pointwise else argument.dims or ()


def results_of(
    function: Callable[..., Any],
    spec: OperatorSpec,
    sizes: Mapping[str, Value],
    scalars: Sequence[Value],
    read: Callable[[Argument, Index], Value],
    finish: Callable[[Argument, Sequence[Loop], Value], Any],
) -> list[Any]:
    """`finish` gets each output's element, while the loops over its axes are open."""

    def shape_of(argument: Argument) -> list[Value]:
        return [evaluate(dimension, sizes) for dimension in named_dims(spec, argument)]

    def given(tensor: Argument) -> Any:
        axes = named_dims(spec, tensor)
        return Array(tensor.name, shape_of(tensor), lambda index: read(tensor, index), axes)[()]

    arguments = {tensor.name: given(tensor) for tensor in spec.public.tensors}
    arguments |= {scalar.name: value for scalar, value in zip(spec.scalars, scalars, strict=True)}
    arguments |= dict.fromkeys(spec.absent) | dict(spec.parameters)
    returned = function(**arguments)
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) != len(spec.outputs) or returned is None:
        names = ", ".join(output.name for output in spec.outputs)
        count = 0 if returned is None else len(results)
        raise TypeError(f"{spec.name}: expected it to return ({names}), got {count} results")
    finished = []
    for output, result in zip(spec.outputs, results, strict=True):
        shape, dims = shape_of(output), named_dims(spec, output)
        element = _element(f"the result '{output.name}[{', '.join(dims)}]'", result, shape)
        with opened((0, size) for size in shape) as loops:
            value = current().value(element(*(loop.index for loop in loops)))
            finished.append(finish(output, loops, value))
    return finished


def _element(what: str, result: Any, shape: Sequence[Value]) -> Callable[..., Value]:
    if isinstance(result, Array):
        if result.ndim != len(shape):
            raise TypeError(f"{what} is an array of {result.ndim} dimensions")
        current().check_shape(what, result.shape, shape)
        return lambda *index: result[index]
    if not callable(result):
        if shape:
            raise TypeError(f"{what} is one value. Return an array, or a function of its indices.")
        return lambda: result
    try:
        inspect.signature(result).bind(*shape)
    except TypeError:
        raise TypeError(f"{what} needs a function of {len(shape)} indices") from None
    return result  # type: ignore[no-any-return]
