"""Settles how a kernel takes a call's tensors, converting or copying only those that it must."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _C
from ..._spec.operators import TOO_NARROW, OperatorSpec, Table
from .kernels import Kernel
from .layout import broadcast_strides, span
from .validation import dtype_of, is_number

_MOST_ELEMENTS = 2**31 - 1
_VECTOR_BYTES = 16


class Step(NamedTuple):
    kernel: Kernel
    outputs: Sequence[int]


class RejectedSizes(RuntimeError):
    pass


class Launch:
    """Holds for every call whose tensors have the geometry of these.

    `outputs` show the results' layouts and may be on the meta device. `view` gives a tensor or an
    output, by its position among both, as the kernels' spec has it.
    """

    def __init__(
        self,
        spec: OperatorSpec,
        steps: Sequence[Step],
        dtype: torch.dtype,
        device: torch.device,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        view: Callable[[int, Tensor], Tensor],
    ) -> None:
        self._name, self._kernels, self._device = spec.name, [s.kernel for s in steps], device
        self._dtypes, self._view = [dtype_of(a, dtype) for a in spec.tensors], view
        self._shape, kernel = outputs[0].shape, self._kernels[0]
        self._strided = spec.strided and not kernel.is_flat
        self._flat = None
        if spec.pointwise and not self._strided:  # Its kernel sees one dense dimension.
            self._flat = sorted(range(outputs[0].dim()), key=lambda d: -outputs[0].stride()[d])
        present = {output.dtype for output in outputs}
        present |= {d for t, d in zip(tensors, self._dtypes, strict=True) if not is_number(t)}
        # By value, so that it is not rounded to a half type first.
        self._numbers = [
            self._strided
            and is_number(tensor)
            and (tensor.dtype, tensor.device) != (wanted, device)
            and wanted in present
            and wanted.is_floating_point
            for tensor, wanted in zip(tensors, self._dtypes, strict=True)
        ]
        self.prepared = self.prepare(tensors)
        self.takes_them_as_they_are = not any(k.traits.atomic for k in self._kernels) and all(
            ours.data_ptr() == given.data_ptr() and ours.dtype == given.dtype
            for ours, given in zip(self.prepared, tensors, strict=True)
        )

        names = [argument.name for argument in spec.tensors]
        inputs = [
            (self._described(name, tensor), tensor.element_size() * number)
            for name, tensor, number in zip(names, self.prepared, self._numbers, strict=True)
        ]
        results = [
            (
                (output.shape, output.stride()),
                self._described("a result", self._arranged(position, view(position, output))),
                torch.empty(0, dtype=output.dtype, device="meta"),
                span(output) * output.element_size(),
                kernel.traits.origins[position - len(tensors)] if kernel.traits.origins else (),
            )
            for position, output in enumerate(outputs, start=len(tensors))
        ]
        index = device.index if device.type == "cuda" else -1
        tables = [_on_device(table, index) for table in kernel.tables]
        self.native = _C.Plan(
            index,
            self._strided,
            inputs,
            [(table.data_ptr(), self._described("a table", table)) for table in tables],
            results,
            [(step.kernel.native, step.outputs) for step in steps],
            functools.partial(_fail, spec.name, device),
            tables,
        )

    def prepare(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if any(kernel.traits.atomic for kernel in self._kernels):
            _alert_nondeterministic(self._name)
        return [self._prepared(position, tensor) for position, tensor in enumerate(tensors)]

    def _prepared(self, position: int, tensor: Tensor) -> Tensor:
        if self._numbers[position]:
            return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double()
        tensor = tensor.to(self._device, self._dtypes[position])
        if self._strided:
            return tensor
        tensor = self._arranged(position, self._view(position, tensor))
        traits = [kernel.traits for kernel in self._kernels]
        if any(each.aligned for each in traits):
            fits = tensor.is_contiguous() and tensor.data_ptr() % _VECTOR_BYTES == 0
            return tensor if fits else _dense_copy(tensor)
        if any(each.vectors >> position & 1 for each in traits) and not _has_aligned_rows(tensor):
            return _with_dense_rows(tensor)
        layout = self._kernels[0].layout
        if layout and layout[position].packed and not is_packed(tensor):
            return _dense_copy(tensor)
        sparse_rows = tensor.dim() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1
        if (
            not (sparse_rows and any(t.unit_stride for t in traits))
            and span(tensor) <= _MOST_ELEMENTS
        ):
            return tensor
        return _with_dense_rows(tensor)

    def _arranged(self, position: int, tensor: Tensor) -> Tensor:
        if self._flat is not None:
            return tensor.expand(self._shape).permute(self._flat).reshape(-1)
        layout = self._kernels[0].layout
        return tensor.permute(layout[position].order) if layout else tensor

    def _described(self, name: str, tensor: Tensor) -> "_C.View":
        if self._strided:
            return self._shape, broadcast_strides(tensor, self._shape)
        if max(tensor.numel(), *tensor.shape, 0) > _MOST_ELEMENTS:
            raise RuntimeError(
                f"{self._name}: expected fewer than 2**31 elements in '{name}', "
                f"got {list(tensor.shape)}"
            )
        # Torch leaves a stride arbitrary where it cannot matter, and Halide checks it anyway.
        strides, dense = [], 1
        for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
            strides.append(stride if size > 1 and tensor.numel() else dense)
            dense *= max(size, 1)
        return tensor.shape, strides[::-1]


def is_packed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.stride()[-2:] == (tensor.shape[-1], 1)


def _long_dimensions(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if size > 1]


def _has_aligned_rows(tensor: Tensor) -> bool:
    """As far as a row's own length allows, which is as wide as a kernel's vectors can be."""
    *outer, last = _long_dimensions(tensor)
    width = math.gcd(tensor.shape[last], _VECTOR_BYTES // tensor.element_size())
    steps = (tensor.data_ptr() % _VECTOR_BYTES, *(tensor.stride(dim) % width for dim in outer))
    return tensor.stride(last) == 1 and not any(steps)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Outer dimensions that are broadcast stay so: the gradient of a sum needs just one row."""
    last = max(_long_dimensions(tensor), default=0)
    outer = [slice(None) if stride else slice(1) for stride in tensor.stride()[:last]]
    return _dense_copy(tensor[tuple(outer)]).expand(tensor.shape)


