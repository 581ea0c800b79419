"""The C path of small problems, which solves all of a fold's outputs together, as a plain fit does.

The folds and the values of C share one kernel matrix, and the test rows' scores come from kernel
values that are computed once.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Floats, Indices
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Task
from maxmargin.optim.control import Observer
from maxmargin.optim.feasible_points import bounds_of, carried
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
        self._test_blocks: dict[bytes, Floats] = {}
        self._room = budget / 2

    def solve(self, fold: int, task: Task, plan: Plan, calibrator: Calibrator | None) -> Solution:
        starts = [self._previous[fold]] if fold in self._previous else []
        previous = self._previous.setdefault(fold, _PreviousC(len(task.sizes)))
        previous.move_to(task.formulation.effective_C)
        solution = self._trainer.solve_all(
            task, plan, calibrator, starts=starts, observers=[previous], batched=self._solver
        )
        previous.keep(solution)
        return solution

    def sums(self, solution: Solution, rows: Indices) -> Floats | None:
        """Return Σ β K(row, ·) for these rows and each output, or None if a model should do it."""
        if (block := self._test_block(rows)) is None:
            return None
        edges, shape = (
            np.append(0, solution.n_support.cumsum()),
            (len(solution.n_support), len(block)),
        )
        coefficients = sp.csr_array(
            (solution.coefficients, self._places[solution.rows], edges), shape
        )
        return (coefficients @ block).T

    def _test_block(self, rows: Indices) -> Floats | None:
        """Return the kernel between the rows of all folds and these, if it can be kept."""
        if (key := rows.tobytes()) not in self._test_blocks:
            size, kernel = 8 * len(self._rows) * len(rows), self._trainer.factory.rows
            if not self._has_room or size > self._room or not np.isin(rows, self._rows).all():
                return None
            tiles, threads = kernel.native_tiles() or kernel.float64(), self._trainer.threads
            block = np.empty((len(self._rows), len(rows)))
            tiles.targets(rows, threads).store(tiles.sources(self._rows, threads), block)
            self._test_blocks[key], self._room = block, self._room - size
        return self._test_blocks[key]
