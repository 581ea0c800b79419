"""Solves one kernel's problems for rising C and for several folds, each from its neighbour.

A held-out row stays in the problem as a variable pinned to zero. So the folds share one packed
data set and one cache of kernel rows, and the row's score is in its residual.

A step along C often moves few variables. It then runs in float64, where the certificate needs no
pass over the support vectors. Once steps cost more than that pass, a fold goes on in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.running import side_by_side
from maxmargin.estimators.training import Afterwards, Fit, Trainer
from maxmargin.estimators.warm_start import bounds_of, carried, mostly_bounded
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.profile import Profile
from maxmargin.solver.starts import starting_near

#: Float64 pays while a step computes fewer kernel values than this × (support vectors)².
_FLOAT64_STEP = 1.5
#: It is tried if a cold fit takes no more passes over the support vectors than this,
_EASY_PASSES = 3
#: and while C grows by no more than this factor at a time.
_LONGEST_FLOAT64_STEP = 10.5


@dataclass
class _Solved:
    """A fold's last solution, in the fold's own variables."""

    C: float
    beta: Floats
    bound: Floats
    #: None if there is no memory to keep it, or if the next step should leave it.
    backend: LocalBackend | None
    #: Whether this is the shared back end's variant, with the held-out rows.
    shared: bool


def _holds_matrix(trainer: Trainer, size: int) -> bool:
    policy, kernel = trainer.policy, trainer.rows
    return policy.is_one_block(size, kernel) or policy.cache_need(size, kernel) > 0


def bytes_kept(trainer: Trainer, size: int, folds: int) -> float:
    """About what a problem's back ends hold between steps: its matrix, or else its packed rows."""
    if _holds_matrix(trainer, size):
        return 8.0 * size * size
    return size * folds * (4.0 * trainer.rows.cost + 128)


class _Series:
    """One class pair or target, through all folds and values of C."""

    def __init__(self, trainer: Trainer, precise: Trainer, rows: Indices, keep: bool) -> None:
        self._trainer, self._precise, self._rows, self._keep = trainer, precise, rows, keep
        #: Whether precision is a choice. A cached matrix is worth sharing however hard the steps.
        self._chooses = precise is not trainer and not _holds_matrix(trainer, len(rows))
        self._sharing = keep
        self._solved: dict[int, _Solved] = {}
        self._neighbour: LocalBackend | None = None
        #: Σ β K(row, ·) of the last solution for each of `rows`, if float64 has vouched for it.
        self.sums: Floats | None = None

    def solve(
        self, problem: DualProblem, fold: int, C: float, threads: int, afterwards: Afterwards | None
    ) -> Fit:
        if afterwards is not None:
            # Calibration takes every variable for a training row, and makes variants of its own.
            self._keep = self._sharing = False
        last = self._solved.get(fold)
        backend, shared = self._start(problem, last, C, threads)
        fit = self._trainer.solve(backend, self._trainer.control)
        if afterwards is not None:
            afterwards(problem, backend, fit)
        fit.profile = _take(backend.profile)
        _put_on_bounds(fit, problem)

        if self._chooses and self._sharing and not self._solved:
            one_pass = len(fit.rows) * problem.size
            shared = self._sharing = fit.profile.kernel_values <= _EASY_PASSES * one_pass
            if shared:
                backend = self._share(replace(problem, start=backend.coefficients()), threads)
        beta, self.sums = backend.coefficients(), None
        if shared and problem.size < len(self._rows):
            beta = beta[np.searchsorted(self._rows, problem.rows)]
            if backend.precise:
                self.sums = backend.given_problem.target - backend.residuals()

        costly = fit.profile.kernel_values > _FLOAT64_STEP * len(fit.rows) ** 2
        leave = not self._keep or (self._chooses and shared and costly and last is not None)
        self._solved[fold] = _Solved(
            C, beta, bounds_of(problem), None if leave else backend, shared
        )
        return fit

    def _start(
        self, problem: DualProblem, last: _Solved | None, C: float, threads: int
    ) -> tuple[LocalBackend, bool]:
        """A back end at the best start that is at hand, and whether it is a shared one."""
        if (better := self._trainer.cold_start(problem)) is not problem:
            self._sharing = False
            return self._trainer.load(better, threads), False
        if last is None:
            # Where there is a choice, the first fold shows in float32 how hard the problem is.
            if self._sharing and (self._solved or not self._chooses):
                return self._share(problem, threads), True
            return self._trainer.load(problem, threads), False
        leap = self._chooses and last.shared and _LONGEST_FLOAT64_STEP * last.C < C
        if last.backend is not None and not leap:
            return _step(last.backend, C / last.C), last.shared
        guess = carried(last.beta, last.bound, bounds_of(problem))
        return self._trainer.load(starting_near(problem, guess), threads), False

    def _share(self, problem: DualProblem, threads: int) -> LocalBackend:
        """A fold's back end on the rows of all folds, started from the fold before."""
        if problem.size < len(self._rows):
            problem = _among(problem, self._rows)
        before = self._neighbour
        if before is None:
            self._neighbour = self._precise.load(problem, threads)
        else:
            self._neighbour = before.variant(starting_near(problem, before.coefficients()))
        return self._neighbour


