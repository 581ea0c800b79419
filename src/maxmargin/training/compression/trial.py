"""Compares a compressed model with its original, on held-out rows and in the Hilbert space."""

from __future__ import annotations

from typing import Any

import numpy as np

from maxmargin._types import Data, Floats
from maxmargin.model.compression import Compression
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import FittedModel
from maxmargin.model.readouts import Sphere, Targets
from maxmargin.model.rkhs import inner_products

#: However rare a label is, its own rows may disagree only this many times as often as all may.
_WORST_LABEL = 10
#: Bounds the error of a kernel value in float64, as a share of √(K(x, x) K(y, y)).
_KERNEL_ERROR = 2.0**-40


class Trial:
    def __init__(self, model: FittedModel[Any], X: Data, threads: int) -> None:
        self._model, self._X, self._threads = model, X, threads
        self._answers = model.predict(X, threads)
        self.squared_norms = inner_products(model.expansion, model.expansion, threads)

    def is_passed(self, student: Expansion, agreement: float) -> bool:
        answers = self._model.readout.predict(student, self._X, self._threads)
        if self._agreement(answers) < agreement:
            return False
        if isinstance(self._model.readout, Targets):
            return True
        labels = np.unique(self._answers, return_inverse=True)[1]
        misses = np.bincount(labels, answers != self._answers)
        # One row on the boundary must not decide.
        return bool((misses <= 1 + _WORST_LABEL * (1 - agreement) * np.bincount(labels)).all())

    def _agreement(self, answers: np.ndarray) -> float:
        if not isinstance(self._model.readout, Targets):
            return float(np.mean(answers == self._answers))
        errors, spread = np.mean((answers - self._answers) ** 2, axis=0), self._answers.var(axis=0)
        # Where f is constant, its rounding is the spread.
        least = (1e-9 * np.abs(self._answers).max(axis=0)) ** 2 + 1e-200
        return float(1 - np.max(errors / np.maximum(spread, least)))

    def report(self, student: Expansion) -> Compression:
        teacher, X, threads = self._model.expansion, self._X, self._threads
        squares = sum(
            ((student.scores(batch, threads) - teacher.scores(batch, threads)) ** 2).sum()
            for _, batch in teacher.batches(X)
        )
        factor = 2 if isinstance(self._model.readout, Sphere) else 1
        return Compression(
            n_support=teacher.centres.shape[0],
            n_centers=student.centres.shape[0],
            n_held_out=X.shape[0],
            agreement=self._agreement(self._model.readout.predict(student, X, threads)),
            error=factor * float(np.sqrt(squares / X.shape[0] / len(teacher.offsets))),
            distance=self._distances(student),
            intercept_change=student.offsets - teacher.offsets,
        )

    def _distances(self, student: Expansion) -> Floats:
        teacher, threads = self._model.expansion, self._threads
        squared = self.squared_norms + inner_products(student, student, threads)
        squared -= 2 * inner_products(teacher, student, threads)
        sizes = sum(
            abs(each.coefficients).T @ np.sqrt(np.abs(each.diagonal(each.centres, threads)))
            for each in (teacher, student)
        )
        return np.sqrt(np.maximum(squared, 0) + _KERNEL_ERROR * sizes**2)
