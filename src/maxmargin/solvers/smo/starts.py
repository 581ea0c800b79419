"""Where SMO starts: at a saved β, an earlier model, or a linear solver's answer.

A start changes the time, and not the optimum. `training.plan` chooses among them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, dense, runs, sample_of
from maxmargin._idioms import lazy
from maxmargin._types import Floats, Indices
from maxmargin.backends.factory import BackendFactory
from maxmargin.formulations.base import RowSource, Task
from maxmargin.model import voting
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design
from maxmargin.optim.feasible_points import starting_near
from maxmargin.optim.paths import ColdStart
from maxmargin.optim.problem import (
    DualProblem,
    ProblemBatch,
    SparseBeta,
    variable_names,
)
from maxmargin.solvers.linear.coordinate_descent import descent_start
from maxmargin.solvers.linear.interior_point import interior_point_start
from maxmargin.solvers.linear.zero_optimum import projection_start
from maxmargin.tiles.interface import KernelRows

#: SMO beats an interior point if at most this fraction of the variables are support vectors.
_FEW_SUPPORT = 0.2
#: So many more are allowed for each feature, since an interior point costs more with each.
_SUPPORT_PER_FEATURE = 1.5
#: The rows from which a novelty detector's start estimates the density: one batch of a tile.
_DENSITY_SAMPLE = 24


class Start(ABC):
    """A guess at β for some of a task's outputs. The guess need not be feasible."""

    #: For each output, whether there is a guess. Such a problem is taken up even with no time left.
    covers: np.ndarray

    @abstractmethod
    def guess(self, output: int, problem: DualProblem) -> Floats | None:
        """Guess β for an output that is covered, or return None if nothing fits its problem."""

    def guess_batch(self, outputs: Indices, batch: ProblemBatch) -> Floats:
        """Guess β for a batch of problems. One that has no guess keeps its start."""
        parts = []
        for output, problem in zip(outputs.tolist(), batch.problems(), strict=True):
            guess = self.guess(output, problem) if self.covers[output] else None
            parts.append(problem.start if guess is None else guess)
        return np.concatenate(parts)


class OutlyingStart(Start):
    """Starts a novelty detector on the rows least like a sample, the likely support vectors.

    It suits a kernel that decays with distance, whose sums estimate the density.
    """

    covers = np.ones(1, dtype=bool)

    def __init__(self, kernel: KernelRows, threads: int) -> None:
        self._tiles, self._threads = kernel.float64(), threads

    def guess(self, output: int, problem: DualProblem) -> Floats:
        tiles, sample = self._tiles, sample_of(problem.rows, _DENSITY_SAMPLE)
        density, mass = np.zeros((2, problem.size))
        ones = tiles.coefficients(sample, np.ones(len(sample)))
        targets = tiles.targets(problem.rows, self._threads)
        targets.accumulate(tiles.sources(sample), ones, density, mass)
        order, beta = density.argsort(kind="stable"), np.zeros(problem.size)
        chosen = order[problem.upper[order].cumsum() <= problem.start.sum()]
        beta[chosen] = problem.upper[chosen]
        return beta


class SavedStart(Start):
    """Takes up the β that a solver has reached before, as a checkpoint holds it."""

    def __init__(
        self, betas: Mapping[int, SparseBeta], task: Task, numbers: Indices | None = None
    ) -> None:
        """Take `numbers` as the rows' numbers in `betas`, if the task has only some of the data."""
        self._betas, self._numbers = dict(betas), numbers
        self.covers = np.isin(np.arange(len(task.sizes)), list(betas))

    def guess(self, output: int, problem: DualProblem) -> Floats:
        return self._betas[output].at(variable_names(problem, self._numbers))


class WarmStart(Start):
    """Guesses β from an earlier model, matching rows by number and classes by label."""

    def __init__(self, previous: FittedModel[Any], task: Task) -> None:
        self._previous = resumed(previous, task.formulation.effective_C)
        self._formulation = task.formulation
        self._weight = np.zeros(max(len(task.weight), previous.shape[0]))
        self._weight[previous.support] = previous.weights
        starts = previous.expansion.coefficients.indptr
        self._former, self._signs = former_outputs(previous, task)
        self._counts = np.diff(starts)[self._former] * (self._signs != 0)
        self.covers = self._counts > 0

    def guess(self, output: int, problem: DualProblem) -> Floats | None:
        guess = self.guess_batch(np.array([output]), ProblemBatch.single(problem))
        return None if guess is problem.start else guess

    def guess_batch(self, outputs: Indices, batch: ProblemBatch) -> Floats:
        if not (beta := self._coefficients(outputs, batch)).any():
            return batch.joined.start
        effective_Cs = self._previous.effective_Cs[self._former[outputs]]
        return self._formulation.guess(batch, beta, self._weight[batch.joined.rows], effective_Cs)

    def _coefficients(self, outputs: Indices, batch: ProblemBatch) -> Floats:
        """Return the earlier model's coefficient for each variable of a batch, or else 0."""
        old, counts = self._previous.expansion.coefficients, self._counts[outputs]
        entries = runs(old.indptr[self._former[outputs]], counts)
        if not len(entries):
            return np.zeros(batch.joined.size)
        bases = np.arange(len(outputs)) * len(self._weight)
        keys = bases.repeat(counts) + self._previous.support[old.indices[entries]]
        wanted, order = batch.segments.spread(bases) + batch.joined.rows, keys.argsort()
        found = order[np.minimum(keys[order].searchsorted(wanted), len(keys) - 1)]
        values = old.data[entries] * self._signs[outputs].repeat(counts)
        return np.where(keys[found] == wanted, values[found], 0.0)


