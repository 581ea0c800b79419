"""A worker's side of the cluster back end: its rows, and its share of the problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cluster.share import Share, SharePolicy, Sources
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.solver.backend import Survey
from maxmargin.solver.control import Control
from maxmargin.solver.problem import DualProblem, net_by_row
from maxmargin.solver.sparse_beta import SparseBeta, variable_names
from maxmargin.tiles.interface import KernelRows


class Partition(NamedTuple):
    """A run of rows as the user gave it, with the targets and weights that go with it."""

    first_row: int
    X: Any
    columns: dict[str, Any]


class Outline(NamedTuple):
    """What the client needs to know of a shard's variables."""

    size: int
    largest_diagonal: float
    largest_target: float
    precise: bool
    row_bytes: float
    #: The problem in the variables that may start from something other than zero.
    seeds: DualProblem


class Candidates(NamedTuple):
    """Variables with all that a block needs."""

    positions: Indices
    names: Indices
    X: Data
    #: One row each for the residuals, β, and the lower and upper bounds.
    columns: Floats


class Update(NamedTuple):
    """A round's result: every change, and the new values of a shard's own variables."""

    sources: Sources
    positions: Indices
    beta: Floats


class Shard:
    """One worker's rows. A method's `depth` is how many times the problem has been restricted."""

    #: Set by the estimator, from `partitions`. Only rows of positive weight are kept.
    X: Data
    y: Any
    weight: Floats
    #: Each row's number in the whole data set, ascending.
    numbers: Indices

    kernel: SharedKernel
    rows: KernelRows

    def __init__(self, partitions: Sequence[Partition], threads: int) -> None:
        self.partitions, self.threads = partitions, threads
        self.control = Control(tol=0.0)
        self._shares: dict[int, Share] = {}

    def extreme_rows(self, kernel: SharedKernel) -> tuple[Data, bool]:
        return kernel.extremes(self.X, self.threads)

    def bind(self, kernel: SharedKernel) -> None:
        self.kernel, self.rows = kernel, kernel.bind(self.X, self.threads)

    def pose(self, build: Callable[[Shard], DualProblem], guessed: Indices) -> Outline | None:
        """Takes on a problem, with β at zero. None if it has no variables here."""
        self._shares.clear()
        problem = build(self)
        if problem.size == 0:
            return None
        at_zero = replace(problem, start=np.zeros(problem.size))
        share = Share.load(at_zero, self.rows, SharePolicy(0.0), self.control, self.threads)
        self._shares[0] = share
        problem = self._numbered(problem)
        seeds = np.flatnonzero((problem.start != 0) | np.isin(variable_names(problem), guessed))
        sizes = share.largest_diagonal, share.largest_target
        row_bytes = 8 * (self.X.size / self.X.shape[0] + 1)
        return Outline(problem.size, *sizes, share.precise, row_bytes, problem.take(seeds))

    def _numbered(self, problem: DualProblem) -> DualProblem:
        return replace(problem, rows=self.numbers[problem.rows])

    def begin(self, start: SparseBeta, precise: bool) -> None:
        """Sets β. The residuals are stale until `subtract` has been given the whole model."""
        share = self._shares[0]
        share.beta[:] = start.at(variable_names(self._numbered(share.problem)))
        if precise:
            share.switch_to_float64()

    def call(self, depth: int, method: str, *arguments: Any) -> Any:
        return getattr(self._shares[depth], method)(*arguments)

    def subtract(self, sources: Sources) -> None:
        self._shares[0].subtract(self.kernel, sources)

    def advance(
        self, depth: int, update: Update | None, size: int, kept: Indices
    ) -> tuple[Survey, Candidates, int]:
        """A whole round: the last block's update, the next survey, and the kernel values used.

        The candidates come without the rows of `kept`, which the client has.
        """
        share = self._shares[depth]
        if update is not None:
            self.update(depth, update)
        survey = share.survey(size, kept)
        computed, share.profile.kernel_values = share.profile.kernel_values, 0
        candidates = self.describe(depth, survey.variables, kept)
        return survey._replace(variables=kept[:0]), candidates, computed

    def update(self, depth: int, update: Update) -> None:
        share = self._shares[depth]
        share.subtract(self.kernel, update.sources)
        share.beta[update.positions] = update.beta

    def describe(self, depth: int, positions: Indices, known: Indices) -> Candidates:
        share = self._shares[depth]
        problem = share.problem.take(positions)
        columns = [share.residual[positions], share.beta[positions], problem.lower, problem.upper]
        names = variable_names(self._numbered(problem))
        X = self.X[problem.rows[~np.isin(positions, known, kind="table")]]
        return Candidates(positions, names, X, np.array(columns))

    def narrow(self, depth: int, survey: Survey) -> None:
        self._shares[depth + 1] = self._shares[depth].narrowed(survey)

    def changes(self, depth: int) -> Sources:
        """How β has moved since the restriction to this depth. At depth 0, from zero."""
        share = self._shares[depth]
        rows, amounts = net_by_row(share.problem, share.beta - share.problem.start)
        return Sources(self.X[rows], amounts)

    def widen(self, depth: int, changes: Sources) -> None:
        self._shares[depth].take_back(self._shares.pop(depth + 1, None), self.kernel, changes)

    def check_support(self, model: Sources, everything: bool) -> Survey:
        return self._shares[0].check_support(self.kernel, model, everything)

    def support(self) -> DualProblem:
        """The problem in the variables that are not zero, which start at their values."""
        share = self._shares[0]
        problem = replace(share.problem, start=share.beta).take(np.flatnonzero(share.beta))
        return self._numbered(problem)

    def take(self, numbers: Indices) -> tuple[Indices, Data, Any, Floats]:
        """The numbers, samples, targets and weights of the rows named that this shard holds."""
        rows = np.flatnonzero(np.isin(self.numbers, numbers))
        return self.numbers[rows], self.X[rows], self.y[rows], self.weight[rows]
