"""Checks a derived gradient against finite differences, since Halide's can be silently wrong."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import halide as hl
import numpy as np

from .._signature import evaluate
from .._spec import Argument, DerivativePath, masked
from . import halide_internals
from .algorithm import Algorithm, build_algorithm, gradient_refusal, underivable
from .cache import Cache, digest
from .declaration import Declaration
from .kernel import fingerprint
from .placement import Placement

# Between them they suit log, sqrt, asin, acosh and most thresholds.
_DOMAINS = ((-2.0, 2.0), (0.1, 0.9), (1.1, 4.0), (-0.9, -0.1), (-60.0, 60.0), (60.0, 300.0))
# A smaller step is less likely to cross a kink; a larger one survives float32 stages.
_STEPS = (1e-6, 1e-8, 1e-4, 1e-3, 1e-2)
_MOST_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Example:
    """A real call, which is sure to satisfy the generator's demands on sizes and scalars."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    scalars: tuple[float, ...] = ()


def derived_steps(declaration: Declaration, path: DerivativePath) -> list[DerivativePath]:
    """The derivatives on the way to `path` that come from Halide's autodiff."""
    return [path[:order] for order in range(2 if declaration.backward else 1, len(path) + 1)]


def verify(declaration: Declaration, path: DerivativePath, cache: Cache, example: Example) -> None:
    """Raises a Refusal unless the last step of `path` is right."""
    target = hl.get_host_target().with_feature(hl.TargetFeature.StrictFloat)
    try:
        primal = build_algorithm(declaration, path[:-1], "float64", target)
    except hl.HalideError:  # Some of Halide, such as erf, takes float32 alone.
        primal = build_algorithm(declaration, path[:-1], "float32", target)
    adjoint = build_algorithm(declaration, path, primal.dtype, target)
    tensors = masked(primal.spec.tensors, path[-1])

    def check(_: object) -> None:
        forward = _Compiled(primal, target)
        try:
            backward = _Compiled(adjoint, target)
        except hl.HalideError as error:
            raise underivable(tensors, error) from None
        with np.errstate(all="ignore"):
            for position, tensor in enumerate(tensors):
                if problem := _find_problem(forward, backward, tensor, position, example):
                    raise gradient_refusal(f"'{tensor.name}'", problem)

    prints = [fingerprint(hl.Pipeline(algorithm.outputs)) for algorithm in (primal, adjoint)]
    cache.get(f"verified_{digest(adjoint.spec, *prints)}", check)


class _Compiled:
    def __init__(self, algorithm: Algorithm, target: Any) -> None:
        self.algorithm, self.spec = algorithm, algorithm.spec
        placement = Placement(algorithm.outputs, algorithm.values)
        for name in placement.stored:
            placement.funcs[name].compute_root()
        pipeline = hl.Pipeline(algorithm.outputs)
        for condition, message in algorithm.requirements:
            pipeline.add_requirement(condition, *message)
        parameters = map(halide_internals.as_argument, (*algorithm.buffers, *algorithm.scalars))
        self._run = pipeline.compile_to_callable(list(parameters), target)

    def shape(self, argument: Argument, sizes: Mapping[str, int]) -> list[int]:
        return [evaluate(dimension, sizes) for dimension in self.algorithm.dims(argument)]

    def __call__(
        self, tensors: list[Any], scalars: list[Any], sizes: Mapping[str, int]
    ) -> list[Any]:
        dtype = self.algorithm.dtype
        tensors = [
            t.astype(a.dtype or dtype) for t, a in zip(tensors, self.spec.tensors, strict=True)
        ]
        outputs = [np.zeros(self.shape(o, sizes), o.dtype or dtype) for o in self.spec.outputs]
        self._run(*map(hl.Buffer, tensors), *scalars, *map(hl.Buffer, outputs))
        return outputs


def _size_choices(symbols: list[str], example: Example) -> Iterator[dict[str, int]]:
    for first, step in ((5, 1), (8, 0), (2, 1), (1, 0), (19, -1), (16, 0), (36, 0)):
        yield {symbol: max(first + step * (i % 5), 1) for i, symbol in enumerate(symbols)}
    if example.sizes:
        yield {symbol: min(example.sizes[symbol], 32) for symbol in symbols}
        yield dict(example.sizes)


