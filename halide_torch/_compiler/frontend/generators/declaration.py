"""Reads an operator's arguments from its generator's members."""

from typing import Any

import halide as hl

from ...._spec.operators import POINTWISE, Argument, OperatorSpec
from ...._spec.signature import Signature
from ...binding import hooks
from ...binding.dtypes import TYPES


def check_generator(generator: Any, context: str) -> None:
    if not hooks.generator_name(generator):
        raise TypeError(f"{context} needs an @hl.generator class, got {generator!r}")
    if generator.configure is not hl.Generator.configure:
        raise TypeError(f"{generator.__name__}: configure() is not supported; declare the buffers")


def arguments_of(
    generator: Any, signature: Signature
) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
    inputs: list[Argument] = []
    outputs: list[Argument] = []
    members = hooks.declared_members(generator)
    for side, kind in ((signature.inputs, hl.InputBuffer), (signature.outputs, hl.OutputBuffer)):
        declared = [name for name, (member, _, _) in members.items() if isinstance(member, kind)]
        for name in side:
            if name not in declared:
                problem = f"the generator has no {kind.__name__} '{name}', only {declared}"
                signature.fail(problem, name)
        for name in declared:
            if name not in side:
                signature.fail(f"the generator's {kind.__name__} '{name}' is missing", name)
        if declared != list(side):
            misplaced = next(a for a, b in zip(side, declared, strict=True) if a != b)
            signature.fail(f"the generator's order is {', '.join(declared)}", misplaced)

    for name, (member, halide_type, rank) in members.items():
        dims = (signature.inputs | signature.outputs).get(name)
        if dims == POINTWISE and rank != -1:
            signature.fail(f"[...] needs '{name}' declared with None dimensions, not {rank}", name)
        if dims is not None and dims != POINTWISE and rank not in (-1, len(dims)):
            problem = f"'{name}' has {len(dims)} dimensions here and {rank} in the generator"
            signature.fail(problem, name)
        dtype = None if halide_type is None else _dtype_of(name, halide_type, dims is None)
        if signature.dtypes.get(name, dtype) != dtype:
            signature.fail(f"the generator declares '{name}' as {dtype}", name)
        is_output = isinstance(member, hl.OutputBuffer)
        argument = Argument(
            name, dims, dtype, name in signature.batched, name in signature.optional
        )
        (outputs if is_output else inputs).append(argument)
    return tuple(inputs), tuple(outputs)


def _dtype_of(name: str, halide_type: Any, scalar: bool) -> str:
    for dtype, candidate in TYPES.items():
        if candidate == halide_type and not (scalar and dtype == "float16"):
            return dtype
    advice = "float32" if scalar else "None, which takes half types and computes in float32"
    raise ValueError(f"'{name}' cannot be declared as {halide_type}; use {advice}")


def backward_members(spec: OperatorSpec) -> tuple[dict[str, Argument], dict[str, Argument]]:
    """The inputs and outputs of a hand-written backward generator."""
    upstream = {f"d_{output.name}": output for output in spec.outputs if output.floating}
    gradients = {f"d_{tensor.name}": tensor for tensor in spec.tensors if tensor.floating}
    return {argument.name: argument for argument in spec.inputs} | upstream, gradients


def check_backward(backward: Any, spec: OperatorSpec) -> None:
    check_generator(backward, f"{spec.name}: backward, unless None or False,")
    inputs, outputs = backward_members(spec)
    members = hooks.declared_members(backward)
    if list(members) != [*inputs, *outputs]:
        raise ValueError(
            f"{spec.name}: the backward generator must declare the inputs {list(inputs)} and the "
            f"outputs {list(outputs)}, got {list(members)}"
        )
    for name, (_, halide_type, rank) in members.items():
        expected = (inputs | outputs)[name]
        if halide_type is not None and _dtype_of(name, halide_type, False) != expected.dtype:
            raise ValueError(f"{spec.name}: '{name}' must have the type of '{expected.name}'")
        if expected.dims is not None and rank not in (-1, len(expected.dims)):
            raise ValueError(f"{spec.name}: '{name}' must have the rank of '{expected.name}'")
