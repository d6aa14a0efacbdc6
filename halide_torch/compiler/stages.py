"""Reads the structure of a pipeline. The binding exposes expressions only as text."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import halide as hl

_NAME = r"[\w$.]+"
_read_by_conditions: set[str] = set()  # A Func's name is unique within a process.


@contextlib.contextmanager
def conditions_noted() -> Iterator[None]:
    """The binding cannot give back what `RDom.where` was told."""
    where = hl.RDom.where

    def noting(domain: Any, condition: Any) -> None:
        where(domain, condition)
        _read_by_conditions.update(re.findall(rf"({_NAME})\(", repr(condition)))

    with mock.patch.object(hl.RDom, "where", noting):
        yield


@dataclass(frozen=True)
class Call:
    callee: str
    arguments: tuple[str, ...]
    variables: tuple[frozenset[str], ...]  # The loop variables in each argument.
    irregular: frozenset[str]  # Those along which it does not step one element at a time.
    sources: frozenset[str]  # Every name that its arguments depend on.
    unbounded: bool  # An argument comes from data, and is not clamped.

    @property
    def mentioned(self) -> frozenset[str]:
        return frozenset().union(*self.variables)

    def seen_through(self, outer: "Call", parameters: Sequence[str]) -> "Call":
        """This call, made by the Func that `outer` calls, in the variables of `outer`."""
        given = dict(zip(parameters, outer.variables, strict=True))

        def renamed(names: frozenset[str]) -> frozenset[str]:
            return frozenset().union(*(given.get(name, [name]) for name in names))

        variables = tuple(map(renamed, self.variables))
        irregular = renamed(self.irregular) | (outer.irregular & frozenset().union(*variables))
        return replace(self, variables=variables, irregular=irregular)


@dataclass(frozen=True, eq=False)
class Stage:
    """A Func's pure definition, or one of its updates."""

    func: Any
    update: int | None
    place: tuple[str, ...]  # The left-hand side.
    text: str  # The right-hand side.
    pure: tuple[str, ...]
    reduced: tuple[str, ...]
    calls: tuple[Call, ...]  # Distinct calls, those to the Func itself included.

    @property
    def handle(self) -> Any:
        return self.func if self.update is None else self.func.update(self.update)

    @property
    def rvars(self) -> list[Any]:
        return [] if self.update is None else list(self.func.rvars(self.update))

    @property
    def variables(self) -> list[Any]:
        return [hl.Var(name) for name in self.pure]

    @property
    def summed(self) -> list[Any]:
        """The RVars that do not move the point written to."""
        moving = set(re.findall(_NAME, " ".join(self.place)))
        return [rvar for rvar in self.rvars if rvar.name() not in moving]

    @property
    def moving(self) -> list[Any]:
        summed = {rvar.name() for rvar in self.summed}
        return [rvar for rvar in self.rvars if rvar.name() not in summed]

    @property
    def indices(self) -> list[Any]:
        """The RVars that are a whole index by themselves, and so write no point twice."""
        return [rvar for rvar in self.moving if rvar.name() in self.place]

    @property
    def has_few_points(self) -> bool:
        """A guess, for a sum over more dimensions than it has free ones."""
        return len(self.summed) > len(self.pure) and (self.gathers or len(self.summed) > 1)

    @property
    def gathers(self) -> bool:
        """Whether each point of the Func is computed on its own."""
        return len(self.pure) == len(self.place)

    @property
    def copies(self) -> bool:
        return len(self.calls) == 1 and self.text.endswith(
            f"({', '.join(self.calls[0].arguments)})"
        )

    @property
    def accumulates(self) -> bool:
        """Whether it reads the Func only where it writes."""
        own = [call.arguments for call in self.calls if call.callee == self.func.name()]
        return own == [self.place] and self.func.name() not in _read_by_conditions

    @property
    def adds_in_place(self) -> bool:
        """Whether it is `f[place] += term`, with a term that does not read f."""
        value, call = self.text, re.escape(f"{self.func.name()}(")
        while value.startswith("(let "):
            *_, value = _split(value, 1, " in ")
        return (
            self.accumulates
            and len(re.findall(rf"(?<![\w$.]){call}", self.text)) == 1
            and bool(
                re.match(rf"\((\(\w+\))?{call}{re.escape(', '.join(self.place))}\) \+ ", value)
            )
        )


