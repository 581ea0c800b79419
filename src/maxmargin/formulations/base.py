"""The interface of a formulation, and the task that pairs a formulation with rows.

An output is one function of a model: a class pair or a target. Each output has one dual problem.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from maxmargin._arrays import dense
from maxmargin._idioms import lazy
from maxmargin._types import Floats, Indices, record
from maxmargin.formulations.data import Dataset, DataSummary, LabelCounts
from maxmargin.kernels import Kernel
from maxmargin.model.decision_rules import DecisionRule
from maxmargin.model.expansion import Expansion
from maxmargin.optim.feasible_points import bounds_of, carried
from maxmargin.optim.problem import HARD_KINDS, DualProblem, ProblemBatch
from maxmargin.optim.solution import Solution

#: Returns K(x, x) for every row. It is a function because few formulations need it, and it can be
#: costly.
Diagonal = Callable[[], Floats]


@record(kw_only=True)
class Formulation(ABC):
    """A formulation with its parameters, which are named as its estimator names them."""

    #: The type of decision rule that turns its models' scores into predictions.
    reads: ClassVar[type[DecisionRule]]
    #: Whether translating all rows leaves a linear kernel's problem unchanged.
    ignores_origin: ClassVar[bool] = True
    #: Whether `read` may change the solver's intercept, and so round it.
    shifts_intercept: ClassVar[bool] = False
    #: The dual variables that a problem has for each of its rows.
    variables_per_row: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.loss_smoothing and not self.is_soft_margin:
            raise ValueError(
                "smoothing shapes the cost of slack, and C=inf allows no slack. Use a finite C, "
                "or smoothing=0."
            )

    @property
    def effective_C(self) -> float:
        """The bound on a multiplier for a row of weight 1: C, or 1 if there is no C."""
        return float(getattr(self, "C", 1.0))

    @property
    def loss_smoothing(self) -> float:
        """The slack up to which the loss is quadratic, or 0 if it has no such parameter."""
        return float(getattr(self, "smoothing", 0.0))

    # Posing the problems

    def check_kernel(self, kernel: Kernel) -> None:  # noqa: B027 (most accept any)
        """Raise ValueError for a kernel that this formulation cannot use."""

    def summary(self, label_counts: LabelCounts) -> DataSummary:
        """Summarize all the rows from their label counts."""
        return DataSummary(label_counts.totals)

    def task(self, data: Dataset) -> Task:
        """Return the task of fitting this formulation to `data`."""
        summary = self.summary(data.label_counts())
        return Task(self, summary, *summary.weigh(data.y, data.weight), data.group_ids)

    def outputs(self, summary: DataSummary) -> Indices:
        """Return a row for each output, holding the groups of rows that it is fitted to."""
        return np.zeros((1, 1), dtype=np.intp)

    @abstractmethod
    def batch(self, task: Task, outputs: Indices, diagonal: Diagonal | None) -> ProblemBatch:
        """Pose the dual problems of these outputs on the task's rows.

        If those are only a part of the data, the starts of all the parts are feasible together.
        """

    @property
    def is_soft_margin(self) -> bool:
        """Whether its problems are of the kind "soft", for which β = 0 is feasible at any C."""
        return False

    # From the solutions to a model

    def read(self, solution: Solution, summary: DataSummary, tol: float) -> Solution:
        """Convert the solver's solutions to the model's functions, where the two differ."""
        return solution

    @abstractmethod
    def decision_rule(self, summary: DataSummary, counts: Indices | None) -> DecisionRule:
        """Return the rule that turns the model's scores into predictions.

        `counts` has the number of support vectors in each group, or is None if the centers are not
        support vectors.
        """

    def decision_rule_of(
        self, solution: Solution, summary: DataSummary, counts: Indices
    ) -> DecisionRule:
        """Return the decision rule of an exact fit. Override it if the rule depends on `fits`."""
        return self.decision_rule(summary, counts)

    def with_origin_restored(
        self, solution: Solution, expansion: Expansion, origin: Floats, tol: float
    ) -> Solution:
        """Convert a linear kernel's fits on X − `origin` to fits on the rows as given."""
        columns = np.flatnonzero(origin)
        offsets, w = origin[columns, None], dense(expansion.w[columns])
        terms = offsets * w.astype(np.longdouble)
        errors = np.finfo(np.longdouble).eps * np.abs(offsets * w).sum(axis=0)
        return solution.shifted(-terms.sum(axis=0), tol, errors)

    def stall_advice(self, solution: Solution, tol: float, of_features: str) -> str:
        """Return advice for a fit that stalled. `of_features` is any that the data suggest."""
        return of_features

    # From a model back to the problems

    def scale(self, problem: DualProblem, coefficients: Floats) -> float:
        """Return the factor that turns the model's coefficients, one for each variable, into β."""
        return 1.0

    def multiplier(self, intercept: Any, summary: DataSummary, output: Any) -> Any:
        """Convert a model's intercept to the problem's multiplier of Σβ, divided by `scale`."""
        return intercept

    def guess(
        self, batch: ProblemBatch, beta: Floats, weight: Floats, effective_Cs: Floats
    ) -> Floats:
        """Guess β from earlier coefficients, whose bounds were `weight` times their problem's C."""
        problem, segments = batch
        if problem.kind in HARD_KINDS or np.isinf(effective_Cs).any():
            return beta
        return carried(beta, segments.spread(effective_Cs) * weight, bounds_of(problem), segments)


