"""Novelty detection: one problem, for a region that holds all but a fraction ν of the rows.

    one-class SVM   minimize  ½‖w‖² − ρ + Σᵢ max(0, ρ − ⟨w, φ(xᵢ)⟩) / (ν n)
    SVDD            minimize  R² + Σᵢ max(0, ‖φ(xᵢ) − center‖² − R²) / (ν n)

See Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001), "Estimating the support of a
high-dimensional distribution", and Tax and Duin (2004), "Support vector data description".
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from maxmargin._arrays import dense
from maxmargin._types import Floats, Indices, record
from maxmargin.formulations.base import Diagonal, Formulation, Task
from maxmargin.formulations.data import DataSummary
from maxmargin.kernels import Kernel
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.decision_rules import Region, Sphere
from maxmargin.model.expansion import Expansion
from maxmargin.optim import duals
from maxmargin.optim.feasible_points import ON_BOUND
from maxmargin.optim.problem import DualProblem, ProblemBatch
from maxmargin.optim.solution import Solution


@record(kw_only=True)
class OneClass(Formulation):
    """The one-class SVM: a hyperplane that separates the rows from the origin of feature space."""

    reads: ClassVar[type[Region]] = Region
    ignores_origin = False

    nu: float = 0.5

    def batch(self, task: Task, outputs: Indices, diagonal: Diagonal | None) -> ProblemBatch:
        rows = task.grouped_rows
        return ProblemBatch.single(duals.one_class(rows, task.weight[rows], float(self.nu)))

    def decision_rule(self, summary: DataSummary, counts: Indices | None) -> Region:
        return Region()

    def guess(
        self, batch: ProblemBatch, beta: Floats, weight: Floats, effective_Cs: Floats
    ) -> Floats:
        """Guess β from earlier coefficients of any scale, since those of a sphere sum to 1."""
        problem = batch.joined
        per_weight = np.divide(beta, weight, out=np.zeros(problem.size), where=weight > 0)
        full = per_weight > ON_BOUND * per_weight.max()
        if np.count_nonzero(full) == 1:  # no sign of a bound, so only the sum tells the scale
            return beta * (problem.start.sum() / beta.sum())
        return np.where(full, 1.0, per_weight / per_weight.max()) * problem.upper


@record(kw_only=True)
class EnclosingSphere(OneClass):
    """SVDD: the smallest sphere in feature space that holds most rows.

    It is solved in the scale of `OneClass`, where Σβ is ν times the total weight.
    """

    reads = Sphere
    # Σβ is not zero, but the sphere moves with the data.
    ignores_origin = True
    shifts_intercept = True

    def check_kernel(self, kernel: Kernel) -> None:
        if isinstance(kernel, Precomputed):
            raise ValueError(
                "SVDD needs K(x, x) for new rows, which a precomputed kernel does not give. "
                "Pass the kernel as a function, or use OneClassSVM."
            )

    def batch(self, task: Task, outputs: Indices, diagonal: Diagonal | None) -> ProblemBatch:
        assert diagonal is not None
        rows, nu, total = task.grouped_rows, float(self.nu), task.summary.totals[0]
        problem = duals.enclosing_sphere(rows, task.weight[rows], nu, diagonal()[rows], total)
        return ProblemBatch.single(problem)

    def read(self, solution: Solution, summary: DataSummary, tol: float) -> Solution:
        """Rescale the solution so that the center's coefficients sum to 1."""
        total = self.nu * summary.totals[0]
        # The squared radius includes ‖w‖², and so its rounding error.
        solution = solution.with_intercepts_off_by(solution.report.norm_error / total, tol)
        center, intercepts = solution.coefficients / total, 2 * solution.intercept / total
        return replace(
            solution, coefficients=center, intercept=intercepts, margin=np.array([total])
        )

    def decision_rule_of(self, solution: Solution, summary: DataSummary, counts: Indices) -> Sphere:
        return Sphere(
            (solution.intercept + solution.report.squared_norm / solution.margin**2).item()
        )

    def with_origin_restored(
        self, solution: Solution, expansion: Expansion, origin: Floats, tol: float
    ) -> Solution:
        """Move the sphere back by `origin`.

        A linear sphere predicts from its radius, so the rounding of its intercept does no harm.
        """
        intercepts = solution.intercept + (origin * (origin - 2 * dense(expansion.w)[:, 0])).sum()
        return replace(solution, intercept=intercepts)

    def scale(self, problem: DualProblem, coefficients: Floats) -> float:
        return float(problem.start.sum())

    def multiplier(self, intercept: Any, summary: DataSummary, output: Any) -> Any:
        return intercept / 2