def _put_on_bounds(fit: Fit, problem: DualProblem) -> None:
    """Undoes the last-digit drift of bounds that were scaled step by step."""
    by_row = np.zeros(problem.rows.max() + 1)
    by_row[problem.rows] = bounds_of(problem)
    bound = by_row[fit.rows]
    full = np.abs(fit.coefficients) > (1 - 1e-14) * bound
    fit.coefficients = np.where(full, np.sign(fit.coefficients) * bound, fit.coefficients)


def _among(problem: DualProblem, rows: Indices) -> DualProblem:
    """The problem with a variable for each of `rows`. New ones are pinned, and have no label."""
    target, lower, upper, start = columns = np.zeros((4, len(rows)))
    places = np.searchsorted(rows, problem.rows)
    columns[:, places] = problem.target, problem.lower, problem.upper, problem.start
    return replace(problem, rows=rows, target=target, lower=lower, upper=upper, start=start)


def _step(backend: LocalBackend, ratio: float) -> LocalBackend:
    """The same problem with C multiplied by `ratio`, which is at least 1."""
    old, beta = backend.given_problem, backend.coefficients()
    # Scaled just as `inflate` scales β, so that what is on a bound stays exactly on it.
    new = replace(old, lower=ratio * old.lower, upper=ratio * old.upper, start=ratio * beta)
    if not mostly_bounded(beta, bounds_of(old)):
        return backend.variant(starting_near(new, carried(beta, bounds_of(old), bounds_of(new))))
    following = backend.variant(replace(new, start=beta))
    following.inflate(ratio)
    return following.variant(new)


def _take(profile: Profile) -> Profile:
    """The work since the last call. Variants share one profile."""
    taken = Profile(profile.kernel_values, profile.rounds, dict(profile.seconds))
    profile.kernel_values = 0
    profile.seconds.clear()
    return taken


class Continuation:
    """Stands in for the trainer of estimators that differ only in C and in their rows' weights."""

    def __init__(
        self,
        trainer: Trainer,
        X: Data,
        members: Sequence[Indices],
        folds: int,
        budget: float,
    ) -> None:
        """`members` are the sorted rows of each problem over all folds. `budget` is in bytes."""
        self.trainer, self.control, self._X = trainer, trainer.control, X
        precise = trainer
        spent = np.cumsum([bytes_kept(trainer, len(rows), folds) for rows in members])
        if type(trainer) is Trainer:
            precise = copy(trainer)
            precise.policy = replace(trainer.policy, float32_allowed=False)
        else:  # a device chooses its own precision, and plans its memory for one problem
            spent[1:] = np.inf
        self._members = members
        self._series = [
            _Series(trainer, precise, rows, bool(total <= budget))
            for rows, total in zip(members, spent, strict=True)
        ]
        self._fold, self._C = 0, 0.0
        self._fits: list[Fit] = []

    def fit(self, model: Any, y: Any, weight: Floats, fold: int = 0) -> None:
        """Fits a prepared estimator. A fold's values of C must come in rising order."""
        self._fold, self._C = fold, float(model.C)
        self._fits = model._train(self, y, weight)
        model._record(self.trainer.kernel, self.trainer.origin, self._X, y, weight, self._fits)

    def solve_all(
        self,
        problems: Sequence[Callable[[], DualProblem]],
        sizes: Sequence[int],
        afterwards: Afterwards | None = None,
        classes: Sequence[Indices] = (),
    ) -> list[Fit]:
        lanes = self.trainer.lanes(sizes)
        threads = max(self.trainer.threads // lanes, 1)

        def work(at: int) -> Fit:
            problem = problems[at]()
            if not problem.split:
                problem = problem.take(np.argsort(problem.rows, kind="stable"))
            return self._series[at].solve(problem, self._fold, self._C, threads, afterwards)

        return side_by_side(work, range(len(sizes)), lanes, self.control)

    def scores(self, rows: Indices) -> Floats | None:
        """The last fit's scores, of shape (len(rows), outputs), if the residuals hold them all."""
        columns = []
        for series, members, fit in zip(self._series, self._members, self._fits, strict=True):
            places = np.minimum(np.searchsorted(members, rows), len(members) - 1)
            if series.sums is None or (members[places] != rows).any():
                return None
            columns.append(series.sums[places] + fit.offset)
        return np.column_stack(columns)


def members_of(model: Any, y: Any, weight: Floats) -> list[Indices]:
    """The sorted rows of each of a prepared estimator's problems."""
    if not hasattr(model, "classes_"):
        return [np.flatnonzero(weight)] * y.shape[1]
    own = [np.flatnonzero((y == label) & (weight > 0)) for label in range(len(model.classes_))]
    return [np.union1d(first, second) for first, second in combinations(own, 2)]
