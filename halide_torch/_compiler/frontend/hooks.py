"""Every use of the private parts of Halide's binding, and every change to it.

The changes last while generate() runs, and cover what a serialized pipeline cannot tell.
"""

import contextlib
import ctypes
import gc
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import halide as hl
from halide import _generator_helpers as helpers

_RESET_RANDOM = {
    "win32": ("Halide.dll", "?reset_random_counters@Internal@Halide@@YAXXZ"),
}.get(sys.platform, (hl.halide_.__file__, "_ZN6Halide8Internal21reset_random_countersEv"))


def generator_name(generator: Any) -> str | None:
    name: str | None = getattr(generator, "_halide_registered_name", None)
    return name


def allow_redefinition(generator: Any) -> None:
    """Outside an interactive session, Halide refuses a name that it has seen."""
    helpers._python_generators.pop(generator_name(generator), None)


def declared_members(generator: Any) -> dict[str, tuple[Any, Any, int]]:
    """Each input and output in order, with its type (or None) and its rank (or -1)."""
    members = {}
    for name, member in helpers._unsorted_cls_dir(generator):
        if isinstance(member, hl.InputBuffer | hl.InputScalar | hl.OutputBuffer):
            types, rank = member._get_types_and_dimensions()
            if len(types) > 1:
                raise ValueError(f"'{name}' is a Tuple; declare one output for each of its values")
            members[name] = (member, types[0] if types else None, rank)
    return members


def generator_parameters(generator: Any) -> dict[str, Any]:
    """The defaults of the GeneratorParams that are plain values."""
    members = helpers._unsorted_cls_dir(generator)
    found = {name: m._value for name, m in members if isinstance(m, hl.GeneratorParam)}
    found |= {
        k: v
        for k, v in getattr(generator, "_halide_alias_generator_params", {}).items()
        if k in found
    }
    return {name: value for name, value in found.items() if type(value) in (bool, int, float, str)}


def run_generator(
    generator: Any, target: Any, members: Mapping[str, Any], parameters: Mapping[str, Any]
) -> Any:
    """Runs generate() on our own inputs and outputs, and returns the instance."""
    # Random numbers depend on how many Funcs have been defined, and backward must repeat them.
    library, symbol = _RESET_RANDOM
    ctypes.CDLL(library)[symbol]()
    with hl.GeneratorContext(target):
        instance = generator()
        for name in generator_parameters(generator).keys() & parameters.keys():
            instance._set_generatorparam_value(name, parameters[name])
        instance._advance_to_stage(helpers._Stage.gp_replaced)
        vars(instance).update(members)
        instance._tables = []
        with _tables_kept_in(instance._tables), _numpy_numbers_kept():
            instance.generate()
    return instance


def requirements(instance: Any) -> list[tuple[Any, list[Any]]]:
    return list(instance._pipeline_requirements)


def as_argument(parameter: Any) -> Any:
    return parameter.parameter()._to_argument()


def load_autoscheduler(name: str) -> None:
    pattern = {"win32": "{}.dll"}.get(sys.platform, "lib{}.so")
    filename = pattern.format(f"autoschedule_{name.lower()}")
    hl.load_plugin(str(next(Path(hl.install_dir()).rglob(filename))))


def _wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Any:
    """A method belongs to its class, so this holds however the class was imported."""
    original = getattr(owner, name)
    return mock.patch.object(
        owner, name, lambda *given, **named: wrapper(original, *given, **named)
    )


def _tables_kept_in(tables: list[Any]) -> Any:
    """A pipeline holds a Buffer's address, but not the array that owns the memory."""

    def keep(make: Any, table: Any, *arguments: Any, **named: Any) -> None:
        make(table, *arguments, **named)
        tables.append(table)

    return _wrapped(hl.Buffer, "__init__", keep)


def _numpy_numbers_kept() -> Any:
    """The binding takes a NumPy number for a bool."""

    def convert(make: Any, expression: Any, *values: Any) -> None:
        make(expression, *(value.item() if hasattr(value, "item") else value for value in values))

    return _wrapped(hl.Expr, "__init__", convert)


@contextlib.contextmanager
def minima_marked() -> Iterator[None]:
    """`hl.clamp` expands to `max(min(...))`, but the two have different gradients at the limits."""
    original = hl.min

    def marked(*values: Any) -> Any:
        least = original(*values)
        return hl.reinterpret(least.type(), least) if least.type().is_float() else least

    def rebind(old: Any, new: Any) -> None:
        for holder in holders:
            if isinstance(holder, types.CellType):
                holder.cell_contents = new
            else:
                holder.update({name: new for name, value in holder.items() if value is old})

    own_cells = [id(cell) for cell in marked.__closure__ or ()]
    holders = [
        holder
        for holder in gc.get_referrers(original)
        if isinstance(holder, dict | types.CellType) and id(holder) not in own_cells
    ]
    rebind(original, marked)
    try:
        yield
    finally:
        rebind(marked, original)


def loaded_together(elements: list[Any], current: Any) -> tuple[Any, ...]:
    """The values for an update of a Tuple, such that Halide reads all before it writes any.

    Halide looks for elements that read one another, but not inside a call's arguments, and under
    strict_float all arithmetic is a call. So the last is given a plain read of every other.
    """
    *others, last = elements
    always = hl.strict_float(hl.f32(0) < 1)  # LLVM folds it, and Halide does not.
    for index in range(len(others)):
        last = hl.select(
            always, last, hl.cast(hl.select(always, last, last).type(), current[index])
        )
    return (*others, last)


@contextlib.contextmanager
def tuples_updated_together() -> Iterator[None]:
    """For a generator whose own Funcs are compiled."""
    elements: dict[int, tuple[Any, Any]] = {}  # An hl.Tuple's cannot be read back.

    def remember(make: Any, whole: Any, values: Any) -> None:
        make(whole, values)
        elements[id(whole)] = whole, values

    def define(assign: Any, func: Any, place: Any, values: Any) -> None:
        given = elements[id(values)][1] if isinstance(values, hl.Tuple) else values
        if isinstance(given, tuple | list) and func.defined():
            values = loaded_together(list(given), func[place])
        assign(func, place, values)

    with _wrapped(hl.Tuple, "__init__", remember), _wrapped(hl.Func, "__setitem__", define):
        yield


def externs_renamed(rename: Callable[[str], str]) -> Any:
    """For a generator whose own Funcs are compiled: a Func's function cannot be changed later."""

    def define(original: Any, func: Any, function_name: str, *rest: Any, **named: Any) -> None:
        original(func, rename(function_name), *rest, **named)

    return _wrapped(hl.Func, "define_extern", define)
