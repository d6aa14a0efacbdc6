"""`name_out`: a pointwise operator that writes into a tensor, and records no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..execute.layout import is_dense, may_overlap_partly, repeats_elements
from ..execute.validation import check_layout, check_storage, describe_results, dtype_of
from .batching import with_leading_batch
from .definition import OpDefinition, schema_arguments
from .ops import Ops


def check_out(
    operator: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    check_layout(operator, "out", out)
    for what, expected, got in (
        ("shape", list(shape), list(out.shape)),
        ("dtype", dtype, out.dtype),
        ("device", device, out.device),
    ):
        if expected != got:
            raise RuntimeError(f"{operator}: expected 'out' to have {what} {expected}, got {got}")
    if repeats_elements(out):
        raise RuntimeError(
            f"{operator}: expected each element of 'out' to have memory of its own, got strides "
            f"{list(out.stride())}; clone() it first"
        )


def define_out_variant(ops: Ops) -> internals.Op:
    spec, operator = ops.spec, ops.owner
    name = f"{spec.name}_out.{spec.overload}".removesuffix(".")
    schema = f"({schema_arguments(spec.inputs)}, Tensor(a!) out) -> ()"
    definition = OpDefinition(operator.namespace, name, schema)

    def validate(tensors: Sequence[Tensor], out: Tensor) -> None:
        results = describe_results(spec, tensors)
        dtype = dtype_of(spec.outputs[0], results.dtype)
        check_out(spec.name, out, results.shapes[0], dtype, results.device)

    def real(*arguments: Any) -> None:
        (tensors, scalars), out = operator.split(arguments[:-1]), arguments[-1]
        if ops.owner.write_planned(out, *arguments[:-1]):
            return
        executor = ops.owner.executor
        validate(tensors, out)
        check_storage(spec.name, "out", out)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{spec.name}: 'out' is an inference tensor, outside inference mode")
        tangled = False
        for argument, tensor in zip(spec.tensors, tensors, strict=True):
            if may_overlap_partly(tensor, out):
                if is_dense(tensor) and is_dense(out):
                    raise RuntimeError(
                        f"{spec.name}: expected 'out' to be '{argument.name}' itself or apart from "
                        "it, but they partly overlap; clone() one of them"
                    )
                tangled = True  # Like x[::2] and x[1::2], they may or may not share elements.
        if tangled or not executor.run_into(out, tensors, scalars):
            out.copy_(executor.run(tensors, scalars)[0])
        # The dispatcher does not, and backward would use an overwritten tensor unawares.
        torch.autograd.graph.increment_version(out)

    def fake(*arguments: Any) -> None:
        validate(operator.split(arguments[:-1])[0], arguments[-1])

    def vmap(dims: Sequence[int | None], *arguments: Any) -> None:
        if dims[-1] is None:
            raise RuntimeError(f"{spec.name}: under vmap, 'out' must be batched if an input is")
        (tensors, scalars), out = operator.split(arguments[:-1]), arguments[-1].movedim(dims[-1], 0)
        if all(dim is None for dim in dims[:-1]):
            tensors, dims = (
                [tensors[0].expand(len(out), *tensors[0].shape), *tensors[1:]],
                [0, *dims[1:]],
            )
        definition.op(
            *operator.join(with_leading_batch(spec, tensors, scalars, dims[:-1]), scalars), out
        )

    def functionalize(*arguments: Any) -> None:
        with torch.no_grad():
            fake(*arguments)
            arguments[-1].copy_(operator.op(*arguments[:-1]))

    def skip_autograd(keyset: Any, *arguments: Any) -> None:
        internals.redispatch_below_autograd(definition.op, keyset, arguments)

    definition.implement(real, fake, vmap)
    definition.library.impl(name, functionalize, "Functionalize")
    definition.library.impl(name, skip_autograd, "Autograd", with_keyset=True)
    return definition.op
