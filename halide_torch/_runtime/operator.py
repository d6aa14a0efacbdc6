"""The callable that `@ht.operator` returns and that an operator wheel exports."""

import inspect
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from .._spec.operators import Argument
from .function import function_base
from .registration import Registration
from .torch_internals import Op

_ACCEPTED_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "float": (float, int, torch.SymFloat, torch.SymInt, numbers.Real),
    "int": (int, torch.SymInt, numbers.Integral),
    "bool": (bool, torch.SymBool),
}
_NO_FORMULA = "was built in advance, and its formula is not at hand"


class Operator:
    """Takes the generator's inputs, by position or by name.

    Attributes:
        op: The `torch.ops` overload.
        function: The `torch.autograd.Function`.
    """

    def __init__(self, registration: Registration, module: str, name: str, doc: str | None) -> None:
        self._registration = registration
        self._inputs = [(a.name, a.python_type) for a in registration.spec.inputs]
        self.op: Op = registration.op
        self.__name__, self.__qualname__ = registration.spec.name, name
        self.__module__, self.__doc__ = module, doc
        self.__signature__ = inspect.Signature(list(map(_parameter, registration.spec.inputs)))
        base = function_base(self._resolve)
        self.function: type[torch.autograd.Function] = type(
            f"{registration.node.__name__}Function", (base,), {"__module__": module}
        )

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._registration.call(*self._bind(arguments, named))

    def __repr__(self) -> str:
        return f"<halide_torch operator {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self.__qualname__

    def _plain_values(
        self, calls: Sequence[Sequence[torch.Tensor]], scalars: Sequence[float]
    ) -> list[list[torch.Tensor]] | None:
        """Each call's outputs with no schedule at all, if the formula is at hand."""
        return None

    def _explain(self, tensors: Sequence[torch.Tensor]) -> str:
        raise TypeError(f"explain: {self.__name__} {_NO_FORMULA}")

    def _tune(
        self, tensors: Sequence[torch.Tensor], scalars: Sequence[float], seconds: float, save: Any
    ) -> None:
        raise TypeError(f"tune: {self.__name__} {_NO_FORMULA}")

    def _resolve(self, *arguments: Any) -> tuple[Registration, Sequence[Any]]:
        return self._registration, self._bind(arguments, {})

    def _bind(self, arguments: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        names = [name for name, _ in self._inputs]
        rest = names[len(arguments) :]
        if len(arguments) > len(names) or sorted(named) != sorted(rest):
            raise TypeError(
                f"{self.__name__}: expected the arguments ({', '.join(names)}), got "
                f"{len(arguments)} by position and {sorted(named)} by name"
            )
        values = [*arguments, *(named[name] for name in rest)]
        for (name, kind), value in zip(self._inputs, values, strict=True):
            if not isinstance(value, _ACCEPTED_TYPES[kind]):
                raise TypeError(
                    f"{self.__name__}: expected '{name}' to be {'an' if kind == 'int' else 'a'} "
                    f"{kind}, got {type(value).__name__}"
                )
        return values


def _parameter(argument: Argument) -> inspect.Parameter:
    annotation = _ACCEPTED_TYPES[argument.python_type][0]
    return inspect.Parameter(
        argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation
    )
