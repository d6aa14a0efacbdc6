"""The callable that `@ht.operator` returns and that an operator wheel exports."""

import inspect
import numbers
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from .._spec.operators import Argument, Constant, OperatorSpec
from .._spec.variants import checked_parameters, subsets
from . import torch_internals as internals
from .dispatch.definition import define_front, packed
from .dispatch.function import function_base
from .dispatch.operands import as_tensors, call_with_operands
from .dispatch.random_keys import random_keys
from .dispatch.registration import Registration

# Registers the member of a family that has these GeneratorParams, and lacks these inputs.
Register: TypeAlias = Callable[[Mapping[str, Constant], Sequence[str]], Registration]

# Gives the namespace of the op that stands in front of these members.
NameFront: TypeAlias = Callable[[Sequence[Registration]], str]

_ACCEPTED_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "float": (float, int, torch.SymFloat, torch.SymInt, numbers.Real),
    "int": (int, torch.SymInt, numbers.Integral),
    "bool": (bool, torch.SymBool),
}
_NO_FORMULA = "was built in advance, and its generator is not at hand"
_registering = threading.RLock()


class Operator:
    """Takes its inputs by position or by name, and its constants (GeneratorParams) by name.

    Attributes:
        op: The `torch.ops` overload.
        function: The `torch.autograd.Function`.
    """

    def __init__(
        self,
        spec: OperatorSpec,
        register: Register,
        name_front: NameFront,
        module: str,
        name: str,
        doc: str | None,
    ) -> None:
        """`spec` has every input, and the default GeneratorParams. Nothing is registered yet."""
        self._spec, self._names = spec, [argument.name for argument in spec.inputs]
        self._defaults: dict[str, Any] = {
            a.name: a.default for a in spec.inputs if a.default is not None
        }
        self._defaults |= {a.name: None for a in spec.defaulted if a.optional}
        self._parameters = [name for name, _ in spec.parameters]
        self._takes_out = spec.pointwise and "out" not in (*self._names, *self._parameters)
        self._members, self._find, self._find_op = _family(spec, register, self._define_op)
        self._name_front = name_front
        # For so many positional arguments: where to take them, and the defaults that follow.
        self._shortcuts: dict[int, tuple[Callable[..., Any], list[Any]]] = {}
        self.__name__, self.__qualname__ = spec.name, name
        self.__module__, self.__doc__ = module, doc
        self.__signature__ = _signature(spec, self._takes_out)
        base = function_base(self._resolve)
        self.function: type[torch.autograd.Function] = type(
            f"{spec.name.title().replace('_', '')}Function", (base,), {"__module__": module}
        )

    @property
    def op(self) -> internals.Op:
        op: internals.Op = getattr(self._members, self._find_op())
        return op

    @property
    def _registration(self) -> Registration:
        """With every input, and the default GeneratorParams."""
        return self._member({}, ())

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if not (named or is_dynamo_compiling()) and (known := self._shortcuts.get(len(arguments))):
            result = known[0](*arguments, *known[1])
            if result is not None:
                return result
        out = named.pop("out", None) if self._takes_out else None
        member, values = self._bind(arguments, named)
        if out is None and (
            not member.spec.pointwise
            or all(isinstance(t, torch.Tensor) for t in member.split(values)[0])
        ):
            return member.call(*values)
        return call_with_operands(member, values, out)

    def eager(self, /, *arguments: Any, **named: Any) -> Any:
        """Runs the operator's function at once, on whole tensors, with torch's own kernels.

        It is for debugging and as a reference: `print` and `pdb` show tensors inside the function.
        """
        return packed(self._eager(*self._bind(arguments, named)))

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """So that help() takes it for a function."""
        return self

    def __repr__(self) -> str:
        return f"<halide_torch operator {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self.__qualname__

    def _define_op(self) -> internals.Op:
        return self._op_over(lambda absent: self._member({}, absent))

    def _op_over(self, member_without: Callable[[Sequence[str]], Registration]) -> internals.Op:
        optional = [argument.name for argument in self._spec.inputs if argument.optional]
        members = [member_without(absent) for absent in subsets(optional)]
        if not optional and members[0].spec == members[0].spec.public:
            return members[0].op
        return define_front(self._name_front(members), self._spec, self._through_ops)

    def _member(self, parameters: Mapping[str, Any], absent: Sequence[str]) -> Registration:
        given = tuple((name, internals.fixed_when_compiled(v)) for name, v in parameters.items())
        member: Registration = getattr(self._members, self._find(given, tuple(absent)))
        return member

    def _bind(
        self, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Registration, list[Any]]:
        """The member of the family to call, and its arguments."""
        names, rest = self._names, self._names[len(arguments) :]
        parameters = {key: value for key, value in named.items() if key in self._parameters}
        for key in named:
            if key not in names and key not in parameters:
                known = ", ".join([*names, *self._parameters])
                raise TypeError(f"{self.__name__}: expected a keyword among ({known}), got '{key}'")
        missing = [name for name in rest if name not in named and name not in self._defaults]
        if (
            len(arguments) > len(names)
            or missing
            or any(n in named for n in names[: len(arguments)])
        ):
            raise TypeError(
                f"{self.__name__}: expected the arguments ({', '.join(names)}), got "
                f"{len(arguments)} by position and {sorted(named)} by name"
            )
        given = [
            *arguments,
            *(named[name] if name in named else self._defaults[name] for name in rest),
        ]
        values, absent = [], []
        for argument, value in zip(self._spec.inputs, given, strict=True):
            kind = argument.python_type
            if value is None and argument.optional:
                absent.append(argument.name)
                continue
            operand = kind == "Tensor" and self._spec.pointwise
            if not operand and not isinstance(value, _ACCEPTED_TYPES[kind]):
                raise TypeError(
                    f"{self.__name__}: expected '{argument.name}' to be "
                    f"{'an' if kind == 'int' else 'a'} {kind}, got {type(value).__name__}"
                )
            values.append(value)
        member = self._member(parameters, absent)
        if len(values) < len(member.spec.inputs):
            return member, [*values, *random_keys(member.spec, values)]
        if not (named or is_dynamo_compiling()) and not any(a is None for a in arguments):
            self._shortcuts[len(arguments)] = member.shortcut, values[len(arguments) :]
        return member, values

    def _through_ops(self, *arguments: Any) -> Any:
        member, values = self._bind(arguments, {})
        return member.op(*values)

    def _resolve(self, *arguments: Any) -> tuple[Registration, Sequence[Any]]:
        member, values = self._bind(arguments, {})
        if member.spec.pointwise:
            operands, scalars = member.split(values)
            tensors, dtype = as_tensors(member, operands)
            values = list(
                member.join(tensors if dtype is None else [t.to(dtype) for t in tensors], scalars)
            )
        return member, values

    # An operator that has its generator at hand can do these.

    def _plain_values(
        self,
        member: Registration,
        calls: Sequence[Sequence[torch.Tensor]],
        scalars: Sequence[float],
    ) -> list[list[torch.Tensor]] | None:
        """Each call's outputs with no schedule at all."""
        return None

    _is_function = False

    def _eager(self, member: Registration, arguments: Sequence[Any]) -> list[torch.Tensor]:
        raise TypeError(f"{self.__name__}.eager: it needs the function that was under @ht.operator")

    def _explain(self, member: Registration, arguments: Sequence[Any], source: bool) -> str:
        raise TypeError(f"explain: {self.__name__} {_NO_FORMULA}")

    def _tune(
        self, member: Registration, arguments: Sequence[Any], seconds: float, save: Path | None
    ) -> None:
        raise TypeError(f"tune: {self.__name__} {_NO_FORMULA}")


