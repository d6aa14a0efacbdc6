"""The scheduler's decisions, as named questions that a search may answer otherwise."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

_Option = TypeVar("_Option", bound=Hashable)
_RIVALS = 6


class Question(NamedTuple):
    answer: str
    costs: dict[str, float]  # Of the likeliest options, as estimated.


class Choices:
    """Every option gives the same values. An answer that is not on offer is passed over."""

    def __init__(self, answers: Mapping[str, str] = {}, prefix: str = "") -> None:
        self._answers, self._prefix = answers, prefix
        self.asked: dict[str, Question] = {}

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator["Choices"]:
        """For one of several Programs, whose stages have the same names."""
        yield (inner := Choices(self._answers, f"{self._prefix}{name}: "))
        self.asked |= inner.asked

    def pick(self, question: str, costs: Mapping[_Option, float]) -> _Option:
        question = self._prefix + question
        options = {str(option): option for option in costs}
        option = options.get(self._answers.get(question, ""), min(costs, key=costs.__getitem__))
        if len(options) > 1:
            rivals = [option, *sorted(costs, key=costs.__getitem__)[:_RIVALS]]
            self.asked[question] = Question(str(option), {str(o): costs[o] for o in rivals})
        return option
