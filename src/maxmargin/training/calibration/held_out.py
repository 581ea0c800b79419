"""A class pair's scores on rows that its model has not seen, by cross-validation."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.control import Control
from maxmargin.solver.descent import approximate
from maxmargin.solver.duality import assess
from maxmargin.solver.fit import Fit
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.starts import starting_near

FOLDS = 3
#: The folds settle a sigmoid between them, which is not sensitive to their last digits.
_FOLD_VIOLATION = 0.1
#: A fold starts from a solution that knew its held-out rows, and forgets them only as it nears its
#: own. So its violation must also be under this share of the scores' spread, which with a rare
#: class or a small C is far less than the margin.
_SHARE_OF_SPREAD = 0.5
#: In a mean or a spread a score counts as at most this many margins, so that no outlier rules it.
_FARTHEST = 10.0
#: A smaller spread is the rounding of a constant.
_LEAST_SPREAD = 1e-7


def assign_folds(labels: Indices, weight: Floats, random: np.random.RandomState) -> Indices:
    """Deals the rows of each class, shuffled, into the folds."""
    rows = random.permutation(np.flatnonzero(weight))
    folds = np.zeros(len(labels), dtype=np.intp)
    folds[rows[np.argsort(labels[rows], kind="stable")]] = np.arange(len(rows)) % FOLDS
    return folds


class HeldOutScores:
    """Each row's score under the model of the other folds, started from the full solution.

    A held-out row stays in the problem with β pinned to zero, so its score is in its residual.
    """

    def __init__(
        self,
        problem: DualProblem,
        backend: LocalBackend,
        fit: Fit,
        folds: Indices,
        control: Control,
    ) -> None:
        self._backend, self._control = backend, control
        self._sign, margin = np.where(problem.upper > 0, 1.0, -1.0), fit.margin
        #: Under the full model, which has seen every row.
        self.full = (problem.target - backend.residuals()) / margin + fit.offset
        #: Each fold's held-out rows, its scores of all rows, and its problem to continue from.
        self._solved: list[tuple[np.ndarray, Floats, DualProblem]] = []
        #: As the folds give them at `_FOLD_VIOLATION`.
        self.rough = self.full.copy()
        #: The standard deviation of the full model's scores.
        self.spread = max(_mean_and_spread(self.full)[1], _LEAST_SPREAD)
        self.are_too_rough = _SHARE_OF_SPREAD * self.spread < _FOLD_VIOLATION
        if control.out_of_time():
            return
        beta = backend.coefficients()
        if problem.kind == "nu-margin":  # the same model as a soft margin, which any fold can meet
            beta = beta / margin
            problem = DualProblem(
                problem.rows, self._sign, problem.lower / margin, problem.upper / margin, beta
            )
            self._backend = backend.variant(problem)
        for fold in range(FOLDS):
            self._hold_out(folds == fold, problem, beta)

    def _hold_out(self, held: np.ndarray, problem: DualProblem, beta: Floats) -> None:
        remaining = self._sign[~held]
        lacks_a_class = abs(remaining.sum()) == len(remaining)
        # With no support vector held out, the full model is the fold's too.
        if not beta[held].any() or lacks_a_class or self._control.out_of_time():
            return
        lower, upper = np.where(held, 0.0, problem.lower), np.where(held, 0.0, problem.upper)
        fold = starting_near(replace(problem, lower=lower, upper=upper), beta)
        scores, end = self._descend(fold, _FOLD_VIOLATION, self._control)
        self.rough[held] = scores[held]
        self._solved.append((held, scores, replace(fold, start=end)))

    def _descend(
        self, fold: DualProblem, violation: float, control: Control
    ) -> tuple[Floats, Floats]:
        """Every row's score at that violation, and β."""
        part = self._backend.variant(fold)
        approximate(part, control, violation)
        offset = assess(part, control.tol).offset
        return self._sign - part.residuals() + offset, part.coefficients()

    def refined(self) -> Floats:
        """From folds that are solved finely enough for `spread`, and on the full model's scale."""
        if self.spread >= 1:  # the margins set the scale and the offset, of every fold alike
            return self.rough
        result = self.full.copy()
        # Where the optimum is a constant, no number of steps would be enough.
        control = replace(self._control, max_iter=min(self._control.max_iter, len(result)))
        for held, scores, fold in self._solved:
            if self.are_too_rough and not control.out_of_time():
                scores, _ = self._descend(fold, _SHARE_OF_SPREAD * self.spread, control)
            result[held] = _aligned(scores, self.full, held)
        return result


def _aligned(scores: Floats, full: Floats, held: np.ndarray) -> Floats:
    """A fold's held-out scores, under the affine map that makes its others look like `full`.

    With a small C a model's scores grow with its number of rows, and one row more in a class can
    move its offset by a whole margin. The sigmoid is to serve the full model.
    """
    seen = ~held
    mean, spread = _mean_and_spread(scores[seen])
    full_mean, full_spread = _mean_and_spread(full[seen])
    return full_mean + (scores[held] - mean) * (full_spread / spread if spread else 1.0)


def _mean_and_spread(scores: Floats) -> tuple[float, float]:
    near = np.minimum(np.maximum(scores, -_FARTHEST), _FARTHEST)
    mean = float(near.sum()) / len(near)
    return mean, (float(np.square(near - mean).sum()) / len(near)) ** 0.5