class RowSource(ABC):
    """The rows that a formulation is fitted to, in this process or on a cluster.

    The rows with weight form groups: one per class, or a single one if there are no classes. These
    are unrelated to `group_ids`, which keep rows together in calibration.
    """

    formulation: Formulation
    summary: DataSummary
    #: The number of rows in each group.
    lengths: Any
    #: As in `Dataset`: rows with the same id stay in one fold of calibration.
    group_ids: Indices | None = None

    @lazy
    def outputs(self) -> Indices:
        """The groups of each output, as `Formulation.outputs` gives them."""
        return self.formulation.outputs(self.summary)

    @lazy
    def sizes(self) -> Indices:
        """The number of rows in each output."""
        if len(self.outputs) == 1:  # which has all the groups
            return np.array([sum(self.lengths.tolist())])
        return np.add.reduce(self.lengths[self.outputs], axis=1)

    @abstractmethod
    def sample(
        self, count: float, *, least: int = 1, output: int | None = None, seed: int = 0
    ) -> Indices:
        """Return the sorted numbers of about `count` random rows, of one output or of all.

        Each group contributes in proportion to its size, but at least `least` rows if it has them.
        """

    @abstractmethod
    def on(self, rows: Indices) -> Task:
        """Return the task on these rows alone, renumbered from zero. They must have weight."""

    def sample_counts(self, count: float, least: int, output: int | None) -> dict[int, int]:
        """Return how many rows each group contributes to a sample, by the group's number."""
        groups = np.arange(len(self.lengths)) if output is None else self.outputs[output]
        lengths = self.lengths[groups]
        wanted = np.rint(count / lengths.sum() * lengths).clip(max(least, 1)).clip(max=lengths)
        return dict(zip(groups.tolist(), wanted.astype(int).tolist(), strict=True))

    def reweighted_task_on(self, rows: Indices) -> Task:
        """Return the task on a sample, reweighted so that its groups count as in all the rows."""
        part = self.on(rows)
        lengths, groups = self.lengths * (part.lengths > 0), self._groups_of(part.y, len(rows))
        factors = lengths / lengths.sum() * len(rows) / np.maximum(part.lengths, 1)
        return self.task_of(part.y, part.weight * factors[groups], part.group_ids)

    def task_of(self, y: Any, weight: Floats, group_ids: Indices | None = None) -> Task:
        """Return a task with these labels and weights, and with the summary's totals recounted."""
        groups, count = self._groups_of(y, len(weight)), len(self.summary.totals)
        totals = np.bincount(groups, weight, count).astype(float)
        return Task(self.formulation, replace(self.summary, totals=totals), y, weight, group_ids)

    def _groups_of(self, y: Any, count: int) -> Indices:
        """Return the group of each of `count` rows with the labels `y`."""
        return np.zeros(count, np.intp) if self.summary.classes is None else y


@record()
class Task(RowSource):
    """A formulation's problems on rows in this process: all of them, a fold's, or a worker's."""

    formulation: Formulation
    summary: DataSummary
    #: Class numbers, or a column for each target, or None.
    y: Any
    #: Each row's weight in the loss, with its class weight. A row without weight is in no problem.
    weight: Floats
    group_ids: Indices | None = None

    @lazy
    def grouped_rows(self) -> Indices:
        """The numbers of the rows that have weight, group after group."""
        rows = self.weight.nonzero()[0]
        return rows if self.summary.classes is None else rows[self.y[rows].argsort(kind="stable")]

    @lazy
    def lengths(self) -> Indices:
        return self.counts_by_group(self.grouped_rows)

    def counts_by_group(self, rows: Indices) -> Indices:
        """Return how many of these rows, which must have weight, are in each group."""
        if self.summary.classes is None:
            return np.array([len(rows)])
        return np.bincount(self.y[rows], minlength=len(self.summary.classes))

    @lazy
    def groups(self) -> list[Indices]:
        """The row numbers of each group."""
        edges = accumulate(self.lengths.tolist(), initial=0)
        return [self.grouped_rows[start:stop] for start, stop in pairwise(edges)]

    def rows(self, output: int) -> Indices:
        """Return the row numbers of one output, group after group."""
        return np.concatenate([self.groups[group] for group in self.outputs[output]])

    def batch(self, outputs: Indices, diagonal: Diagonal | None = None) -> ProblemBatch:
        """Pose these outputs' problems. Only SVDD needs the kernel's `diagonal`."""
        return self.formulation.batch(self, outputs, diagonal)

    def problem(self, output: int, diagonal: Diagonal | None = None) -> DualProblem:
        """Do as `batch` for one output."""
        return self.batch(np.array([output]), diagonal).joined

    def on(self, rows: Indices) -> Task:
        y, group_ids = (None if each is None else each[rows] for each in (self.y, self.group_ids))
        return self.task_of(y, self.weight[rows], group_ids)

    def sample(
        self, count: float, *, least: int = 1, output: int | None = None, seed: int = 0
    ) -> Indices:
        return self.draw(self.sample_counts(count, least, output), np.random.default_rng(seed))

    def draw(self, counts: Mapping[int, int], random: np.random.Generator) -> Indices:
        """Draw `counts[group]` rows from each group without replacement, and return them sorted."""
        parts = [
            random.choice(rows, count, False) if count < len(rows := self.groups[group]) else rows
            for group, count in counts.items()
        ]
        return np.sort(np.concatenate(parts), kind="stable")
