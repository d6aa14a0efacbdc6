"""Checks what `@ht.operator` was given, and turns it into a spec."""

import inspect
import keyword
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..._spec.operators import (
    FLOATING_DTYPES,
    POINTWISE,
    Constant,
    DerivativePath,
    OperatorSpec,
    Origins,
    ProgramId,
    order_of,
)
from ..._spec.schedule_files import TunedSchedule, read_schedules
from ..._spec.signature import Signature
from ..._spec.variants import checked_parameters, subsets, variant_spec
from ..binding import hooks
from ..binding.dtypes import computed_in
from ..ir.program import Program
from .functions import declaration as functions
from .functions.tracer import trace
from .generators import declaration as generators
from .options import Options, autocast_name, checked_origins, preserves_format, with_defaults

# With the devices for which each can schedule.
AUTOSCHEDULERS = {
    "Adams2019": ("cpu",),
    "Mullapudi2016": ("cpu",),
    "Li2018": ("cpu", "cuda"),
    "Anderson2021": ("cuda",),
}


@dataclass(frozen=True)
class Partials:
    """The derivatives of a sum of products, which need only add and mul at any order.

    `factors` gives each tensor's partial derivative: another input's name, or None for 1.
    `first_order` is a `backward=` whose kernels take over the ordinary backward pass.
    """

    factors: Mapping[str, str | None]
    first_order: Any = False


@dataclass(frozen=True)
class Declaration:
    spec: OperatorSpec
    generator: Any  # Or a plain function.
    backward: Any  # A generator, or None.
    schedule: str | None
    sources: tuple[Path, ...]
    libraries: tuple[str, ...]
    tuned: tuple[TunedSchedule, ...] = ()  # From its schedule file.
    # With every input, and with the names of GeneratorParams still in its dimensions.
    template: OperatorSpec | None = None
    variants: tuple[Mapping[str, Constant], ...] = ()  # The GeneratorParams that a wheel holds.
    programs: Mapping[ProgramId, str] = field(default_factory=dict)  # In place of the generators.
    origins: Origins = ()
    identity: str = ""  # See build/identity.py.
    traces: Mapping[str, Program] = field(default_factory=dict)  # Of a function, by dtype.

    @staticmethod
    def of_package(spec: OperatorSpec, programs: Mapping[ProgramId, str]) -> "Declaration":
        backward = spec.gradient == "manual" or None
        return Declaration(spec, None, backward, None, (), (), programs=programs)

    @property
    def is_function(self) -> bool:
        return inspect.isfunction(self.generator)

    @property
    def written(self) -> Any:
        """The user's own function or class."""
        return self.generator if self.is_function else self.generator.__base__

    def traced(self) -> "Declaration":
        """Runs a function here and now: torch can hang in the child processes that compile."""
        if not self.is_function:
            return self
        dtypes = sorted({computed_in(dtype) for dtype in self.spec.dtypes})
        return replace(self, traces={d: trace(self.generator, self.spec.public, d) for d in dtypes})

    @property
    def with_every_input(self) -> OperatorSpec:
        return (
            variant_spec(self.template, dict(self.spec.parameters)) if self.template else self.spec
        )

    @property
    def is_free_form(self) -> bool:
        """Whether the compiler may give it more dimensions, or other layouts."""
        has_method = any(hasattr(each, "schedule") for each in (self.generator, self.backward))
        return not (self.schedule or has_method or self.sources)

    def variant(self, parameters: Mapping[str, Constant], absent: Sequence[str]) -> "Declaration":
        assert self.template
        return replace(self, spec=variant_spec(self.template, parameters, absent))

    def with_identity(self, identity: str, hidden: Iterable[str]) -> "Declaration":
        return replace(self, identity=identity, spec=self.spec.public.with_hidden(hidden))

    def family(self) -> list["Declaration"]:
        """With each of its listed GeneratorParams, and each set of optional inputs."""
        optional = [tensor.name for tensor in self.spec.tensors if tensor.optional]
        sets = subsets(optional)
        members = (self.variant(values, s) for values in ({}, *self.variants) for s in sets)
        return list({member.spec.key: member for member in members}.values())

    def author(self, path: DerivativePath) -> Any:
        """The generator that this derivative starts from."""
        return self.backward if order_of(path) and self.backward else self.generator

    def schedules_itself(self, path: DerivativePath) -> bool:
        has_method = hasattr(self.author(path), "schedule")
        return self.schedule == "manual" or (self.schedule is None and has_method)

    def autoscheduler(self, target: str) -> str | None:
        device = "cuda" if target == "cuda" else "cpu"
        return self.schedule if device in AUTOSCHEDULERS.get(self.schedule or "", ()) else None