def resumed(model: FittedModel[Any], effective_C: float) -> FittedModel[Any]:
    """Return the model with its coefficients scaled to this C, if a limit stopped its fit.

    `optim.fallback` may have scaled such a model down, and its effective C with it, to beat a
    constant. This undoes that.
    """
    status = None if model.certificate is None else model.certificate.status
    if (
        status not in ("iteration_limit", "time_limit")
        or np.isinf([effective_C, *model.effective_Cs]).any()
    ):
        return model
    coefficients = model.expansion.coefficients.copy()
    coefficients.data *= (effective_C / model.effective_Cs).repeat(np.diff(coefficients.indptr))
    expansion = replace(model.expansion, coefficients=coefficients)
    return replace(
        model, expansion=expansion, effective_Cs=np.full(len(model.effective_Cs), effective_C)
    )


def former_outputs(previous: FittedModel[Any], task: RowSource) -> tuple[Indices, Floats]:
    """Match the task's outputs to those of an earlier model.

    Return each one's number in that model, and the sign that converts its coefficients. The sign is
    zero if there is no match.
    """
    if previous.classes is not None and task.summary.classes is not None:
        return _former_pairs(previous.classes, task.summary.classes)
    outputs, known = np.arange(len(task.sizes)), len(previous.expansion.intercepts)
    return outputs % known, 1.0 * (outputs < known)


def _former_pairs(old: np.ndarray, new: np.ndarray) -> tuple[Indices, Floats]:
    """Do as `former_outputs` for class pairs, from the old and the new class labels."""
    places = {label: at for at, label in enumerate(old.tolist())}
    place = np.array([places.get(label, -1) for label in new.tolist()])
    first, second = (place[side] for side in voting.pairs(len(new)))
    low, high = np.minimum(first, second), np.maximum(first, second)
    # With two classes the second has the positive coefficients, and otherwise a pair's first.
    turned = (first > second) ^ (len(old) == 2) ^ (len(new) == 2)
    return voting.pair_numbers(low, high, len(old)) * (low >= 0), (1.0 - 2 * turned) * (low >= 0)


def stiffness_of(problem: DualProblem, diagonal: Floats) -> float:
    """Return the mean width of the box times K(x, x). SMO's iterations grow with it."""
    return float(np.mean((problem.upper - problem.lower) * diagonal[problem.rows]))


class LinearStarts:
    """Computes cold starts under the linear kernel, by the solvers that keep w."""

    def __init__(self, factory: BackendFactory) -> None:
        self._factory = factory

    def of(
        self, problem: DualProblem, start: ColdStart, control: Control, threads: int = 1
    ) -> DualProblem:
        """Return the problem with that start, or the same object if it is too easy to need one.

        Coordinate descent takes the place of an interior point if it shows few support vectors.
        """
        rows = self._factory.rows
        if start == "projection":
            if (beta := projection_start(dense(rows.explicit), problem, control)) is not None:
                return replace(problem, start=beta)
            start = "coordinate descent"
        is_small = self._factory.policy.is_one_working_set(problem.size, rows)
        if is_small or start not in ("coordinate descent", "interior point"):
            return problem
        if start == "coordinate descent":
            return descent_start(self._design, rows.diagonal(), problem, control)
        few = _FEW_SUPPORT * problem.size + _SUPPORT_PER_FEATURE * self._design.n_features
        near = descent_start(self._design, rows.diagonal(), problem, control, few)
        if near is not problem:
            return near
        beta = interior_point_start(dense(rows.explicit), problem, control, threads)
        return starting_near(problem, beta)

    @lazy
    def _design(self) -> Design:
        """The rows as a design matrix, for dual coordinate descent."""
        X = self._factory.rows.explicit
        return Design(canonical_csr(X) if sp.issparse(X) else np.asarray(X, dtype=np.float64))
