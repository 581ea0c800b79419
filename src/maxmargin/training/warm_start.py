"""Starts a fit from the estimator's last one. A start changes the time, never the optimum."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from maxmargin._types import Floats
from maxmargin.model import voting
from maxmargin.solver.problem import HARD_KINDS, DualProblem
from maxmargin.training.trainer import Observer

#: From this share of its bound, a coefficient is on it but for rounding.
_FULL = 1 - 1e-9


def bounds_of(problem: DualProblem) -> Floats:
    """The largest |β| of each variable."""
    return np.maximum(problem.upper, -problem.lower)


def mostly_bounded(beta: Floats, bound: Floats) -> bool:
    """Whether β is held by its bounds more than by the margin, and so grows in step with C."""
    return bool(2 * np.count_nonzero(np.abs(beta) > _FULL * bound) > np.count_nonzero(beta))


def carried(beta: Floats, old_bound: Floats, new_bound: Floats) -> Floats:
    """A guess at β once its bounds have moved. The variables on them move with them."""
    guess = beta
    if mostly_bounded(beta, old_bound):
        guess = np.divide(beta, old_bound, out=np.zeros_like(beta), where=beta != 0) * new_bound
    return np.where(np.abs(beta) > _FULL * old_bound, np.sign(beta) * new_bound, guess)


class WarmStart(Observer):
    """Knows rows by their numbers, and classes by their labels."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._support, self._coefficients = estimator.support_, estimator._model.coefficients
        self._n_rows = estimator.shape_fit_[0]
        self._numbers = {pair: number for number, pair in enumerate(_outputs(estimator))}
        # An imported model does not know its bounds.
        self._weight = getattr(estimator, "_support_weight", np.ones(len(self._support)))
        self._prices = getattr(estimator, "_prices", None)
        self._new_outputs: list[tuple[Any, Any]] | None = None

    @classmethod
    def of(cls, estimator: Any) -> WarmStart | None:
        """Call before the new fit changes the estimator."""
        return cls(estimator) if hasattr(estimator, "_model") else None

    def start(self, number: int, problem: DualProblem) -> Floats | None:
        output, sign = self._former(number)
        if output is None or not len(self._support):
            return None
        coefficients = sign * self._coefficients[:, [output]].toarray()[:, 0]
        beta, weight = (self._by_variable(each, problem) for each in (coefficients, self._weight))
        price = math.inf if self._prices is None else self._prices[output]
        if not beta.any():
            return None
        if problem.kind == "novelty":
            return _novelty_guess(beta, weight, problem)
        if problem.kind in HARD_KINDS or math.isinf(price):
            return beta
        if problem.kind == "nu-margin":  # the model was divided by its margin
            beta, price = beta / price, 1.0
        return carried(beta, price * weight, bounds_of(problem))

    def has_guess(self, number: int) -> bool:
        output, starts = self._former(number)[0], self._coefficients.indptr
        return output is not None and bool(starts[output + 1] > starts[output])

    def knows_every_row(self, problem: DualProblem) -> bool:
        return bool(problem.rows.max() < self._n_rows)

    def _former(self, number: int) -> tuple[int | None, float]:
        """The last fit's number for this problem, and the sign between their coefficients."""
        if not self._numbers:
            return (number if number < self._coefficients.shape[1] else None), 1.0
        self._new_outputs = self._new_outputs or _outputs(self._estimator)
        pair = self._new_outputs[number]
        for labels, sign in ((pair, 1.0), (pair[::-1], -1.0)):
            if labels in self._numbers:
                return self._numbers[labels], sign
        return None, 1.0

    def _by_variable(self, values: Floats, problem: DualProblem) -> Floats:
        by_row = np.zeros(max(problem.rows.max(), self._support.max()) + 1)
        by_row[self._support] = values
        return by_row[problem.rows]


def _outputs(estimator: Any) -> list[tuple[Any, Any]]:
    """The labels of each class pair, the one with positive coefficients first."""
    labels = np.asarray(getattr(estimator, "classes_", [])).tolist()
    if len(labels) == 2:
        return [(labels[1], labels[0])]
    return [(labels[a], labels[b]) for a, b in zip(*voting.pairs(len(labels)), strict=True)]


def _novelty_guess(coefficients: Floats, weight: Floats, problem: DualProblem) -> Floats:
    """Works at any scale of the coefficients, since SVDD's sum to 1."""
    share = np.divide(coefficients, weight, out=np.zeros(problem.size), where=weight > 0)
    full = share > _FULL * share.max()
    if np.count_nonzero(full) == 1:  # no sign of a bound, so only the sum tells the scale
        return coefficients * (problem.start.sum() / coefficients.sum())
    return np.where(full, 1.0, share / share.max()) * problem.upper
