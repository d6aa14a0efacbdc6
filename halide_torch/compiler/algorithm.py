"""Builds an operator, or a derivative of it, as unscheduled Halide Funcs."""

import contextlib
import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import halide as hl

from .._signature import evaluate
from .._spec import Argument, DerivativePath, OperatorSpec, masked
from . import dtypes, halide_internals
from .corrections import corrected_derivatives
from .declaration import Declaration, backward_members
from .errors import BuildError, Refusal
from .stages import conditions_noted, stages_of
from .tuple_updates import simultaneous_tuple_updates

_INT32_MAX = 2**31 - 1
_INDEX_LIMIT = 2**30


@dataclass
class Algorithm:
    spec: OperatorSpec  # Of the derivative.
    dtype: str
    rank: int  # Of a pointwise operator's buffers.
    buffers: list[Any] = field(default_factory=list)
    # In a strided kernel, each buffer's stand-in for a Python number: a flag and the value.
    numbers: list[tuple[Any, Any]] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # A Func that reads each buffer.
    scalars: list[Any] = field(default_factory=list)
    extents: dict[str, Any] = field(default_factory=dict)  # The signature's symbols.
    outputs: list[Any] = field(default_factory=list)
    requirements: list[tuple[Any, list[Any]]] = field(default_factory=list)
    instance: Any = None  # The generator that defined the outputs, unless they are derived.

    @property
    def strided(self) -> bool:
        return bool(self.numbers)

    def constrain(self, buffer: Any, argument: Argument) -> None:
        """Tells Halide what the run time has checked."""
        for index in range(buffer.dimensions()):
            buffer.dim(index).set_min(0)
        for index, dimension in enumerate(reversed(self.dims(argument))):
            if dimension in self.extents or dimension.isdigit():
                buffer.dim(index).set_extent(evaluate(dimension, self.extents))
            elif dimension.isidentifier():
                self.extents[dimension] = buffer.dim(index).extent()

    def dims(self, argument: Argument) -> tuple[str, ...]:
        if self.spec.pointwise:
            return tuple(f"D{index}" for index in range(self.rank))
        return argument.dims or ()


def build_algorithm(
    declaration: Declaration,
    path: DerivativePath,
    dtype: str,
    target: Any,
    *,
    strided_rank: int | None = None,
    keep_schedule: bool = False,
) -> Algorithm:
    """`keep_schedule` keeps what a generator's generate() schedules, if no derivative follows."""
    spec = declaration.spec
    algorithm = Algorithm(spec.derivative(path), dtype, strided_rank or 1)
    seen = [_add_tensor(algorithm, tensor, bool(strided_rank)) for tensor in algorithm.spec.tensors]
    for scalar in spec.scalars:
        algorithm.scalars.append(hl.Param(dtypes.compute_type(scalar.dtype or dtype), scalar.name))

    generator, written_order = declaration.generator, 0
    inputs = {argument.name: argument for argument in spec.inputs}
    outputs = {argument.name: argument for argument in spec.outputs}
    if path and declaration.backward:
        generator, written_order = declaration.backward, 1
        inputs, outputs = backward_members(spec)
    tensors, scalars = iter(seen), iter(algorithm.scalars)
    members = {name: next(scalars if a.dims is None else tensors) for name, a in inputs.items()}
    funcs = {
        name: hl.Func([dtypes.compute_type(a.dtype or dtype)], len(algorithm.dims(a)), name)
        for name, a in outputs.items()
    }
    derived = len(path) > written_order
    with contextlib.ExitStack() as adjustments:
        adjustments.enter_context(simultaneous_tuple_updates())
        adjustments.enter_context(conditions_noted())
        if derived or not keep_schedule:
            adjustments.enter_context(halide_internals.scheduling_ignored())
        if derived:
            adjustments.enter_context(corrected_derivatives())
        instance = halide_internals.run_generator(generator, target, members | funcs)
    for name, func in funcs.items():
        if not func.defined():
            raise BuildError(f"generate() does not define the output '{name}'")
    if strided_rank:
        _check_pointwise(list(funcs.values()), algorithm)

    algorithm.instance = None if derived else instance
    algorithm.requirements = halide_internals.requirements(instance)
    algorithm.requirements += _index_limits(algorithm.scalars, list(funcs.values()))
    algorithm.outputs = list(funcs.values())
    if written_order:
        algorithm.outputs = [funcs[f"d_{tensor.name}"] for tensor in masked(spec.tensors, path[0])]
    for order in range(written_order, len(path)):
        algorithm.outputs = _differentiate(algorithm, spec.derivative(path[:order]), path[order])
    return algorithm


