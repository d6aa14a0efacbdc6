"""A subclass of a module's class, whose methods are the same code with other globals.

transformers' functions are globals of a model's file, which all its instances share. Its own way to
swap them for one model needs the `kernels` package, and kernels from the Hub.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from . import adapters

_PREFIX = "halide_torch_accelerated_"


@functools.cache
def accelerated(cls: Any) -> tuple[type[nn.Module], frozenset[str]]:
    """With the names of what it replaces. If there are none, it is the same class."""
    if "_accelerated_from" in vars(cls):
        return accelerated(vars(cls)["_accelerated_from"])
    members: dict[str, Any] = {}
    names: set[str] = set()
    for base in (base for base in reversed(cls.__mro__) if base not in nn.Module.__mro__):
        for name, method in vars(base).items():
            members.pop(name, None)
            if name == "forward" and _is_transformers(base) and base.__name__ in adapters.FORWARDS:
                members[name] = _checked(base.__name__, method, adapters.FORWARDS[base.__name__])
                names.add(base.__name__)
            elif isinstance(method, types.FunctionType) and (found := _replaced_in(method)):
                members[name] = _rebound(method)
                names |= found
    if not members:
        return cls, frozenset()

    def reduce(self: nn.Module, protocol: int) -> Any:
        return new_module, (cls,), self.__getstate__()

    # transformers finds a class's source, and its kind, through these names.
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    members |= {"__reduce_ex__": reduce, "_accelerated_from": cls}
    return type(cls.__name__, (cls,), members), frozenset(names)


def new_module(cls: Any) -> nn.Module:
    """Pickles name this function, so it must keep its place."""
    return object.__new__(accelerated(cls)[0])


def _is_transformers(thing: Any) -> bool:
    return str(thing.__module__).startswith("transformers.models.")


def _function_of(value: Any) -> types.FunctionType | None:
    """Beside the `kernels` package, transformers wraps each of its functions in a module."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, types.FunctionType) else None


def _wrapped_by(function: types.FunctionType) -> Iterator[types.FunctionType]:
    """Itself, and then what each of its decorators was given."""
    yield function
    if isinstance(inner := getattr(function, "__wrapped__", None), types.FunctionType):
        yield from _wrapped_by(inner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        yield from _names_in(inner)


def _adapter_for(function: types.FunctionType) -> Callable[..., Any] | None:
    adapter = adapters.FUNCTIONS.get(function.__name__) if _is_transformers(function) else None
    return adapter and _checked(function.__name__, function, adapter)


def _checked(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """An adapter starts with their parameters, so it knows all that they do."""
    given, known = (
        [p.name for p in inspect.signature(f).parameters.values() if p.kind is not p.VAR_KEYWORD]
        for f in (theirs, ours)
    )
    if ours is not adapters.unfused and given != known[: len(given)]:
        version = sys.modules["transformers"].__version__
        raise RuntimeError(
            f"accelerate: in transformers {version}, {name} takes {given}, where {known} was "
            "expected; upgrade halide-torch, or install transformers 5.27"
        )
    return ours


@functools.cache
def _called_by(function: types.FunctionType) -> dict[str, types.FunctionType]:
    """The functions of transformers' models among its globals."""
    *_, inner = _wrapped_by(function)
    found = {name: _function_of(inner.__globals__.get(name)) for name in _names_in(inner.__code__)}
    return {name: each for name, each in found.items() if each and _is_transformers(each)}


def _replaced_in(function: types.FunctionType) -> set[str]:
    reached = [function]
    for caller in reached:
        called = () if _adapter_for(caller) else _called_by(caller).values()
        reached += [each for each in called if each not in reached]
    return {each.__name__ for each in reached[1:] if _adapter_for(each)}


def _rebound(function: types.FunctionType) -> types.FunctionType:
    closure, scope = function.__closure__, function.__globals__
    if inner := [*_wrapped_by(function), None][1]:
        closure = closure and tuple(
            types.CellType(_rebound(inner)) if cell == types.CellType(inner) else cell
            for cell in closure
        )
    else:
        scope = _scope(function)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)  # type: ignore[return-value]


def _scope(function: types.FunctionType) -> dict[str, Any]:
    """A module's own, since that is where torch.compile looks for globals."""
    name = _PREFIX + function.__globals__["__name__"].replace(".", "_")
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
    scope, theirs = vars(sys.modules[name]), function.__globals__
    scope |= {key: value for key, value in theirs.items() if key not in scope}
    for key, called in _called_by(function).items():
        if scope[key] is not theirs[key]:
            continue
        if adapter := _adapter_for(called):
            scope[key] = adapters.beside(adapter, theirs)
        elif _replaced_in(called):
            scope[key] = called  # So that a cycle of calls ends.
            scope[key] = _rebound(called)
    return scope
