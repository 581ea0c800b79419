"""Starts a fit from an earlier model. A start changes the time, never the optimum."""

from __future__ import annotations

from typing import Any

import numpy as np

from maxmargin._types import Floats
from maxmargin.machines.base import Task
from maxmargin.model import voting
from maxmargin.model.fitted import FittedModel
from maxmargin.solver.problem import DualProblem
from maxmargin.training.observer import Observer


class WarmStart(Observer):
    """Knows rows by their numbers, and classes by their labels."""

    def __init__(self, previous: FittedModel[Any], task: Task) -> None:
        self._previous, self._machine = previous, task.machine
        self._coefficients = previous.expansion.coefficients
        #: For each new output that the model had: its number there, and the sign between them.
        self._former: dict[int, tuple[int, float]]
        if previous.classes is None or task.census.classes is None:
            self._former = {at: (at, 1.0) for at in range(self._coefficients.shape[1])}
            return
        old = {pair: (at, 1.0) for at, pair in enumerate(_pairs(previous.classes))}
        old |= {pair[::-1]: (at, -1.0) for pair, (at, _) in old.items()}
        new = enumerate(_pairs(task.census.classes))
        self._former = {at: old[pair] for at, pair in new if pair in old}

    def start(self, number: int, problem: DualProblem) -> Floats | None:
        if not self.has_guess(number):
            return None
        (output, sign), previous = self._former[number], self._previous
        own = slice(*self._coefficients.indptr[output : output + 2])
        beta, weight = np.zeros((2, max(problem.rows.max(), previous.support.max()) + 1))
        beta[previous.support[self._coefficients.indices[own]]] = (
            sign * self._coefficients.data[own]
        )
        weight[previous.support] = previous.weights
        beta, weight = beta[problem.rows], weight[problem.rows]
        if not beta.any():
            return None
        return self._machine.guess(problem, beta, weight, previous.prices[output])

    def has_guess(self, number: int) -> bool:
        if number not in self._former:
            return False
        output, starts = self._former[number][0], self._coefficients.indptr
        return bool(starts[output + 1] > starts[output])

    def knows_every_row(self, problem: DualProblem) -> bool:
        return bool(problem.rows.max() < self._previous.shape[0])


def _pairs(classes: np.ndarray) -> list[tuple[Any, Any]]:
    """The labels of each class pair, the one with positive coefficients first."""
    labels = classes.tolist()
    if len(labels) == 2:
        return [(labels[1], labels[0])]
    return [(labels[a], labels[b]) for a, b in zip(*voting.pairs(len(labels)), strict=True)]
