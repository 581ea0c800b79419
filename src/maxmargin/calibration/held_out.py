"""The cross-validated scores of class pairs, to which Platt scaling is fitted.

`HeldOutScores` is their one source. Each method only says how it solves a fold, by subclassing
`SolvedPairs` or `SolvedPair`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from maxmargin._arrays import Segments
from maxmargin._types import Floats, Indices
from maxmargin.formulations.base import Task
from maxmargin.formulations.data import deal_folds
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem

#: The number of folds. Each costs a warm-started solve.
FOLDS = 3
#: The KKT violation to which folds are solved. A sigmoid is not sensitive to their last digits.
_FOLD_VIOLATION = 0.1
#: A fold starts from a solution that knew its held-out rows, and forgets them only as it nears its
#: own. So its violation must also be under this fraction of the scores' spread, which with a rare
#: class or a small C is far less than the margin.
_FRACTION_OF_SPREAD = 0.5
#: In a mean or a spread a score counts as at most this many margins, so that no outlier rules it.
_SCORE_CLIP = 10.0
#: A smaller spread is the rounding of a constant.
_LEAST_SPREAD = 1e-7


def assign_folds(task: Task, random: np.random.RandomState) -> Indices:
    """Return each row's fold, stratified by class. Rows with one group id stay together.

    If that puts a whole class in one fold, no model could learn it there, so its rows are dealt one
    by one.
    """
    rows, folds = task.weight.nonzero()[0], np.zeros(len(task.weight), dtype=np.intp)
    if task.group_ids is not None:
        folds[rows] = deal_folds(task.y[rows], FOLDS, random, task.group_ids[rows])
        is_spread = np.array([(folds[own] != folds[own[:1]]).any() for own in task.groups])
        rows = rows[~is_spread[task.y[rows]]]
    folds[rows] = deal_folds(task.y[rows], FOLDS, random)
    return folds


class SolvedPairs(ABC):
    """Class pairs that have been solved, and can be solved again with some rows held out.

    The arrays have an entry for each row of each pair, and the 2-D ones a row for each fold.
    """

    def __init__(
        self, problem: DualProblem, pairs: Segments, scores: Floats, is_support: np.ndarray
    ) -> None:
        """Take the pairs' problems end to end, and each row's score under its pair's model."""
        self.rows, self.is_positive = problem.rows, problem.upper > 0
        self.pairs, self.scores, self.is_support = pairs, scores, is_support

    @abstractmethod
    def solve_folds(
        self, held: np.ndarray, goals: Floats, steps_per_row: float, control: Control
    ) -> tuple[Floats, np.ndarray]:
        """Solve each fold without its `held` rows, going on from any earlier call.

        `goals` has the KKT violation to reach in each fold and pair, or infinity to skip that one.
        Return the scores, and which folds of which pairs were solved in time.
        """


class SolvedPair(SolvedPairs):
    """A single class pair, whose folds are solved one after another."""

    def __init__(self, problem: DualProblem, scores: Floats, is_support: np.ndarray) -> None:
        super().__init__(problem, Segments.single(problem.size), scores, is_support)

    @abstractmethod
    def solve_fold(self, fold: int, held: np.ndarray, goal: float, steps_per_row: float) -> Floats:
        """Do as `solve_folds` for one fold, and return its scores."""

    def solve_folds(
        self, held: np.ndarray, goals: Floats, steps_per_row: float, control: Control
    ) -> tuple[Floats, np.ndarray]:
        scores, is_solved = np.zeros(held.shape), np.zeros(goals.shape, bool)
        for fold, goal in enumerate(goals[:, 0].tolist()):
            if goal < np.inf and not control.out_of_time():
                scores[fold] = self.solve_fold(fold, held[fold], goal, steps_per_row)
                is_solved[fold] = True
        return scores, is_solved


def without_rows(problem: DualProblem, held: np.ndarray) -> DualProblem:
    """Return the problem with β fixed at 0 on the `held` rows, whose residuals then score them."""
    lower, upper = np.where(held, 0.0, problem.lower), np.where(held, 0.0, problem.upper)
    return replace(problem, lower=lower, upper=upper)