def _family(
    spec: OperatorSpec, register: Register, define_op: Callable[[], internals.Op]
) -> tuple[Any, Callable[..., str], Callable[[], str]]:
    """Its members and its op as attributes, and functions that name them. Dynamo can follow all."""
    members, names = types.SimpleNamespace(), dict[Any, str]()

    @internals.constant_when_compiled
    def find(given: tuple[tuple[str, Any], ...], absent: tuple[str, ...]) -> str:
        values = checked_parameters(spec, dict(given))
        with _registering:
            if (key := (tuple(values.values()), absent)) not in names:
                setattr(members, name := f"member{len(names)}", register(values, absent))
                names[key] = name
        return names[key]

    @internals.constant_when_compiled
    def find_op() -> str:
        with _registering:
            if not hasattr(members, "op"):
                members.op = define_op()
        return "op"

    return members, find, find_op


def _signature(spec: OperatorSpec, takes_out: bool) -> inspect.Signature:
    def positional(argument: Argument) -> inspect.Parameter:
        kind = _ACCEPTED_TYPES[argument.python_type][0]
        return inspect.Parameter(
            argument.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation=kind | None if argument.optional else kind,
            default=argument.default if argument in spec.defaulted else inspect.Parameter.empty,
        )

    keywords: list[tuple[str, Any, Any]] = [(name, v, type(v)) for name, v in spec.parameters]
    keywords += [("out", None, inspect.Parameter.empty)] * takes_out
    return inspect.Signature(
        [
            *map(positional, spec.inputs),
            *(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=kind
                )
                for name, value, kind in keywords
            ),
        ]
    )