def declare(
    generator: Any,
    signature: Signature,
    backward: Any,
    schedule: str | os.PathLike[str] | None,
    dtypes: Iterable[object] | None,
    sources: Iterable[str | os.PathLike[str]],
    libraries: Iterable[str],
    options: Options,
) -> Declaration:
    partials = backward if isinstance(backward, Partials) else None
    if partials:
        backward = partials.first_order
    hand_written = None if backward is None or backward is False else backward
    # First, so that a corrected definition can follow a rejected one.
    hooks.allow_redefinition(generator)
    hooks.allow_redefinition(hand_written)

    if is_function := inspect.isfunction(generator):
        name = generator.__name__
        _check_options_for_a_function(name, schedule, sources, options)
    else:
        generators.check_generator(
            generator, "@ht.operator takes a function; or it goes above @hl.generator, and"
        )
        name = (hooks.generator_name(generator) or "").rpartition(".")[2]
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        raise ValueError(f"an operator's name must be an identifier, got {name!r}")
    tuned: list[TunedSchedule] = []
    if isinstance(schedule, os.PathLike):
        (file,), schedule = _paths(generator, [schedule], "schedule"), None
        tuned = read_schedules(file)
    if schedule not in (None, "manual", *AUTOSCHEDULERS):
        choices = ", ".join(map(repr, (None, "manual", *AUTOSCHEDULERS)))
        raise ValueError(f"{name}: schedule must be one of {choices} or a Path, got {schedule!r}")

    if is_function:
        inputs, outputs, parameters, defaults = functions.arguments_of(generator, signature)
    else:
        inputs, outputs = generators.arguments_of(generator, signature)
        parameters, defaults = hooks.generator_parameters(generator), {}
    inputs = with_defaults(name, inputs, defaults | dict(options.defaults))
    ints = {a.name for a in inputs if a.python_type == "int"}
    for symbol, column in signature.unbound.items():
        if symbol not in ints and type(parameters.get(symbol)) is not int:
            signature.fail(f"no input has the dimension {symbol}, and no int has that name", column)
    gradient: Literal["derived", "manual", "partials", "none"]
    if backward is False:
        gradient = "partials" if partials else "none"
    else:
        gradient = "manual" if hand_written else "derived"
    self_scheduled = schedule or any(hasattr(g, "schedule") for g in (generator, hand_written))
    spec = OperatorSpec(
        # `muladd_Tensor` with `_overload = "Tensor"` is muladd.Tensor.
        name=name.removesuffix(f"_{overload}") if (overload := _overload(generator)) else name,
        overload=overload,
        inputs=inputs,
        outputs=outputs,
        dtypes=_dtype_names(name, dtypes),
        gradient=gradient,
        partials=tuple(map(partials.factors.get, signature.inputs)) if partials else None,
        strided=outputs[0].dims == POINTWISE and not self_scheduled and not sources,
        shape_ints=tuple(symbol for symbol in signature.unbound if symbol in ints),
        autocast=autocast_name(name, options.autocast),
        preserves_format=preserves_format(name, options.memory_format),
        parameters=tuple(parameters.items()),
    )
    variants = tuple(checked_parameters(spec, values) for values in options.variants)
    template, spec = spec, variant_spec(spec, {})
    if hand_written:
        generators.check_backward(hand_written, spec)
    files = _paths(generator, sources, "source")
    origins = checked_origins(spec, options.origin)
    declaration = Declaration(spec, generator, hand_written, schedule, files, (*libraries,))
    return replace(
        declaration, tuned=(*tuned,), template=template, variants=variants, origins=origins
    )


def _overload(generator: Any) -> str:
    return str(vars(getattr(generator, "__base__", generator)).get("_overload", ""))


def _check_options_for_a_function(
    name: str, schedule: object, sources: Iterable[object], options: Options
) -> None:
    given = {
        'schedule="manual"': schedule == "manual",
        "sources": sources,
        "origin": options.origin,
    }
    for option in (option for option, value in given.items() if value):
        raise TypeError(f"{name}: {option} is for a Halide generator, and this is a function")


def _dtype_names(name: str, dtypes: Iterable[object] | None) -> tuple[str, ...]:
    if dtypes is None:
        return FLOATING_DTYPES
    names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
    if not names or not names <= set(FLOATING_DTYPES):
        raise ValueError(f"{name}: dtypes must be among {FLOATING_DTYPES}, got {sorted(names)}")
    return tuple(dtype for dtype in FLOATING_DTYPES if dtype in names)


def folder_of(generator: Any) -> Path:
    """Relative paths start at the file that defines it."""
    code = getattr(generator, "generate", generator).__code__
    return Path(getattr(generator, "_file", code.co_filename)).parent


def _paths(generator: Any, names: Iterable[str | os.PathLike[str]], kind: str) -> tuple[Path, ...]:
    paths = tuple((folder_of(generator) / name).resolve() for name in names)
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{generator.__name__}: no such {kind} file: {path}")
    return paths
