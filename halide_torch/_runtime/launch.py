"""Hands tensors to a kernel, copying only those that it cannot take as they are."""

import functools
import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._spec.operators import OperatorSpec, Table
from .kernels import Kernel
from .layout import broadcast_strides, span
from .validation import dtype_of, is_number

_MOST_ELEMENTS = 2**31 - 1
VECTOR_BYTES = 16


def check_storage(operator: str, name: str, tensor: Tensor, elements: int) -> None:
    """`elements` is the tensor's span."""
    needed = (tensor.storage_offset() + elements) * tensor.element_size()
    if elements and needed > (held := tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"{operator}: expected {needed} bytes of storage for '{name}', but it has {held}; "
            "was it resized or freed?"
        )


def launch(
    spec: OperatorSpec,
    kernel: Kernel,
    dtype: torch.dtype,
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    outputs: Sequence[Tensor],
) -> None:
    """`dtype` is the kernel's, and the outputs have it. Extra leading dimensions are batches."""
    device = outputs[0].device
    index = device.index if device.type == "cuda" else -1
    if device.type == "cpu":
        prefer_huge_pages(outputs)
    if kernel.traits.atomic:
        _alert_nondeterministic(spec.name)
    dtypes = [dtype_of(argument, dtype) for argument in spec.tensors]
    if spec.strided and not kernel.tables:
        failure = _launch_strided(kernel, dtypes, tensors, scalars, outputs, index)
    else:
        tensors = [t.to(device, d) for t, d in zip(tensors, dtypes, strict=True)]
        run = _launch_flattened if spec.pointwise else _launch_batches
        failure = run(spec, kernel, tensors, scalars, outputs, index)
        if failure and failure[0] == _C.Cause.REJECTED_SIZES and kernel.fallback:
            failure = run(spec, kernel.fallback, tensors, scalars, outputs, index)
    raise_failure(spec.name, failure)


def raise_failure(operator: str, failure: "_C.Failure") -> None:
    if failure:
        cause, message = failure
        error = torch.OutOfMemoryError if cause == _C.Cause.OUT_OF_MEMORY else RuntimeError
        raise error(f"{operator}: {message}")


def prefer_huge_pages(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        elements = tensor.numel() if tensor.is_contiguous() else span(tensor)
        _C.prefer_huge_pages(tensor.data_ptr(), elements * tensor.element_size())


def _launch_strided(
    kernel: Kernel,
    dtypes: Sequence[torch.dtype],
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    outputs: Sequence[Tensor],
    index: int,
) -> "_C.Failure":
    shape, device = outputs[0].shape, outputs[0].device
    present = {output.dtype for output in outputs}
    present |= {d for t, d in zip(tensors, dtypes, strict=True) if not is_number(t)}
    converted: list[Tensor] = []  # Keeps them alive.
    inputs: list[_C.Memory | float] = []
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        differs = tensor.dtype != dtype or tensor.device != device
        if differs and is_number(tensor) and dtype in present and dtype.is_floating_point:
            inputs.append(float(tensor))  # By value, so it is not rounded to a half type first.
        else:
            converted.append(tensor.to(device, dtype) if differs else tensor)
            inputs.append(
                (converted[-1].data_ptr(), shape, broadcast_strides(converted[-1], shape))
            )
    written = [(output.data_ptr(), shape, output.stride()) for output in outputs]
    return kernel.native.launch_pointwise(inputs, scalars, written, index)


def _launch_flattened(
    spec: OperatorSpec,
    kernel: Kernel,
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    outputs: Sequence[Tensor],
    index: int,
) -> "_C.Failure":
    """A pointwise operator with a schedule of its own sees one dense dimension."""
    shape, strides = outputs[0].shape, outputs[0].stride()
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    flat = [tensor.expand(shape).permute(order).reshape(-1) for tensor in tensors]
    flat_outputs = [output.permute(order).view(-1) for output in outputs]
    return _launch_batches(spec, kernel, flat, scalars, flat_outputs, index)


def _launch_batches(
    spec: OperatorSpec,
    kernel: Kernel,
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    outputs: Sequence[Tensor],
    index: int,
) -> "_C.Failure":
    batch = outputs[0].shape[: outputs[0].dim() - len(spec.outputs[0].dims or ())]
    names = [argument.name for argument in (*spec.tensors, *spec.outputs)]
    tables = [_memory(spec.name, "a table", _on_device(table, index)) for table in kernel.tables]
    for place in itertools.product(*map(range, batch)):
        inputs = [_acceptable(tensor[place] if place else tensor, kernel) for tensor in tensors]
        targets = [output[place] if place else output for output in outputs]
        # Within a batch, an item's address may not suit a vectorized CUDA kernel.
        written = [_acceptable(target, kernel) for target in targets]
        memory = [
            _memory(spec.name, name, tensor)
            for name, tensor in zip(names, (*inputs, *written), strict=True)
        ]
        read, rest = memory[: len(inputs)], memory[len(inputs) :]
        if failure := kernel.native.launch([*read, *tables, *scalars, *rest], index):
            return failure
        for target, result in zip(targets, written, strict=True):
            if result is not target:
                target.copy_(result)
    return None


@functools.cache
def _on_device(table: Table, index: int) -> Tensor:
    """The copy waits for the stream, so any stream may read the result."""
    elements = torch.frombuffer(bytearray(table.contents()), dtype=getattr(torch, table.dtype))
    return elements.view(table.shape).to(f"cuda:{index}")


def takes_as_is(kernel: Kernel, tensor: Tensor) -> bool:
    if kernel.traits.aligned:
        return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0
    sparse_rows = tensor.dim() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    return not (kernel.traits.unit_stride and sparse_rows) and span(tensor) <= _MOST_ELEMENTS


def _acceptable(tensor: Tensor, kernel: Kernel) -> Tensor:
    if takes_as_is(kernel, tensor):
        return tensor
    if kernel.traits.aligned:
        return _dense_copy(tensor)
    # Outer dimensions that are broadcast stay so: the gradient of a sum needs just one row.
    outer = [slice(None) if stride else slice(1) for stride in tensor.stride()[:-1]]
    return _dense_copy(tensor[tuple(outer)]).expand(tensor.shape)


def _dense_copy(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if copy.device.type == "cpu":
        prefer_huge_pages([copy])
    return copy.copy_(tensor)


def _memory(operator: str, name: str, tensor: Tensor) -> "_C.Memory":
    if max(tensor.numel(), *tensor.shape, 0) > _MOST_ELEMENTS:
        raise RuntimeError(
            f"{operator}: expected fewer than 2**31 elements in '{name}', got {list(tensor.shape)}"
        )
    return tensor.data_ptr(), tensor.shape, kernel_strides(tensor)


def kernel_strides(tensor: Tensor) -> list[int]:
    """Torch leaves a stride arbitrary where it cannot matter, and Halide checks it anyway."""
    strides, dense = [], 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        strides.append(stride if size > 1 and tensor.numel() else dense)
        dense *= max(size, 1)
    return strides[::-1]


def _alert_nondeterministic(operator: str) -> None:
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        f"{operator}: this CUDA kernel sums with atomics and does not have a deterministic "
        "implementation, but you set 'torch.use_deterministic_algorithms(True)'"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
