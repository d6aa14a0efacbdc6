"""Repeats a call without deriving again what follows from its tensors' shapes and layouts.

That takes Python longer than a GPU takes to run most kernels.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .._spec.operators import OperatorSpec
from .kernels import Kernel
from .launch import (
    VECTOR_BYTES,
    check_storage,
    kernel_strides,
    prefer_huge_pages,
    raise_failure,
    takes_as_is,
)
from .layout import span
from .validation import dtype_of


def layouts_of(tensors: Sequence[Tensor]) -> Hashable | None:
    """All that a plan depends on. None unless every tensor is dense."""
    layouts: list[Hashable] = [torch.get_default_dtype()]
    for t in tensors:
        if t.layout is not torch.strided or t.is_nested:
            return None
        layouts.append((t.shape, t.stride(), t.dtype, t.device))
    return tuple(layouts)


class Plan:
    """For a call that succeeded. It has one kernel, or else one for each output."""

    def __init__(
        self,
        spec: OperatorSpec,
        kernels: Sequence[Kernel],
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self._name, self._kernels, self._device = spec.name, kernels, outputs[0].device
        self._index = self._device.index if self._device.type == "cuda" else -1
        self._alignment = VECTOR_BYTES if any(k.traits.aligned for k in kernels) else 1
        pairs = zip(spec.tensors, tensors, strict=True)
        self._inputs = [(a.name, tuple(t.shape), kernel_strides(t), span(t)) for a, t in pairs]
        self._outputs = [(tuple(t.shape), kernel_strides(t), t.dtype) for t in outputs]

    @staticmethod
    def suits(
        spec: OperatorSpec,
        kernels: Sequence[Kernel],
        dtype: torch.dtype,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> bool:
        """Whether the call was nothing but launches on its own tensors."""
        pairs = zip((*spec.tensors, *spec.outputs), (*tensors, *outputs), strict=True)
        return not any(
            k.fallback or k.tables or k.traits.atomic or k.traits.all_gradients for k in kernels
        ) and all(
            tensor.numel()
            and (tensor.dtype, tensor.device) == (dtype_of(argument, dtype), outputs[0].device)
            and all(takes_as_is(kernel, tensor) for kernel in kernels)
            for argument, tensor in pairs
        )

    def run(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor] | None:
        """None if a tensor is misaligned."""
        read = []
        for tensor, (name, shape, strides, elements) in zip(tensors, self._inputs, strict=True):
            check_storage(self._name, name, tensor, elements)
            if tensor.data_ptr() % self._alignment:
                return None
            read.append((tensor.data_ptr(), shape, strides))
        outputs, written = [], []
        for shape, strides, dtype in self._outputs:
            outputs.append(torch.empty(shape, dtype=dtype, device=self._device))
            written.append((outputs[-1].data_ptr(), shape, strides))
        if self._index < 0:
            prefer_huge_pages(outputs)
        groups = [written] if len(self._kernels) == 1 else [[memory] for memory in written]
        for kernel, group in zip(self._kernels, groups, strict=True):
            raise_failure(self._name, kernel.native.launch([*read, *scalars, *group], self._index))
        return outputs
