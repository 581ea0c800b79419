"""Fits estimators that differ only in C and in their rows' weights, sharing the work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.regression import NuSVR
from maxmargin.solver.decomposition import Solution
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.profile import Profile
from maxmargin.tiles.native import NativeRows
from maxmargin.training.running import side_by_side
from maxmargin.training.search.series import ChainedSeries, Result, StackedSeries, Step
from maxmargin.training.trainer import Afterwards, Fit, Trainer


def _holds_matrix(trainer: Trainer, size: int) -> bool:
    policy, kernel = trainer.policy, trainer.rows
    return policy.is_one_block(size, kernel) or policy.cache_need(size, kernel) > 0


def bytes_kept(trainer: Trainer, size: int, folds: int) -> float:
    """About what a problem's back ends hold between steps: its matrix, or else its packed rows."""
    if _holds_matrix(trainer, size):
        return 8.0 * size * size
    return size * folds * (4.0 * trainer.rows.cost + 128)


class Continuation:
    """Stands in for their trainer."""

    def __init__(
        self,
        trainer: Trainer,
        X: Data,
        y: Any,
        weights: Mapping[int, Floats],
        members: Sequence[Indices],
        budget: float,
    ) -> None:
        """`weights` are the rows' in each fold, by its number. `members` are the sorted rows of
        each problem over all folds. `budget` is in bytes."""
        self.trainer, self.control = trainer, trainer.control
        self._X, self._y, self._weights, self._members = X, y, weights, members
        self._budget = budget
        self._series: list[ChainedSeries | StackedSeries] = []
        self._fold, self._C = 0, 0.0
        self._problems: dict[int, Sequence[Callable[[], DualProblem]]] = {}
        self._results: list[Result] = []

    def fit(self, model: Any, fold: int = 0) -> None:
        """Fits a prepared estimator. Values of C must come in rising order."""
        self._series = self._series or self._plan(model)
        if model.C != self._C:
            self._problems = {at: model._problems(self._y, w) for at, w in self._weights.items()}
        if fold != self._fold:
            self._results = []
        self._unproven = Solution.unproven(tube=float(getattr(model, "epsilon", 0.0)))
        self._fold, self._C, weight = fold, float(model.C), self._weights[fold]
        fits = self._fits = model._train(self, self._y, weight)
        model._record(self.trainer.kernel, self.trainer.origin, self._X, self._y, weight, fits)

    def _plan(self, model: Any) -> list[ChainedSeries | StackedSeries]:
        trainer, folds = self.trainer, len(self._weights)
        on_cpu = type(trainer) is Trainer
        spent = np.cumsum([bytes_kept(trainer, len(rows), folds) for rows in self._members])
        if not on_cpu:  # a device plans its memory for one problem
            spent[1:] = np.inf
        stacks = on_cpu and isinstance(trainer.rows, NativeRows)
        stacks &= not (isinstance(model, NuSVR) or hasattr(model, "predict_proba"))
        series: list[ChainedSeries | StackedSeries] = []
        for rows, total in zip(self._members, spent, strict=True):
            keep, holds = bool(total <= self._budget), _holds_matrix(trainer, len(rows))
            if stacks and not (keep and holds):
                series.append(StackedSeries(trainer, rows))
            else:
                series.append(ChainedSeries(trainer, rows, keep=keep, precise=holds))
        return series

    def solve_all(
        self,
        problems: Sequence[Callable[[], DualProblem]],
        sizes: Sequence[int],
        afterwards: Afterwards | None = None,
        classes: Sequence[Indices] = (),
    ) -> list[Fit]:
        lanes = self.trainer.lanes(sizes)
        threads = max(self.trainer.threads // lanes, 1)

        def work(at: int) -> Result:
            if at and self.control.out_of_time():
                return Result(self._left_as_it_was(at), None)
            builders = {fold: each[at] for fold, each in self._problems.items()}
            return self._series[at].solve(Step(self._C, builders, threads, afterwards), self._fold)

        self._results = side_by_side(work, range(len(sizes)), lanes, self.control)
        return [result.fit for result in self._results]

    def _left_as_it_was(self, number: int) -> Fit:
        """The fit for the last C is feasible for this one, which is no smaller."""
        if not self._results or not len((last := self._results[number].fit).rows):
            return Fit.of_zero(self._unproven)
        solution = Solution.unproven(last.solution.primal.offset, last.solution.primal.tube)
        return Fit.of(solution, last.rows, last.coefficients, Profile())

    def scores(self, rows: Indices) -> Floats | None:
        """The last fit's scores, of shape (len(rows), outputs), if the residuals hold them all."""
        columns = []
        for fit, (_, sums), members in zip(self._fits, self._results, self._members, strict=True):
            places = np.minimum(np.searchsorted(members, rows), len(members) - 1)
            if sums is None or (members[places] != rows).any():
                return None
            columns.append(sums[places] + fit.offset)
        return np.column_stack(columns)


def members_of(model: Any, y: Any, weight: Floats) -> list[Indices]:
    """The sorted rows of each of a prepared estimator's problems."""
    if not hasattr(model, "classes_"):
        return [np.flatnonzero(weight)] * y.shape[1]
    return [np.union1d(*pair) for pair in combinations(model._members(y, weight), 2)]
