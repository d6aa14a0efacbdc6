"""Checks a derivative against finite differences, before it goes into a library for others."""

import itertools
from collections.abc import Iterator
from typing import Any

import halide as hl
import numpy as np

from ..._spec.operators import Argument, DerivativePath, masked
from ..errors import Refusal
from ..frontend.declaration import Declaration
from ..ir.printer import program_text
from .cache import Cache, digest
from .interpreter import Interpreter
from .kernels import compiler_version

# Between them they suit log, sqrt, asin, acosh and most thresholds.
_DOMAINS = ((-2.0, 2.0), (0.1, 0.9), (1.1, 4.0), (-0.9, -0.1), (-60.0, 60.0), (60.0, 300.0))
# A smaller step is less likely to cross a kink; a larger one survives float32 stages.
_STEPS = (1e-6, 1e-8, 1e-4, 1e-3, 1e-2)
_MOST_ELEMENTS = 1 << 18


def verify(declaration: Declaration, path: DerivativePath, cache: Cache) -> None:
    """Raises a Refusal if the last step of `path` has no derivative, or gives a wrong one."""
    try:
        primal = Interpreter(declaration, path[:-1], "float64")
    except hl.HalideError:  # Some of Halide, such as erf, takes float32 alone.
        primal = Interpreter(declaration, path[:-1], "float32")
    adjoint = Interpreter(declaration, path, primal.interface.dtype)

    def check(_: object) -> None:
        if any(stage.extern for stage in primal.program.stages.values()):
            return  # Its functions are not linked yet.
        with np.errstate(all="ignore"):
            for position, tensor in enumerate(masked(primal.spec.tensors, path[-1])):
                if problem := _find_problem(primal, adjoint, tensor, position):
                    raise Refusal(
                        f"no gradient for '{tensor.name}': {problem}. Pass backward= with a "
                        "hand-written generator. The forward pass still works."
                    )

    cache.get(f"verified_{digest(compiler_version(), program_text(adjoint.program))}", check)


def _size_choices(symbols: list[str]) -> Iterator[dict[str, int]]:
    for first, step in ((5, 1), (8, 0), (2, 1), (1, 0), (19, -1), (16, 0), (36, 0)):
        yield {symbol: max(first + step * (i % 5), 1) for i, symbol in enumerate(symbols)}


def _find_problem(
    primal: Interpreter, adjoint: Interpreter, tensor: Argument, position: int
) -> str | None:
    random = np.random.default_rng(0)
    confirmed = False
    choices = _size_choices(list(adjoint.interface.extents))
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
        named = zip(adjoint.spec.scalars, scalars, strict=True)
        scalars = [sizes[s.name] if s.name in adjoint.spec.shape_ints else v for s, v in named]
        try:
            verdict = _compare(primal, adjoint, tensor, position, tensors, scalars)
        except hl.HalideError:  # Such as a size that the generator cannot take.
            continue
        if isinstance(verdict, str):
            return verdict
        confirmed |= verdict
    return None


def _sample(
    random: Any, argument: Argument, shape: list[int], domain: tuple[float, float], indices: int
) -> Any:
    if argument.floating:
        return random.uniform(*domain, shape).astype(argument.dtype or "float64")
    limit = 2 if argument.dtype == "bool" else min(indices, 127)
    return random.integers(0, limit, shape).astype(argument.dtype)


def _compare(
    primal: Interpreter,
    adjoint: Interpreter,
    tensor: Argument,
    position: int,
    tensors: list[Any],
    scalars: list[Any],
) -> bool | str:
    """Compares slopes along a random direction: True if equal, False if the sample cannot tell."""
    random = np.random.default_rng(1)
    count, index = len(primal.spec.tensors), primal.spec.tensors.index(tensor)

    def outputs_at(point: Any) -> list[Any]:
        outputs = primal([*tensors[:index], point, *tensors[index + 1 : count]], scalars)
        return [output.astype(np.float64) for output in outputs if output.dtype.kind == "f"]

    # Whatever lies outside the function's domain is left out.
    upstream = [
        np.asarray(random.normal(size=output.shape) * np.isfinite(output), given.dtype)
        for output, given in zip(outputs_at(tensors[index]), tensors[count:], strict=True)
    ]
    gradient = adjoint(tensors[:count] + upstream, scalars)[position]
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
            return f"the formula gave a slope of {derived:.6g}, finite differences {slope:.6g}"
    return flat
