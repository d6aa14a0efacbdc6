"""Every use of torch's private names. `make matrix` runs them against each supported release."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .import_hooks import when_imported

__all__ = ["enable_single_level_autograd_function"]

Op: TypeAlias = "torch._ops.OpOverload[..., Any]"
# Takes each tensor's batch dimension or None, and an op's arguments. Its results' is the first.
BatchRule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function")
_Result = TypeVar("_Result")
SingleLevelFunction = _SingleLevelFunction

_C: Any = torch._C
below_autograd = _C._AutoDispatchBelowAutograd
increment_version = _C._increment_version
has_storage = _C._has_storage
autocast_enabled = _C._is_any_autocast_enabled
transforms_active = _C._are_functorch_transforms_active
forward_grad_enabled = _C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
is_grad_enabled = torch.is_grad_enabled
# For torch before 2.14, whose stable ABI lacks these. There the first leaves the handle to its
# owner, despite its name; the second makes a new one.
tensor_from_capsule = getattr(_C._aoti, "alloc_tensor_by_stealing_from_void_ptr", None)
capsule_from_tensor = getattr(_C._aoti, "unsafe_alloc_void_ptr_from_tensor", None)

_AFTER_AUTOGRAD = _C._after_autograd_keyset
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_LEGACY_LEVELS = 64


def is_plain(tensor: object) -> bool:
    return type(tensor) in PLAIN_TYPES


def is_plain_and_dense(tensor: Tensor) -> bool:
    """Whether its memory holds its values, so that a kernel can be given it as it is."""
    if not is_plain(tensor) or tensor.is_meta or not _C._has_storage(tensor):
        return False
    return not (tensor.is_neg() or tensor._is_zerotensor() or tensor.is_nested)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


# While any of these is true, something watches or transforms calls, and must see the public op.
MODE_CHECKS = (
    transforms_active,
    _C._len_torch_dispatch_stack,
    _C._is_torch_function_mode_enabled,
    _C._is_tracing,
    _C._autograd._profiler_enabled,
    in_dual_level,
)


def is_traced() -> bool:
    return bool(transforms_active() or _C._len_torch_dispatch_stack() or _C._is_tracing())


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Names the level, since a compiled graph enters it without telling Python."""
    primal, tangent = torch._unpack_dual(tensor, 0)
    return primal, tangent


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _is_exporting() -> bool:
    """Run rather than traced, since torch 2.10's Dynamo takes it to be always true."""
    return torch.compiler.is_exporting()


def varies_when_compiled(number: Any) -> bool:
    """Whether Dynamo has made it symbolic. An exported program keeps its numbers."""
    if not torch.compiler.is_dynamo_compiling() or _is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import.

    return not has_static_value(number)


def fixed_when_compiled(value: Any) -> Any:
    """Each new value then compiles again."""
    if not (torch.compiler.is_compiling() and isinstance(value, int | float | torch.SymInt)):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def redispatch_below_autograd(op: Op, keyset: Any, arguments: Sequence[Any]) -> Any:
    with below_autograd():
        return op.redispatch(keyset & _AFTER_AUTOGRAD, *arguments)


def allow_in_graph_once_compiling(function: type) -> None:
    when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(function))


def handle_jagged_tensors(op: Op, kernel: Callable[..., Any], library: Any) -> None:
    def rule(cls: Any, func: Any, types: Any, arguments: Any, named: Any) -> Any:
        return kernel(*arguments)

    when_imported(
        "torch.nested._internal.nested_tensor",
        lambda module: torch.library.register_torch_dispatch(
            op, module.NestedTensor, rule, lib=library
        ),
    )


def batching_kernel(op: Op, rule: BatchRule) -> Callable[..., Any]:
    """As `torch.library.register_vmap` makes, in a third of its time."""
    functorch, batched = _C._functorch, _C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)

    def kernel(*arguments: Any) -> Any:
        level, dims = functorch.current_level(), list[Any]()

        def unwrapped(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                tensor, dim = functorch._unwrap_batched(argument, level)
                dims.append(dim)
                return tensor
            return list(map(unwrapped, argument)) if type(argument) is list else argument

        plain = list(map(unwrapped, arguments))
        with _C._ExcludeDispatchKeyGuard(batched):
            if dims.count(None) == len(dims):
                return op(*arguments)
            results = rule(dims, *plain)
        if isinstance(results, Tensor):
            return functorch._add_batch_dim(results, 0, level)
        return results and type(results)(functorch._add_batch_dim(r, 0, level) for r in results)

    return kernel


def outside_vmap(function: Callable[..., _Result], *arguments: Any) -> _Result | None:
    """In a batching kernel, for what autograd need not see. None if there are other transforms."""
    if _C._functorch.get_dynamic_layer_stack_depth() != 1:
        return None
    layer = _C._functorch.pop_dynamic_layer_stack()
    try:
        return function(*arguments)
    finally:
        _C._functorch.push_dynamic_layer_stack(layer)


def unwrap_legacy_batch(tensors: Sequence[Tensor]) -> tuple[list[Tensor], int]:
    """For `is_grads_batched`: the tensors with a leading batch dimension, and the batch's level."""
    for level in range(1, _MOST_LEGACY_LEVELS):
        unwrapped = [torch._remove_batch_dim(tensor, level, 1, 0) for tensor in tensors]
        if not any(map(_C._functorch.is_legacy_batchedtensor, unwrapped)):
            return unwrapped, level
    raise NotImplementedError("nested is_grads_batched is not supported; use torch.func.vmap")


def wrap_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)
