"""Stands in for torch's CUDA kernels, which are machine code that the simulator cannot run.

Simulated device memory is host memory, so the CPU kernel can work on it in place. Like a real
kernel it is ordered after the current stream and no other, so work on a wrong stream stays unseen.
Only aten's operators are replaced. They wait for the stream, so they cannot be captured in a graph.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

# These allocate or change metadata, and launch nothing.
KEPT = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("record_stream", "is_pinned", "_pin_memory"),
}
# These have no CUDA entry of their own, and reach a kernel or cuDNN without the dispatcher.
ALSO_REPLACED = {"aten::convolution", "aten::convolution_backward"}


@cache
def install() -> torch.library.Library:
    """The cache also keeps the library alive, and with it the registrations."""
    library = torch.library.Library("aten", "IMPL")
    real_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ALSO_REPLACED.union(
            torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
        ):
            namespace, _, qualified = name.partition("::")
            base, _, overload = qualified.partition(".")
            if namespace != "aten" or base in KEPT:
                continue
            op = reduce(getattr, [base, overload or "default"], torch.ops.aten)
            if not op.is_view:
                library.impl(op, _untraced(partial(_run_on_host, op)), "CUDA")
        library.impl("copy_", _untraced(partial(_copy, real_copy)), "CUDA", with_keyset=True)
    return library


def _untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a kernel from Dynamo and from modes, as one written in C++ is hidden."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def run(*args: Any, **kwargs: Any) -> Any:
        previous = set_eval_frame(None)
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return kernel(*args, **kwargs)
        finally:
            set_eval_frame(previous)

    torch._C._dynamo.eval_frame.set_code_exec_strategy(run.__code__, _skip_frame())
    return run


@cache
def _skip_frame() -> Any:
    frames = torch._C._dynamo.eval_frame
    return frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)


def _copy(
    real_copy: Any, keys: Any, target: torch.Tensor, source: Any, non_blocking: bool = False
) -> Any:
    """Leaves plain copies to torch, whose cudaMemcpyAsync is queued and captured like a launch."""

    def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.dtype, tensor.is_contiguous(), tensor.is_neg(), tensor.is_conj()

    if isinstance(source, torch.Tensor) and layout(source) == layout(target):
        crosses_devices = source.is_cuda and target.is_cuda and source.device != target.device
        if target.is_contiguous() and not crosses_devices:
            return real_copy.call_boxed(keys, target, source, non_blocking)
    return _run_on_host(torch.ops.aten.copy_.default, target, source)


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if op is not torch.ops.aten.copy_.default:
        _require_one_device(op, tensors)
    devices = [tensor.device for tensor in tensors if tensor.is_cuda] or [kwargs["device"]]
    for device in set(devices):
        torch.cuda.current_stream(device).synchronize()

    host = _HostView()
    host_args, host_kwargs = tree_map(host.of, (args, kwargs))
    results = op(*host_args, **host_kwargs)
    return tree_map(partial(host.back_on, devices[0]), results)


def _require_one_device(op: Any, tensors: list[torch.Tensor]) -> None:
    """Torch lets only indices and 0-d tensors stay on the CPU."""
    devices = {t.device for t in tensors if t.is_cuda or (t.dim() and t.is_floating_point())}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {devices}")


class _HostView:
    """The arguments of one call as the CPU kernel sees them, and the way back for its results."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}  # Shared, for torch's overlap checks.
        self._originals: dict[int, torch.Tensor] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator) and value.device.type == "cuda":
            value.set_offset(value.get_offset() + 4)
            return torch.Generator().manual_seed(value.initial_seed() ^ value.get_offset() << 16)
        if not isinstance(value, torch.Tensor):
            return value
        alias = self._alias(value) if value.is_cuda else value
        self._originals[id(alias)] = value
        return alias

    def back_on(self, device: torch.device, result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        target = self._originals.get(id(result))
        if target is None:
            target = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=device
            )
        elif target.shape == result.shape:
            return target
        else:  # An empty `out` that the kernel has resized.
            target.resize_(result.shape).as_strided_(result.shape, result.stride())
        self._alias(target).copy_(result)
        return target

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in self._storages:
            self._storages[address] = torch._C._construct_storage_from_data_pointer(  # type: ignore[assignment]
                address, torch.device("cpu"), storage.nbytes()
            )
        alias = torch.empty(0, dtype=tensor.dtype)
        alias.set_(self._storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_neg(alias, tensor.is_neg())
        torch._C._set_conj(alias, tensor.is_conj())
        return alias