def _dense_copy(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if copy.device.type == "cpu":
        _C.prefer_huge_pages(copy.data_ptr(), copy.nbytes)
    return copy.copy_(tensor)


@functools.cache
def _on_device(table: Table, index: int) -> Tensor:
    """The copy waits for the stream, so any stream may read the result."""
    elements = torch.frombuffer(bytearray(table.contents()), dtype=getattr(torch, table.dtype))
    return elements.view(table.shape).to(f"cuda:{index}")


def _fail(operator: str, device: torch.device, cause: _C.Cause, message: str, size: int) -> None:
    if cause == _C.Cause.NOT_ALLOCATED:
        problem = f"{operator}: cannot allocate {size} bytes on {device} for {message}"
        try:  # Torch's C ABI gives no reason, but this does.
            torch.empty(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            kind = (
                torch.OutOfMemoryError
                if isinstance(error, torch.OutOfMemoryError)
                else RuntimeError
            )
            raise kind(f"{problem}: {error}") from None
        raise RuntimeError(f"{problem}, though there is room now")
    if TOO_NARROW in message:
        raise RejectedSizes(f"{operator}: {TOO_NARROW}")
    errors = {
        _C.Cause.OUT_OF_MEMORY: torch.OutOfMemoryError,
        _C.Cause.REJECTED_SIZES: RejectedSizes,
    }
    message = message.removeprefix("Requirement Failed: (false) ")
    raise errors.get(cause, RuntimeError)(f"{operator}: {message}")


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
