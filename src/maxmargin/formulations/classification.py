"""Classification by one-vs-one: a problem for each pair of classes.

C-SVC (Cortes and Vapnik, 1995, "Support-vector networks") is

    minimize  ½‖w‖² + C Σᵢ weightᵢ max(0, 1 − yᵢ (⟨w, φ(xᵢ)⟩ + b))

With `smoothing`, each max(0, ·) goes through `optim.problem.huber`.

ν-SVC (Schölkopf, Smola, Williamson and Bartlett, 2000, "New support vector algorithms") makes the
margin a variable, and replaces C by ν, a bound on the fraction of margin errors. `optim.duals` has
the duals.
"""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from typing import Any

import numpy as np

from maxmargin._arrays import Segments, runs
from maxmargin._types import Floats, Indices, record
from maxmargin.formulations.base import Diagonal, Formulation, Task
from maxmargin.formulations.data import DataSummary, LabelCounts, class_weights
from maxmargin.model import voting
from maxmargin.model.decision_rules import Vote
from maxmargin.optim import duals
from maxmargin.optim.feasible_points import ON_BOUND, bounds_of
from maxmargin.optim.problem import DualProblem, ProblemBatch
from maxmargin.optim.solution import Solution

#: A stalled violation over this fraction of the margin means that there is hardly a margin.
_LOST_MARGIN = 0.1
#: The sign of each of two classes.
_SIGNS = np.array([-1.0, 1.0])


@record(kw_only=True)
class Classification(Formulation):
    """The class weights, class pairs and voting that C-SVC and ν-SVC share."""

    reads = Vote

    class_weight: dict[Any, float] | str | None = None
    probability: bool | str = False
    #: Seeds the split into the folds that calibrate the probabilities.
    random_state: Any = None
    break_ties: bool = False
    decision_function_shape: str = "ovr"

    @abstractmethod
    def _pairs(
        self, task: Task, rows: Indices, sign: Floats, classes: Indices, pairs: Segments
    ) -> DualProblem:
        """Pose the problems of class pairs end to end, where `sign` is ±1 for each of `rows`.

        `classes` has a row for each pair: its positive class, and then its negative.
        """

    def summary(self, label_counts: LabelCounts) -> DataSummary:
        assert label_counts.labels is not None
        factors = class_weights(self.class_weight, label_counts.labels, label_counts.totals)
        # A class without weight is a class without rows.
        totals = factors * label_counts.totals
        if all(totals.tolist()):
            return DataSummary(
                totals, classes=label_counts.labels.copy(), class_weights=factors, factors=factors
            )
        present = totals > 0
        return DataSummary(
            totals[present],
            classes=label_counts.labels[present],
            class_weights=factors[present],
            factors=factors * present,
        )

    def outputs(self, summary: DataSummary) -> Indices:
        return _pair_table(len(summary.totals))

    def batch(self, task: Task, outputs: Indices, diagonal: Diagonal | None) -> ProblemBatch:
        if len(task.outputs) == 1:  # a positive score favors the second class, if there are two
            rows, classes = task.grouped_rows, task.outputs[:, ::-1]
            sign, pairs = _SIGNS.take(task.y[rows]), Segments.single(len(rows))
        else:  # and otherwise a pair's first
            classes, lengths = task.outputs[outputs], task.lengths
            starts, counts = (lengths.cumsum() - lengths)[classes.ravel()], lengths[classes.ravel()]
            rows, signs = task.grouped_rows[runs(starts, counts)], np.empty(len(counts))
            signs[::2], signs[1::2] = 1, -1
            edges = np.zeros(len(classes) + 1, np.intp)
            edges[1:] = counts.cumsum()[1::2]
            sign, pairs = signs.repeat(counts), Segments(edges)
        return ProblemBatch(self._pairs(task, rows, sign, classes, pairs), pairs)

    def decision_rule(self, summary: DataSummary, counts: Indices | None) -> Vote:
        assert summary.classes is not None
        pairwise = self.decision_function_shape == "ovo"
        return Vote(
            summary.classes,
            summary.class_weights,
            counts,
            break_ties=bool(self.break_ties),
            pairwise=pairwise,
        )


@functools.lru_cache(maxsize=16)
def _pair_table(n_classes: int) -> Indices:
    """Return a row for each class pair, holding its two classes."""
    (table := np.array(voting.pairs(n_classes)).T).flags.writeable = False
    return table


def wants_probabilities(probability: bool | str) -> bool:
    """Return whether the `probability` argument asks for calibration.

    "deprecated" does not. It is scikit-learn's default, which arrives with parameters copied from
    its estimators.
    """
    return probability == "calibrated" if isinstance(probability, str) else bool(probability)


@record(kw_only=True)
class CClassification(Classification):
    """C-SVC. An infinite C asks for a hard margin."""

    C: float = 1.0
    smoothing: float = 0.0

    @property
    def is_soft_margin(self) -> bool:
        return math.isfinite(self.C)

    def _pairs(
        self, task: Task, rows: Indices, sign: Floats, classes: Indices, pairs: Segments
    ) -> DualProblem:
        weight = task.weight[rows]
        return duals.classification(rows, sign, weight, self.effective_C, self.loss_smoothing)


@record(kw_only=True)
class NuClassification(Classification):
    """ν-SVC. Its summary refuses a ν that is infeasible for the weights of the classes."""

    nu: float = 0.5

    def summary(self, label_counts: LabelCounts) -> DataSummary:
        summary = super().summary(label_counts)
        least, most = min(totals := summary.totals.tolist()), max(totals)
        largest = duals.largest_nu(least, most)
        if self.nu > largest * (1 + 1e-15):
            # Rounded down, so that the number shown is itself feasible.
            unit = 10.0 ** (np.floor(np.log10(largest)) - 5)
            shown = np.floor(largest / unit + 1e-10) * unit
            raise ValueError(
                f"The specified nu is infeasible: with classes of weight {least:g} and "
                f"{most:g}, the largest feasible nu is {shown:.6g}. "
                "Lower nu, or use class_weight='balanced'."
            )
        return summary

    def _pairs(
        self, task: Task, rows: Indices, sign: Floats, classes: Indices, pairs: Segments
    ) -> DualProblem:
        totals = task.summary.totals[classes.T]
        return duals.nu_classification(rows, sign, task.weight[rows], float(self.nu), totals, pairs)

    def stall_advice(self, solution: Solution, tol: float, of_features: str) -> str:
        if solution.report.violation.max() <= _LOST_MARGIN:
            return of_features
        return (
            "The classes overlap so much that at this nu the margin is zero or too thin to "
            f"resolve, so do not trust the model. Raise nu, or use another kernel. {of_features}"
        )

    def scale(self, problem: DualProblem, coefficients: Floats) -> float:
        """Recover the margin that the model was divided by, or NaN if it has no coefficients."""
        sizes = np.abs(coefficients)
        if not sizes.any():
            return np.nan
        by_sum = float(np.abs(problem.start).sum() / sizes.sum())
        # The sum drifts over millions of steps, and a coefficient on its bound does not.
        fullest = by_sum * float((sizes / bounds_of(problem)).max())
        return by_sum / fullest if ON_BOUND < fullest < 1 / ON_BOUND else by_sum

    def guess(
        self, batch: ProblemBatch, beta: Floats, weight: Floats, effective_Cs: Floats
    ) -> Floats:
        if np.isinf(effective_Cs).any():
            return beta
        beta = beta / batch.segments.spread(effective_Cs)
        return super().guess(batch, beta, weight, np.ones(len(effective_Cs)))
