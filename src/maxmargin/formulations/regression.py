"""Regression: one problem for each target.

ε-SVR (Vapnik, 1995, "The nature of statistical learning theory") is

    minimize  ½‖w‖² + C Σᵢ weightᵢ max(0, |yᵢ − ⟨w, φ(xᵢ)⟩ − b| − ε)

With `smoothing`, each max(0, ·) goes through `optim.problem.huber`.

ν-SVR (Schölkopf, Smola, Williamson and Bartlett, 2000, "New support vector algorithms") makes ε a
variable, and adds C ν ε Σᵢ weightᵢ to the objective. `optim.duals` has the duals.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices, record
from maxmargin.formulations.base import Diagonal, Formulation, Task
from maxmargin.formulations.data import DataSummary, LabelCounts
from maxmargin.model.decision_rules import Targets
from maxmargin.optim import duals
from maxmargin.optim.problem import DualProblem, ProblemBatch
from maxmargin.optim.solution import Solution

#: Larger targets are refused: the objective sums their squares over the rows, and would overflow.
_LARGEST_TARGET = 1e140


@record(kw_only=True)
class Regression(Formulation):
    """The handling of targets that ε-SVR and ν-SVR share.

    A target that lies far from zero has its median subtracted, since that would cost digits. The
    intercept takes it back.
    """

    reads = Targets
    shifts_intercept = True

    C: float = 1.0

    @abstractmethod
    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        """Pose the problem of one target, whose values on `rows` are `y`."""

    def summary(self, label_counts: LabelCounts) -> DataSummary:
        assert label_counts.targets is not None
        ordered, middles = np.sort(label_counts.targets, axis=0), []
        last = len(ordered) - 1
        ranks = 0, len(ordered) // 4, len(ordered) // 2, 3 * len(ordered) // 4, last
        for least, low, middle, high, most in ordered.take(ranks, axis=0).T.tolist():
            if max(-least, most) > _LARGEST_TARGET:
                raise ValueError("The targets are so large that the objective overflows. Scale y.")
            # Targets that lie around zero have no digits to gain.
            middles.append(middle if abs(middle) > high - low else 0.0)
        return DataSummary(label_counts.totals, np.array(middles))

    def outputs(self, summary: DataSummary) -> Indices:
        return np.zeros((len(summary.middles), 1), dtype=np.intp)

    def batch(self, task: Task, outputs: Indices, diagonal: Diagonal | None) -> ProblemBatch:
        rows = task.grouped_rows
        middles, at = task.summary.middles, outputs.item(0)
        first = self._target(rows, task.y[:, at][rows] - middles.item(at), task.weight[rows])
        if len(outputs) == 1:
            return ProblemBatch.single(first)
        targets = task.y[rows, outputs[:, None]] - middles[outputs][:, None]
        return ProblemBatch.repeated(first, np.tile(targets, self.variables_per_row))

    def read(self, solution: Solution, summary: DataSummary, tol: float) -> Solution:
        is_shifted = any(summary.middles.tolist())
        return solution.shifted(summary.middles, tol) if is_shifted else solution

    def decision_rule(self, summary: DataSummary, counts: Indices | None) -> Targets:
        return Targets()

    def stall_advice(self, solution: Solution, tol: float, of_features: str) -> str:
        size = np.abs(solution.intercept).max()
        if of_features or np.spacing(size) <= tol:
            return of_features
        return f"The targets lie near {size:.3g}. Subtract a constant from them, or raise tol."

    def multiplier(self, intercept: Any, summary: DataSummary, output: Any) -> Any:
        return intercept - summary.middles[output]


@record(kw_only=True)
class EpsilonRegression(Regression):
    """ε-SVR, whose tube has a given width."""

    epsilon: float = 0.1
    smoothing: float = 0.0

    @property
    def is_soft_margin(self) -> bool:
        return math.isfinite(self.C)

    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        epsilon = float(self.epsilon)
        return duals.regression(rows, y, weight, self.effective_C, epsilon, self.loss_smoothing)


@record(kw_only=True)
class NuRegression(Regression):
    """ν-SVR, which finds the width of its tube."""

    variables_per_row = 2

    nu: float = 0.5

    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        if math.isinf(self.C):
            raise ValueError(
                "NuSVR needs a finite C, since C weighs the width of its tube. For a hard "
                "margin, use SVR(C=float('inf')) with the epsilon that you want."
            )
        return duals.nu_regression(rows, y, weight, self.effective_C, float(self.nu))
