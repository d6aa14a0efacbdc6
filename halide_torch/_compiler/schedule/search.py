"""Proposes schedules to measure: the best so far, with one of its decisions changed."""

import collections
from collections.abc import Mapping
from typing import TypeAlias

from ..rewrites.choices import Question

Answers: TypeAlias = dict[str, str]

_HOPELESS = 8  # Times the estimate for the option that was taken.


class Search:
    def __init__(self, questions: Mapping[str, Question]) -> None:
        self.best: Answers = {}
        self._questions = questions
        self._tried: set[tuple[str, str]] = set()
        self._attempts = collections.Counter[str]()

    def propose(self) -> Answers | None:
        """First the decisions that bear on the most work, and that the estimates left most open."""
        promise = {}
        for name, (answer, costs) in self._questions.items():
            taken = max(costs[answer], 1)
            for option, cost in costs.items():
                if option != answer and (name, option) not in self._tried:
                    closeness = min(taken / max(cost, 1), 1)
                    if closeness * _HOPELESS > 1:
                        promise[name, option] = taken * closeness / 4 ** self._attempts[name]
        if not promise:
            return None
        name, option = max(promise, key=promise.__getitem__)
        self._tried.add((name, option))
        self._attempts[name] += 1
        return self.best | {name: option}

    def adopt(self, answers: Answers, questions: Mapping[str, Question]) -> None:
        self._tried |= {
            (name, self._questions[name].answer) for name in answers.keys() & self._questions
        }
        self.best, self._questions = answers, questions
