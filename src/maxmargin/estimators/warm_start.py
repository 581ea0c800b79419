"""Starts a fit from the estimator's last one."""

from __future__ import annotations

from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.estimators.training import Observer
from maxmargin.solver.problem import DualProblem


class WarmStart(Observer):
    def __init__(self, support: Indices, coefficients: Any) -> None:
        self._support, self._coefficients = support, coefficients

    @classmethod
    def of(cls, estimator: Any) -> WarmStart | None:
        fitted = hasattr(estimator, "_model")
        return cls(estimator.support_, estimator._model.coefficients) if fitted else None

    def start(self, number: int, problem: DualProblem) -> Floats | None:
        if number >= self._coefficients.shape[1]:
            return None
        by_row = np.zeros(max(problem.rows.max(), self._support.max(initial=0)) + 1)
        by_row[self._support] = self._coefficients[:, [number]].toarray()[:, 0]
        return by_row[problem.rows]
