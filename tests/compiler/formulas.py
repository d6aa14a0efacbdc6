"""Makes an operator from a function, to keep the tests short."""

import re

import pytest
import torch

import halide_torch as ht

hl = pytest.importorskip("halide")


def operator(signature, types=(), scalars=(), **options):
    """The function takes the generator, whose buffers are named as in the signature.

    `scalars` has its InputScalars and GeneratorParams, by name.
    """
    inputs, outputs = (re.findall(r"(\w+)\[", side) for side in signature.split("->"))
    members = {name: hl.InputBuffer(dict(types).get(name), None) for name in inputs} | dict(scalars)
    members |= {name: hl.OutputBuffer(dict(types).get(name), None) for name in outputs}

    def decorate(generate):
        written = type(generate.__name__, (), members | {"generate": generate})
        return ht.operator(signature, **options)(hl.generator(name=generate.__name__)(written))

    return decorate


def gradients(function, *tensors):
    """Of the sum of the result."""
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return torch.autograd.grad(function(*leaves).sum(), wanted)


def program_of(op, path=(), dtype="float32"):
    from halide_torch._compiler.autodiff.derivatives import derivative
    from halide_torch._compiler.frontend.reading import read

    program = read(op._declaration, False, dtype, hl.get_host_target(), 1).program
    return derivative(program, op._declaration.spec, path, False)


def text_of(op):
    from halide_torch._compiler.ir.printer import program_text

    return program_text(program_of(op))