def funcs_of(outputs: Sequence[Any]) -> list[Any]:
    """Every Func that the outputs need, producers first."""
    pipeline = hl.Pipeline(list(outputs))
    funcs = []
    for index in itertools.count():
        try:
            funcs.append(pipeline.get_func(index))
        except hl.HalideError:
            break
    return funcs


def stages_of(outputs: Sequence[Any]) -> dict[str, list[Stage]]:
    """By Func name, producers first. Extern Funcs have no stages."""
    funcs = funcs_of(outputs)
    names = {func.name() for func in funcs}
    return {
        func.name(): []
        if func.is_extern()
        else [
            _read(func, update, names) for update in (None, *range(func.num_update_definitions()))
        ]
        for func in funcs
    }


def _read(func: Any, update: int | None, func_names: Collection[str]) -> Stage:
    args = tuple(var.name() for var in func.args())
    if update is None:
        place, values, reduced = args, func.values(), ()
    else:
        place = tuple(_as_argument(_text(index)) for index in func.update_args(update))
        values = func.update_values(update)
        reduced = tuple(rvar.name() for rvar in func.rvars(update))
    pure = tuple(arg for arg, index in zip(args, place, strict=True) if arg == index)
    text = ", ".join(map(_text, values))
    whole = ", ".join((*place, text))

    lets: dict[str, frozenset[str]] = {}

    def names_in(expression: str) -> frozenset[str]:
        return frozenset().union(*(lets.get(w, [w]) for w in re.findall(_NAME, expression)))

    def variables_in(expression: str) -> frozenset[str]:
        return names_in(expression) & {*pure, *reduced}

    irregular_lets: set[str] = set()
    for let in re.finditer(rf"let ({_NAME}) = ", whole):
        value = next(_split(whole, let.end(), " in "))
        lets[let[1]] = names_in(value)
        if _is_irregular(value, irregular_lets):
            irregular_lets.add(let[1])
    calls: dict[Call, None] = {}
    for match in re.finditer(rf"({_NAME})\(", whole):
        if match[1] in func_names:
            arguments = tuple(filter(None, _split(whole, match.end(), ", ")))
            irregular = variables_in(
                " ".join(a for a in arguments if _is_irregular(a, irregular_lets))
            )
            variables, sources = tuple(map(variables_in, arguments)), names_in(" ".join(arguments))
            unclamped = names_in(" ".join(a for a in arguments if not a.startswith("max(min(")))
            unbounded = not unclamped.isdisjoint(func_names)
            calls[Call(match[1], arguments, variables, irregular, sources, unbounded)] = None
    return Stage(func, update, place, text, pure, reduced, tuple(calls))


def _is_irregular(index: str, irregular_lets: Collection[str]) -> bool:
    """Halide peels a clamp that is marked likely off the loop; any other function stays."""
    if set(re.findall(_NAME, index)) & set(irregular_lets):
        return True
    return "likely(" not in index and bool(re.search(r"[*/%]|\w\(", index))


def _text(expression: Any) -> str:
    return repr(expression).partition(": ")[2].removesuffix(">")


def _as_argument(text: str) -> str:
    """As Halide prints it in a call, which is without its outer parentheses."""
    inside = next(_split(text, 1, ", "), "") if text.startswith("(") else ""
    return inside if text == f"({inside})" and not inside.startswith("let ") else text


def _split(text: str, start: int, separator: str) -> Iterator[str]:
    """The pieces from `start` to the end of the enclosing parentheses."""
    depth = 0
    for token in re.compile(rf"[()]|{separator}").finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth < 0 or (depth == 0 and token[0] == separator):
            yield text[start : token.start()]
            start = token.end()
        if depth < 0:
            return
