"""Every use of the private parts of Halide's binding, and every change to it.

The changes last while generate() runs, and cover what a serialized pipeline cannot tell.
"""

import contextlib
import ctypes
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import halide as hl
from halide import _generator_helpers as helpers

_RESET_RANDOM = {
    "win32": ("Halide.dll", "?reset_random_counters@Internal@Halide@@YAXXZ"),
}.get(sys.platform, (hl.halide_.__file__, "_ZN6Halide8Internal21reset_random_countersEv"))


_holders: list[Any] = []
_last_census: list[int] = []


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


@contextlib.contextmanager
def wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A method belongs to its class, so this holds however the class was imported."""
    original, held = getattr(owner, name), vars(owner)[name]
    setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))
    try:
        yield
    finally:
        setattr(owner, name, held)


def _tables_kept_in(tables: list[Any]) -> Any:
    """A pipeline holds a Buffer's address, but not the array that owns the memory."""

    def keep(make: Any, table: Any, *arguments: Any, **named: Any) -> None:
        make(table, *arguments, **named)
        tables.append(table)

    return wrapped(hl.Buffer, "__init__", keep)


def _numpy_numbers_kept() -> Any:
    """The binding takes a NumPy number for a bool."""

    def convert(make: Any, expression: Any, *values: Any) -> None:
        make(expression, *(value.item() if hasattr(value, "item") else value for value in values))

    return wrapped(hl.Expr, "__init__", convert)


def holders_of(names: Iterable[str]) -> list[Any]:
    """The namespaces and cells that hold any of these functions of Halide's."""
    functions = [operator.attrgetter(name)(hl) for name in names]
    identities = set(map(id, functions))

    def census() -> list[int]:
        known = sum(id(value) in identities for value in gc.get_referents(*_holders))
        return [*map(sys.getrefcount, functions), known]

    if census() != _last_census:  # Searching the heap takes longer than reading a formula.
        found = gc.get_referrers(*functions)
        _holders[:] = [each for each in found if isinstance(each, dict | types.CellType)]
        del found  # It holds the tuple of the search's own arguments.
        _last_census[:] = census()
    return list(_holders)


@contextlib.contextmanager
def functions_wrapped(wrappers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Under every name that they were imported by. Each wrapper takes its function first."""
    holders = holders_of(wrappers)
    functions = [operator.attrgetter(name)(hl) for name in wrappers]
    pairs = list(zip(functions, map(functools.partial, wrappers.values(), functions), strict=True))

    def rebind(changes: Mapping[int, Any]) -> None:
        for holder in holders:
            if isinstance(holder, types.CellType):
                holder.cell_contents = changes.get(id(holder.cell_contents), holder.cell_contents)
            else:
                holder.update({k: changes[id(v)] for k, v in holder.items() if id(v) in changes})

    rebind({id(old): new for old, new in pairs})
    try:
        yield
    finally:
        rebind({id(new): old for old, new in pairs})


def marked_minimum(inner: Callable[..., Any]) -> Callable[..., Any]:
    """`hl.clamp` expands to `max(min(...))`, but the two have different gradients at the limits."""

    def marked(*values: Any) -> Any:
        least = inner(*values)
        return hl.reinterpret(least.type(), least) if least.type().is_float() else least

    return marked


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

    with wrapped(hl.Tuple, "__init__", remember), wrapped(hl.Func, "__setitem__", define):
        yield


def externs_renamed(rename: Callable[[str], str]) -> Any:
    """For a generator whose own Funcs are compiled: a Func's function cannot be changed later."""

    def define(original: Any, func: Any, function_name: str, *rest: Any, **named: Any) -> None:
        original(func, rename(function_name), *rest, **named)

    return wrapped(hl.Func, "define_extern", define)
