"""The built-in pointwise operators by each route, with the eager expressions they must match."""

from typing import NamedTuple

import pytest
import torch

import halide_torch as ht

ops = torch.ops.halide_torch
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Operation(NamedTuple):
    ours: object
    eager: object
    arity: int

    def operands(self, *shape, device="cpu", dtype=torch.float64, requires_grad=False):
        return [
            torch.randn(shape, dtype=dtype).to(device).requires_grad_(requires_grad)
            for _ in range(self.arity)
        ]


def eager_muladd(a, b, c):
    return a * b + c


FUNCTIONS = {
    "add": Operation(ht.add, torch.add, 2),
    "mul": Operation(ht.mul, torch.mul, 2),
    "muladd": Operation(ht.muladd, eager_muladd, 3),
    "muladd_number": Operation(lambda a, b: ht.muladd(a, b, 0.5), lambda a, b: a * b + 0.5, 2),
}
OPS = {
    "ops.add": Operation(ops.add.default, torch.add, 2),
    "ops.mul": Operation(ops.mul.default, torch.mul, 2),
    "ops.muladd.Tensor": Operation(ops.muladd.Tensor, eager_muladd, 3),
    "ops.muladd": Operation(
        lambda a, b: ops.muladd.default(a, b, 0.5), lambda a, b: a * b + 0.5, 2
    ),
}
MODULES = {
    "Add_manual": Operation(ht.nn.Add("manual"), torch.add, 2),
    "Add_derived": Operation(ht.nn.Add("derived"), torch.add, 2),
    "MulAdd_manual": Operation(ht.nn.MulAdd("manual"), eager_muladd, 3),
    "MulAdd_derived": Operation(ht.nn.MulAdd("derived"), eager_muladd, 3),
}
CLASSES = {
    "AddFunction": Operation(ht.AddFunction.apply, torch.add, 2),
    "MulAddFunction": Operation(ht.MulAddFunction.apply, eager_muladd, 3),
}
EVERY_ROUTE = FUNCTIONS | OPS | MODULES | CLASSES


def each(operations):
    return pytest.mark.parametrize("operation", operations.values(), ids=operations.keys())


def gradients(function, operands):
    """The output, then each gradient for a fixed random upstream gradient."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    output = function(*leaves)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, leaves, upstream)


def significant_strides(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]
