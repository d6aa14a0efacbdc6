"""`ht.accelerate`. It never imports transformers unless it is given one of its models."""

import sys
import types
import warnings
from typing import Any

from torch import nn

from .classes import accelerated

_HOOK = "use_kernel_func_from_hub_with_fallback"


def accelerate(model: nn.Module) -> list[str]:
    """Makes a transformers model use `ht.ops` for its scans, convolutions and deformable attention.

    It changes this model in place, and no other. The parameters and the `state_dict` stay as they
    are. A copy of the model is accelerated too, and one from `from_pretrained` is not.

    Returns:
        The names of transformers' functions that were replaced. If there are none, it also warns.

    Raises:
        RuntimeError: This version of transformers has other functions. Nothing has changed then.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: expected a torch.nn.Module, got {type(model).__name__}")
    modules = list(model.modules())
    if any(c.__module__.startswith("transformers.") for m in modules for c in type(m).__mro__):
        from transformers.integrations import hub_kernels

        if not hasattr(hub_kernels, _HOOK):
            version = sys.modules["transformers"].__version__
            raise RuntimeError(
                f"accelerate: transformers {version} has no {_HOOK}; "
                'pip install "transformers>=5.27,<6"'
            )
    classes: list[Any] = list(map(type, modules))
    changes = [(module, *accelerated(cls)) for module, cls in zip(modules, classes, strict=True)]
    replaced: set[str] = set()
    for module, cls, names in (change for change in changes if change[2]):
        _change_class(module, cls)
        replaced |= names
    if not replaced:
        warnings.warn(
            f"accelerate: {type(model).__name__} calls no function that ht.ops stands in for, "
            "so nothing was replaced",
            stacklevel=2,
        )
    return sorted(replaced)


def _change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """A hook may hold the module's own `forward`, as those of `device_map` do."""
    before, module.__class__ = type(module).forward, cls
    for name, value in list(vars(module).items()):
        if isinstance(value, types.MethodType) and (value.__self__, value.__func__) == (
            module,
            before,
        ):
            vars(module)[name] = types.MethodType(cls.forward, module)