def _index_limits(scalars: list[Any], outputs: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Halide assumes that its 32-bit indices never overflow, and reads out of bounds if they do."""
    integers = [s for s in scalars if s.type().bits() >= 32 and not s.type().is_float()]
    if not integers:
        return []
    in_indices: set[str] = set()
    for stage in itertools.chain(*stages_of(outputs).values()):
        written = re.findall(r"\w+", " ".join(stage.place))
        in_indices.update(written, *(call.sources for call in stage.calls))
    return [
        (
            (hl.f64(scalar) > -_INDEX_LIMIT) & (hl.f64(scalar) < _INDEX_LIMIT),
            [f"'{scalar.name()}' is part of an index, so it must lie within 2**30 of zero"],
        )
        for scalar in integers
        if scalar.name() in in_indices
    ]


def _add_tensor(algorithm: Algorithm, tensor: Argument, strided: bool) -> Any:
    """Returns what the generator sees of it."""
    dtype = tensor.dtype or algorithm.dtype
    buffer = hl.ImageParam(dtypes.storage_type(dtype), len(algorithm.dims(tensor)), tensor.name)
    algorithm.constrain(buffer, tensor)
    algorithm.buffers.append(buffer)
    if not strided:
        algorithm.values.append(hl.Func(buffer))
        return buffer
    is_number = hl.Param(hl.Bool(), f"{tensor.name}_is_number")
    number = hl.Param(dtypes.compute_type(dtype), f"{tensor.name}_number")
    value = hl.Func(f"{tensor.name}_value")
    value[hl._] = hl.select(is_number, number, dtypes.load(buffer[hl._], dtype))
    algorithm.numbers.append((is_number, number))
    algorithm.values.append(value)
    return value


def _check_pointwise(outputs: list[Any], algorithm: Algorithm) -> None:
    """The launcher reorders, merges and splits dimensions, so coordinates mean nothing."""
    implicit = ", ".join(f"_{index}" for index in range(algorithm.rank))
    for name, stages in stages_of(outputs).items():
        for stage in stages:
            rest = stage.text.replace(f"{implicit})", ")")
            indexed = [c for c in stage.calls if c.callee in {v.name() for v in algorithm.values}]
            if re.search(r"(?<![\w$])_\d", rest) or any(
                ", ".join(call.arguments) != implicit for call in indexed
            ):
                raise BuildError(
                    f"'{name}' uses coordinates, but an operator with a [...] signature must "
                    "index its buffers with hl._ alone; name the dimensions instead"
                )


def _differentiate(algorithm: Algorithm, spec: OperatorSpec, mask: int) -> list[Any]:
    """The gradients of `algorithm.outputs`, which `spec` describes, for the masked tensors."""
    upstream = iter(algorithm.values[len(spec.tensors) :])
    adjoints = []
    for output, argument in zip(algorithm.outputs, spec.outputs, strict=True):
        if not argument.floating:
            continue
        gradient = next(upstream)
        if algorithm.strided:
            # Halide clamps each index to these bounds, and can fold the widest away.
            lasts = [_INT32_MAX] * algorithm.rank
        else:
            extents = [evaluate(dim, algorithm.extents) for dim in algorithm.dims(argument)][::-1]
            lasts = [extent - 1 for extent in extents]
            gradient = _zero_padded(gradient, extents)
        try:
            # A Range's "extent" is taken here as the offset of its last element.
            bounds = [hl.Range(0, last) for last in lasts]
            adjoints.append(hl.propagate_adjoints(output, gradient, bounds))
        except hl.HalideError as error:
            raise underivable(masked(spec.tensors, mask), error) from None

    gradients = []
    for value in masked(algorithm.values, mask):
        parts = [part for adjoint in adjoints if (part := adjoint[value]).defined()]
        point = [hl.Var(f"x{index}") for index in range(value.dimensions())]
        terms = [part[tuple(point)] for part in parts] or [hl.cast(value.type(), 0)]
        total = hl.Func(f"d_{value.name()}")
        total[tuple(point)] = sum(terms[1:], terms[0])
        gradients.append(total)
    return gradients


def _zero_padded(func: Any, extents: list[Any]) -> Any:
    if not extents:
        return func
    bounds = [hl.Range(0, extent) for extent in extents]
    return hl.BoundaryConditions.constant_exterior(func, hl.cast(func.type(), 0), bounds)


def underivable(tensors: list[Argument], error: Exception) -> Refusal:
    names = ", ".join(f"'{tensor.name}'" for tensor in tensors)
    return gradient_refusal(names, f"Halide cannot derive it ({str(error).strip()})")


def gradient_refusal(inputs: str, problem: str) -> Refusal:
    return Refusal(
        f"no gradient for {inputs}: {problem}. Halide's autodiff mishandles strided, repeated and "
        "unbounded indices, scans, Tuples, RDom.where, random numbers, mux and fast_log. "
        "Clamp the index (hl.clamp), use ht.math, or pass backward= with a hand-written "
        "generator. The forward pass still works."
    )
