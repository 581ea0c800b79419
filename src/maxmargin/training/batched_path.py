"""The C path of small problems, which solves all of a fold's outputs together, as a plain fit does.

The folds and the values of C share one kernel matrix, and the test rows' scores come from kernel
values that are computed once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Floats, Indices
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Task
from maxmargin.optim.certificate import converged
from maxmargin.optim.control import Observer, Profile
from maxmargin.optim.feasible_points import ON_BOUND, bounds_of, carried
from maxmargin.optim.paths import Plan
from maxmargin.optim.problem import DualProblem, ProblemBatch, SparseBeta, variable_names
from maxmargin.optim.solution import Solution
from maxmargin.solvers.smo.batched import BatchedSolver, has_room_for_matrix
from maxmargin.solvers.smo.starts import Start
from maxmargin.solvers.smo.trainer import Trainer


class _PreviousC(Start, Observer):
    """Keeps what one fold reaches at each C, and guesses from it at the next."""

    def __init__(self, outputs: int) -> None:
        self.covers = np.zeros(outputs, dtype=bool)
        self._C, self._ratio = 1.0, 1.0
        self._solution = Solution.unproven()
        #: The β of each batch, by its first and last output. It saves matching rows by number.
        self._batches: dict[tuple[int, int], Floats] = {}

    def move_to(self, C: float) -> None:
        self._ratio, self._C = C / self._C, C

    def keep(self, solution: Solution) -> None:
        self._solution, self.covers = solution, solution.n_support > 0

    def if_still_optimal(self, task: Task, tol: float) -> Solution | None:
        """Return the last solution, certified for the new C, if no coefficient was on its bound.

        A larger C then leaves β feasible and the KKT violation as it is. Only the primal objective
        grows, by the rows' losses, and none of those exceeds the intercept's misplacement.
        """
        last, formulation, old_C = self._solution, task.formulation, self._C / self._ratio
        if not self.covers.all() or formulation.loss_smoothing or not formulation.is_soft_margin:
            return None
        is_free = np.abs(last.coefficients) < ON_BOUND * old_C * task.weight[last.rows]
        if not (is_free.all() and (last.margin == 1).all()):
            return None
        growth, costs = (self._C - old_C) * task.weight.sum(), last.intercept_costs.copy()
        costs[:, 1::2] += growth * costs[:, ::2]
        primal = last.report.primal + growth * np.maximum(last.report.misplacement, 0.0)
        report = replace(last.report, primal=primal)
        if not (converged(last.certificate().status) and report.meets(tol).all()):
            return None
        steps = np.zeros_like(last.iterations)
        return replace(
            last, report=report, intercept_costs=costs, iterations=steps, profile=Profile()
        )

    def after_batch(self, outputs: Indices, batch: ProblemBatch) -> None:
        self._batches[outputs[0], outputs[-1]] = batch.joined.start

    def guess(self, output: int, problem: DualProblem) -> Floats:
        own, bound = self._solution.take(np.array([output])), bounds_of(problem)
        beta = SparseBeta.by_sign(own.rows, own.coefficients * own.margin)
        return carried(beta.at(variable_names(problem)), bound / self._ratio, bound)

    def guess_batch(self, outputs: Indices, batch: ProblemBatch) -> Floats:
        beta, bound = self._batches.pop((outputs[0], outputs[-1]), None), bounds_of(batch.joined)
        if beta is None or not np.isfinite(beta).all():
            return super().guess_batch(outputs, batch)
        return carried(beta, bound / self._ratio, bound, batch.segments)


@dataclass
class _TestRows:
    """The kernel between the rows of all folds and some test rows, and its last product."""

    kernel: Floats
    coefficients: Floats | None = None
    sums: Floats | None = None


class BatchedPath:
    """Solves any fold's task at rising values of C, each from the fold's last solution."""

    def __init__(self, trainer: Trainer, plan: Plan, rows: Indices, budget: float) -> None:
        """Set up the path on `rows`, those of all folds. It may keep `budget` bytes."""
        kernel, policy = trainer.factory.rows, trainer.factory.policy
        self._trainer, self._previous = trainer, dict[int, _PreviousC]()
        # One matrix is among the training rows, and the folds' test rows make up another.
        self._has_room = has_room_for_matrix(len(rows), kernel, budget / 2)
        shared = rows if self._has_room and plan.method == "batched SMO" else None
        self._solver = BatchedSolver(kernel, policy, trainer.threads, shared)
        self._rows, self._places = rows, np.zeros(kernel.size, dtype=np.intp)
        self._places[rows] = np.arange(len(rows))
        self._tests: dict[bytes, _TestRows | None] = {}
        self._room = budget / 2

    def solve(self, fold: int, task: Task, plan: Plan, calibrator: Calibrator | None) -> Solution:
        starts = [self._previous[fold]] if fold in self._previous else []
        previous = self._previous.setdefault(fold, _PreviousC(len(task.sizes)))
        previous.move_to(task.formulation.effective_C)
        # A calibrator needs each pair's residuals, so it has them solved again.
        tol = self._trainer.control.tol
        solution = None if calibrator else previous.if_still_optimal(task, tol)
        solution = solution or self._trainer.solve_all(
            task, plan, calibrator, starts=starts, observers=[previous], batched=self._solver
        )
        previous.keep(solution)
        return solution

    def sums(self, solution: Solution, rows: Indices) -> Floats | None:
        """Return Σ β K(row, ·) for these rows and each output, or None if a model should do it."""
        if (key := rows.tobytes()) not in self._tests:
            self._tests[key] = self._test_rows(rows, len(solution.n_support))
        if (test := self._tests[key]) is None:
            return None
        if test.coefficients is not solution.coefficients:
            edges = np.concatenate([[0], solution.n_support.cumsum()])
            entries = solution.coefficients, self._places[solution.rows], edges
            by_output = sp.csr_array(entries, (len(edges) - 1, len(self._rows)))
            test.coefficients, test.sums = solution.coefficients, (by_output @ test.kernel).T
        return test.sums

    def _test_rows(self, rows: Indices, outputs: int) -> _TestRows | None:
        """Compute the kernel values of these rows, if there is room for them and their sums."""
        size, kernel = 8 * (len(self._rows) + outputs) * len(rows), self._trainer.factory.rows
        if not self._has_room or size > self._room or not np.isin(rows, self._rows).all():
            return None
        tiles, threads = kernel.native_tiles() or kernel.float64(), self._trainer.threads
        values = np.empty((len(self._rows), len(rows)))
        tiles.targets(rows, threads).store(tiles.sources(self._rows, threads), values)
        self._room -= size
        return _TestRows(values)