class HeldOutScores:
    """Each row's score under the model of the other folds, started from the full solution."""

    def __init__(self, solved: SolvedPairs, folds: Indices, control: Control) -> None:
        self._solved, self._control = solved, control
        self._pairs = pairs = solved.pairs
        self._held = held = folds == np.arange(FOLDS)[:, None]
        #: The scores under the full models, which have seen every row.
        self.full = solved.scores
        #: For each pair, the standard deviation of those.
        self.spread = np.maximum(
            _mean_and_spread(self.full, np.ones(len(self.full)), pairs)[1], _LEAST_SPREAD
        )
        #: For each pair, whether `_FOLD_VIOLATION` is too coarse for its spread.
        self.are_too_rough = _FRACTION_OF_SPREAD * self.spread < _FOLD_VIOLATION

        positives = pairs.sum(solved.is_positive & ~held)
        has_both_classes = (positives > 0) & (positives < pairs.sum(~held))
        # With no support vector held out, the full model is the fold's too.
        is_due = has_both_classes & (pairs.sum(held & solved.is_support) > 0)
        self._scores, self._is_solved = self._solve(np.where(is_due, _FOLD_VIOLATION, np.inf))
        #: The held-out scores, from folds solved to `_FOLD_VIOLATION`.
        self.rough = self._held_out(self._scores, self._is_solved, self.full)

    def _solve(self, goals: Floats, steps_per_row: float = np.inf) -> tuple[Floats, np.ndarray]:
        """Solve the folds whose goal is finite. Return their scores, and which were solved."""
        if self._control.out_of_time() or not np.count_nonzero(np.isfinite(goals)):
            return np.zeros(self._held.shape), np.zeros(goals.shape, bool)
        return self._solved.solve_folds(self._held, goals, steps_per_row, self._control)

    def _held_out(self, scores: Floats, is_solved: np.ndarray, others: Floats) -> Floats:
        """Pick each row's score from the fold that held it out, or from `others` if unsolved."""
        taken = self._held & self._pairs.spread(is_solved)
        return np.where(taken.any(axis=0), scores.sum(axis=0, where=taken), others)

    def refined(self) -> Floats:
        """Return the held-out scores, solved finely enough and put on the full model's scale."""
        # With a wider spread, the margins set the scale and the intercept of every fold alike.
        pairs, is_due = self._pairs, self._is_solved & (self.spread < 1)
        if not np.count_nonzero(is_due):
            return self.rough
        goals = np.where(is_due & self.are_too_rough, _FRACTION_OF_SPREAD * self.spread, np.inf)
        # Where the optimum is a constant, no number of iterations would be enough.
        finer, is_finer = self._solve(goals, steps_per_row=1)
        scores = np.where(pairs.spread(is_finer), finer, self._scores)
        return self._held_out(_aligned(scores, self.full, ~self._held, pairs), is_due, self.rough)


def _aligned(scores: Floats, full: Floats, seen: np.ndarray, pairs: Segments) -> Floats:
    """Rescale each fold's scores to have the mean and spread of `full` on its training rows.

    With a small C a model's scores grow with its number of rows, and one row more in a class can
    move its intercept by a whole margin. The sigmoid is to serve the full model.
    """
    mean, spread = _mean_and_spread(scores, seen, pairs)
    full_mean, full_spread = _mean_and_spread(full, seen, pairs)
    scale = np.divide(full_spread, spread, out=np.ones_like(spread), where=spread > 0)
    return pairs.spread(full_mean) + (scores - pairs.spread(mean)) * pairs.spread(scale)


def _mean_and_spread(scores: Floats, counted: Floats, pairs: Segments) -> tuple[Floats, Floats]:
    """Return each pair's mean and standard deviation of clipped scores, over the `counted` rows."""
    near = np.minimum(np.maximum(scores, -_SCORE_CLIP), _SCORE_CLIP)
    count = np.maximum(pairs.sum(counted), 1)
    mean = pairs.sum(near * counted) / count
    return mean, np.sqrt(pairs.sum(np.square(near - pairs.spread(mean)) * counted) / count)