def _find_problem(
    primal: _Compiled, adjoint: _Compiled, tensor: Argument, position: int, example: Example
) -> str | None:
    random = np.random.default_rng(0)
    confirmed = False
    choices = _size_choices(list(adjoint.algorithm.extents), example)
    for sizes, (number, domain) in itertools.product(choices, enumerate(_DOMAINS)):
        shapes = [adjoint.shape(argument, sizes) for argument in adjoint.spec.tensors]
        elements = max(int(np.prod(shape)) for shape in shapes)
        if any(size < 1 for shape in shapes for size in shape):
            continue
        if confirmed and elements > _MOST_ELEMENTS // (1 + 7 * bool(number)):
            continue
        indices = max(sizes.values(), default=2) if number % 2 else min(sizes.values(), default=2)
        tensors = [
            _sample(random, argument, shape, domain, indices)
            for argument, shape in zip(adjoint.spec.tensors, shapes, strict=True)
        ]
        scalars = [_sample(random, s, [], domain, 4).item() for s in adjoint.spec.scalars]
        for candidate in (scalars, list(example.scalars))[: 1 + bool(example.scalars)]:
            try:
                verdict = _compare(primal, adjoint, tensor, position, tensors, candidate, sizes)
            except hl.HalideError:  # Such as a size that the generator cannot take.
                continue
            if isinstance(verdict, str):
                return verdict
            confirmed |= verdict
    return None if confirmed else "no sample input let it be checked against finite differences"


def _sample(
    random: Any, argument: Argument, shape: list[int], domain: tuple[float, float], indices: int
) -> Any:
    if argument.floating:
        return random.uniform(*domain, shape).astype(argument.dtype or "float64")
    limit = 2 if argument.dtype == "bool" else min(indices, 127)
    return random.integers(0, limit, shape).astype(argument.dtype)


def _compare(
    primal: _Compiled,
    adjoint: _Compiled,
    tensor: Argument,
    position: int,
    tensors: list[Any],
    scalars: list[Any],
    sizes: Mapping[str, int],
) -> bool | str:
    """Compares slopes along a random direction: True if equal, False if the sample cannot tell."""
    random = np.random.default_rng(1)
    count, index = len(primal.spec.tensors), primal.spec.tensors.index(tensor)

    def outputs_at(point: Any) -> list[Any]:
        outputs = primal([*tensors[:index], point, *tensors[index + 1 : count]], scalars, sizes)
        return [output.astype(np.float64) for output in outputs if output.dtype.kind == "f"]

    # Whatever lies outside the function's domain is left out.
    upstream = [
        np.asarray(random.normal(size=output.shape) * np.isfinite(output), given.dtype)
        for output, given in zip(outputs_at(tensors[index]), tensors[count:], strict=True)
    ]
    gradient = adjoint(tensors[:count] + upstream, scalars, sizes)[position]
    direction = np.where(np.isfinite(gradient), random.normal(size=gradient.shape), 0)
    terms = np.where(direction != 0, gradient * direction, 0)
    if not direction.any() or not any(weights.any() for weights in upstream):
        return False

    derived, size = terms.sum(), np.linalg.norm(terms)
    weights = np.concatenate([each.ravel() for each in upstream])

    def weighted_outputs(step: float) -> Any:
        outputs = outputs_at(np.asarray(tensors[index] + step * direction, gradient.dtype))
        return np.where(weights != 0, np.concatenate([o.ravel() for o in outputs]) * weights, 0)

    flat, differences = False, []
    for step in _STEPS:
        ahead, behind = weighted_outputs(step), weighted_outputs(-step)
        parts = (ahead - behind) / (2 * step)
        error, scale = abs(parts.sum() - derived), max(size, np.linalg.norm(parts))
        rounding = 1e-14 * (1 + np.linalg.norm(ahead)) / step
        if scale == 0:
            flat = True  # Or the step was lost in a float32 stage, which a larger one will show.
        elif error <= max(1e-4, step / 2) * scale < np.inf:
            return True
        elif error > rounding:
            differences.append(parts)
    # Differences that two steps agree on are neither rounding noise nor a kink.
    for parts, other in itertools.combinations(differences, 2):
        slope = parts.sum()
        if np.linalg.norm(parts - other) < 1e-2 * min(abs(slope - derived), np.linalg.norm(parts)):
            return f"Halide derived a slope of {derived:.6g}, finite differences {slope:.6g}"
    return flat
